"""The ways to compute a convolution, one in each file. None says whether it is fast."""
