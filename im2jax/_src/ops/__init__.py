"""The families of operations: their primitives, their implementations and their records."""
