"""What XLA's GPU compiler makes of each function. `make gpu` runs these, and needs no GPU."""
