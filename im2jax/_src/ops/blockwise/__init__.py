"""Primitives that run a function on each device's blocks, as do all their derivatives."""
