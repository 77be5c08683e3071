"""The numba back end.

In their docstrings, an argument that is annotated `int` and has a shape is the address of such a tensor, contiguous,
or 0 for an absent one. `zero` is a 0 of the values' type. `low:high` is the share of the work that one thread does.
"""
