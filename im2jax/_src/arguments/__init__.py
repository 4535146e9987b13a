"""Checks the arguments that several features share, and brings them into one form."""
