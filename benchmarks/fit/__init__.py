"""Fits the cost model's coefficients to timings of random problems: `make fit`."""
