"""Windows at computed positions: a few taps on each axis, with weights, under a boundary rule."""
