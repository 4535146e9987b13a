"""The families of operations: each has primitives, a problem, schedules and a record."""
