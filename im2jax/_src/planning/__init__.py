"""Chooses a schedule, by a cost model or by measuring. It knows no concrete operation."""
