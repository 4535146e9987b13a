"""`from_torch`: a PyTorch module as a JAX function. Only this folder imports PyTorch."""
