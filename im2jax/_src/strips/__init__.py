"""Turns a jaxpr into a step that computes one strip along an axis, and keeps line buffers.

`follower.py` follows the axis through the equations, and gives a graph of `values.py`. Its rules
are in `axes.py` (each position on its own), `rearrangements.py` and `views.py` (pads and crops),
`windows.py`, `recurrences.py` (scans and statistics) and `expansions.py` (calls and loops).
`step.py` evaluates that graph for one strip. `passes.py` repeats the step over whole arrays, for
`tiled`, and `endless.py` prepares it for `stream`.
"""
