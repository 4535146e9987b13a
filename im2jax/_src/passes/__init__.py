"""Passes over whole jaxprs, which the transforms are made of."""
