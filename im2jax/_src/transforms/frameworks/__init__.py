"""Support for neural-network libraries. Each is used only if the program has imported it."""
