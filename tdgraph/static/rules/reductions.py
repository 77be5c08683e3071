"""Operators that combine the entries along some dimensions. Padding there first gets the value that adds nothing."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tdgraph.kernels.statistics import accumulator
from tdgraph.static.graph import Node, Value, as_list, varies
from tdgraph.static.padder import Padder, rule
from tdgraph.static.rules.pointwise import pointwise
from tdgraph.static.sizes import product

NEUTRAL = {
    **dict.fromkeys(["sum", "nansum", "any"], 0),
    **dict.fromkeys(["all", "prod"], 1),
    **dict.fromkeys(["max", "amax", "argmax", "logsumexp", "_softmax", "_log_softmax", "_safe_softmax"], -math.inf),
    **dict.fromkeys(["min", "amin", "argmin"], math.inf),
}
_NEED_AN_ENTRY = ("max", "amax", "argmax", "min", "amin", "argmin")


def reduced_dims(node: Node, x: Value) -> list[int]:
    dims = node.args.get("dim")
    if dims is None or (dims == [] and node.name not in ("any", "all")) or not x.shape:
        return list(range(len(x.shape)))
    return as_list(dims)


@rule(" ".join(NEUTRAL))
def reduce(pad: Padder, node: Node) -> Any:
    if "other" in node.args:
        return pointwise(pad, node)
    x = node["self"]
    dims = reduced_dims(node, x)
    for dim in dims if node.name in _NEED_AN_ENTRY else ():
        pad.require(x.shape[dim] > 0)
    if node.name in ("argmax", "argmin") and len(dims) > 1:  # the result is a place among all entries
        pad.require_fixed(node, x, dims[1:])
    if node.name == "logsumexp" and not x.dtype.is_floating_point:
        pad.require_fixed(node, x, dims)
    return pad.run(node, self=pad.filled(x, NEUTRAL[node.name], dims))


@rule("linalg_vector_norm")
def vector_norm(pad: Padder, node: Node) -> Tensor:
    x, order = node["self"], node["ord"]
    dims = reduced_dims(node, x)
    for dim in dims if order < 0 or order == math.inf else ():
        pad.require(x.shape[dim] > 0)
    return pad.run(node, self=pad.filled(x, math.inf if order < 0 else 0, dims))


@rule("mean")
def mean(pad: Padder, node: Node) -> Tensor:
    x = node["self"]
    dims = reduced_dims(node, x)
    if not varies(count := product(x.shape[dim] for dim in dims)):
        return pad.run(node)
    total = pad.filled(x, 0).sum(dims, node.args.get("keepdim", False), dtype=accumulator(node.out.dtype))
    return total / pad.count(count)


@rule("var std var_mean std_mean median nanmedian kthvalue mode linalg_cross glu")
def along_fixed_dims(pad: Padder, node: Node) -> Any:
    """A variance along padded dimensions is recorded as means."""
    pad.require_fixed(node, node["self"], reduced_dims(node, node["self"]))
    return pad.run(node)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(pad: Padder, node: Node) -> Any:
    """Padding comes last, so no real entry depends on it."""
    return pad.run(node)


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(pad: Padder, node: Node) -> Tensor:
    dims = reduced_dims(node, node["output"])
    grad, output = (pad.fit(pad.filled(node[name], 0, dims), node.out.shape) for name in ("grad_output", "output"))
    return pad.run(node, grad_output=grad, output=output)
