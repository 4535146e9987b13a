"""The schedules that the primitives expand into, and the choice among them."""
