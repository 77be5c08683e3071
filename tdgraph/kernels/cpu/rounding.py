"""Products that are rounded before they are added, so that distances, and so ties, are the same on every device."""

from __future__ import annotations

from typing import Any

import numba

_unfused: Any = numba.njit(fastmath=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_unfused
def squared(value: float) -> float:
    return value * value


@_unfused
def dot(one: Any, other: Any) -> float:
    """Of two triples."""
    return one[0] * other[0] + one[1] * other[1] + one[2] * other[2]
