"""The public functions, which validate their arguments and convert them to one canonical form."""
