"""Implements the arguments and conventions of `scipy.ndimage` with im2jax's operations."""
