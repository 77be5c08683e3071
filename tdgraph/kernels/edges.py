"""What the back ends' modules for ops/messages.py speak of.

An *end* says which row of a tensor an edge takes: 0 or 1, that row of `edge_index`; or EDGE, its own number.
Tensors are [rows, F], and weights [E, H]: each covers F / H neighbouring columns. A back end has:

    gspmm(x, weight, index, source, target, size, reduce, gate) -> [size, F]
    gsddmm(x, y, index, source, target, heads, gate) -> [E, heads]

One that `NEEDS_ADJACENCY` also takes that in `gspmm`, and then the flags of its late errors in both.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

EDGE = 2
OPEN, POSITIVE, EQUAL, RECTIFIED = range(4)


class Gate(NamedTuple):
    """A factor for each edge and column, which has no gradient. `a` is taken at the end `end`, and `b` at the other.

    OPEN       1
    POSITIVE   1 where a + b + edge > 0, and else `slope`. `b` and `edge` may be absent
    EQUAL      1 where a * edge equals b or is NaN, and else 0. Here `edge` is a weight, and may be absent
    RECTIFIED  no factor: the message becomes relu(x + edge), and `edge` gets a gradient. It is for a `gspmm` without
               weights. `a` holds the values of x, for the POSITIVE gate of the backward pass
    """

    a: Tensor | None = None
    b: Tensor | None = None
    edge: Tensor | None = None
    mode: int = OPEN
    end: int = 0
    slope: float = 0.0
