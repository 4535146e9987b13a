"""Times the candidates for an operation, and stores the winners. It knows no operation."""
