"""The oracles and helpers that tests share."""
