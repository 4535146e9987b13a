"""The convolution primitives, their schedules, and the choice between those."""
