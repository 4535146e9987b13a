"""What JAX does not publish, or changes between its versions."""
