"""Benchmarks and the demo. Run them with `make bench` and `make demo`."""
