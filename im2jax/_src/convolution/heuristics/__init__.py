"""Which schedules are likely to be fast, on each platform."""
