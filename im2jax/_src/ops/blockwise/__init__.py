"""Primitives that run a function on each device's blocks. Their derivatives run per device too."""
