"""Matrix products. Both factors get zeros along a padded inner dimension, since 0 times NaN is NaN."""

from __future__ import annotations

from torch import Tensor

from tdgraph.static.graph import Node, Value
from tdgraph.static.padder import Padder, rule

PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")


def factors(node: Node) -> list[tuple[str, int]]:
    """The names of the two factors, each with its inner dimension."""
    left, right = [name for name, argument in node.args.items() if isinstance(argument, Value)][-2:]
    return [(left, -1), (right, -min(len(node[right].shape), 2))]


@rule(" ".join(PRODUCTS))
def matmul(pad: Padder, node: Node) -> Tensor:
    (left, _), (right, inner) = factors(node)
    pad.require_equal(node[left].shape[-1], node[right].shape[inner])
    return pad.run(node, **{name: pad.filled(node[name], 0, [dim]) for name, dim in factors(node)})


@rule("_cdist_forward")
def distances(pad: Padder, node: Node) -> Tensor:
    pad.require_fixed(node, node["x1"], [-1])
    return pad.run(node)


@rule("_cdist_backward")
def distances_backward(pad: Padder, node: Node) -> Tensor:
    return pad.run(node, **{name: pad.filled(node[name], 0).contiguous() for name in ("grad", "x1", "x2", "cdist")})
