"""Runs an operation on each device's shards."""
