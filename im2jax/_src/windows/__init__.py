"""What the families of operations share: geometry, gathers and loops."""
