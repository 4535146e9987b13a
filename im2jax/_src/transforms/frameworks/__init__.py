"""What neural-network libraries need. Each is used only if the program has imported it."""
