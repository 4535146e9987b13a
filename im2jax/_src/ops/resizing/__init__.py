"""Resizing, one axis at a time."""
