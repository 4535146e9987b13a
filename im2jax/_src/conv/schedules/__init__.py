"""The ways to compute a convolution. The planner decides which is fastest."""
