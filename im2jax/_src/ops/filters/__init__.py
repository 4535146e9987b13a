"""Filters over a footprint: weighted sums, extremes, ranks and any function."""
