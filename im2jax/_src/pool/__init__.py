"""The maximum, minimum and sum of each window, and their derivatives."""
