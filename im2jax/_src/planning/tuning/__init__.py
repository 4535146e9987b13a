"""Times the best few candidates for an operation, and stores the winners."""
