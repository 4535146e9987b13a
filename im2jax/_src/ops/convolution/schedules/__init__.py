"""The ways to compute a convolution, one in each file. The planner decides which is fastest."""
