"""Turns a jaxpr into a step that computes one strip along an axis, and keeps line buffers.

`follower.py` follows the axis through the equations, and gives a graph of the `values.py`. Its rules
are in `axes.py` (each position on its own), `views.py` (pads and crops), `windows.py`,
`recurrences.py` (scans and statistics) and `expansions.py` (equations that stand for simpler ones).
`step.py` evaluates that graph for one strip. `passes.py` repeats it over whole arrays, for `tiled`,
and `endless.py` prepares it for `stream`.
"""
