"""SciPy's filters: their arguments and conventions, over im2jax's own operations."""
