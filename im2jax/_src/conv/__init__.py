"""Convolutions: primitives that expand into im2col.

Start with `primitives.py`, which defines them, and then `schedules/full.py`, their plainest
expansion: one `take` gathers the columns, and one `einsum` multiplies those by the kernel. The
other schedules compute the same faster, and `planning.py` chooses among them. `functions.py`,
`linalg.py` and `tosa.py` are the public calls, which `request.py` turns into the primitives.
"""
