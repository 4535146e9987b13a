"""What the features share: the geometry of windows, gathers, and loops."""
