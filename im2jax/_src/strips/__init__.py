"""Turns a jaxpr into a step that computes one strip along an axis, and keeps line buffers.

`follower.py` follows the axis through the equations, and gives a graph of `values.py`. Its rules
are in `axes.py` (each position on its own), `rearrangements.py` and `views.py` (pads and crops),
`sliding.py` (windows), `recurrences.py` (scans, statistics) and `expansions.py` (calls, loops).
`step.py` evaluates that graph for one strip. `whole_input.py` repeats the step for `tiled`,
and `endless.py` prepares it for `stream`.
"""
