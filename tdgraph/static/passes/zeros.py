"""Finds the values whose padding is zero anyway, so that a sum or a product over their rows needs no mask.

A backward pass is linear in its gradient. Once that has zeros for padding, most of what follows has them too.
"""

from __future__ import annotations

import torch

from tdgraph.kernels.edges import EDGE
from tdgraph.static.graph import Graph, Node, Value, varies
from tdgraph.static.rules.products import PRODUCTS, factors
from tdgraph.static.rules.reductions import reduced_dims
from tdgraph.static.rules.views import is_plain_reshape
from tdgraph.static.sizes import has_spare_row

_PERMUTATIONS = ("t", "transpose", "permute", "unsqueeze", "squeeze")
_KEEP_ZERO = (*_PERMUTATIONS, "neg", "relu", "tanh", "silu", "gelu", "abs", "sin", "leaky_relu", "clone", "_to_copy")
_SMOOTH = ("silu", "gelu", "tanh")
_SUM_ROWS = (
    "tdgraph::embedding_sum_backward",
    "native_layer_norm_backward",
    "convolution_backward",
    "embedding_dense_backward",
)


def plan_zeros(graph: Graph, parameters: set[Value]) -> tuple[set[Value], set[Value]]:
    """The values that will have zeros for padding; and those of them that must be masked for it, as they are made."""
    nodes = graph.live_nodes()
    wanted = {_source(value) for node in nodes for value in _needs_zeros(node)}
    zeroed = {value for value in wanted if value.node is None}
    masked, weights = set(zeroed), set(parameters)
    for node in nodes:
        if node.inputs and weights.issuperset(node.inputs) and node.name in (*_KEEP_ZERO, "view", "add", "slice"):
            weights.update(node.outputs)
        if node.outputs and node.out is not None and node.out.padded_dims and _keeps_zeros(node, zeroed, weights):
            zeroed.add(node.out)
        masked.update(value for value in node.outputs if value in wanted and value not in zeroed)
        zeroed.update(wanted.intersection(node.outputs))
    return zeroed, masked


def _is_rearranged(node: Node) -> bool:
    is_view = node.name in ("view", "_unsafe_view") and is_plain_reshape(node["self"].shape, node.out.shape)
    return is_view or node.name in _PERMUTATIONS


def _is_columns(node: Node) -> bool:
    is_fixed = node.name in ("slice", "select") and not varies(node["self"].shape[node["dim"]])
    return is_fixed and len(node.out.padded_dims) == len(node["self"].padded_dims)


def _source(value: Value) -> Value:
    """Where a mask serves best. Before an activation, it also keeps the zeros of that one's gradient."""
    while value.node is not None and (
        _is_rearranged(value.node) or _is_columns(value.node) or value.node.name in _SMOOTH
    ):
        value = value.node["self"]
    return value


def _needs_zeros(node: Node) -> list[Value]:
    if node.name in PRODUCTS:
        return [node[name] for name, dim in factors(node) if varies(node[name].shape[dim])]
    if node.name in ("sum", "mean"):
        return [node["self"]] * any(varies(node["self"].shape[dim]) for dim in reduced_dims(node, node["self"]))
    if node.name in _SUM_ROWS:
        return [value for value in node.inputs if value.padded_dims and value.dtype.is_floating_point]
    return []


def _padding(value: Value) -> list[tuple[int, object]]:
    """The padded dimensions, counted from the end as broadcasting does, with their sizes."""
    return [(dim - len(value.shape), value.shape[dim]) for dim in value.padded_dims]


def _keeps_zeros(node: Node, zeroed: set[Value], weights: set[Value]) -> bool:
    """Whether the rule of `node` gives its first output zeros for padding.

    0 times a learned parameter counts as 0: one that is not finite has spoilt the real rows too. A buffer may well
    hold an infinity, as a mask does.
    """
    name, out, x = node.name, node.out, node.args.get("self")
    limits = torch.finfo(out.dtype if out.dtype.is_floating_point else torch.float64)

    def is_zero(value: object) -> bool:
        return isinstance(value, Value) and value in zeroed and _padding(value) == _padding(out)

    def is_finite(value: object) -> bool:
        if isinstance(value, Value):
            return is_zero(value) or value in weights or not (value.dtype.is_floating_point or value.dtype.is_complex)
        return isinstance(value, (int, float)) and abs(value) <= limits.max

    if name in ("tdgraph::batch_norm", "tdgraph::batch_norm_backward"):
        return True
    if name == "full":
        return bool(node["fill_value"] == 0)
    if name in _KEEP_ZERO or _is_rearranged(node) or _is_columns(node):
        return x in zeroed
    if name in ("sum", "mean"):
        dims = reduced_dims(node, x)  # type: ignore[arg-type]
        return x in zeroed and not any(varies(x.shape[dim]) for dim in dims)  # type: ignore[union-attr]
    if name == "expand":
        return is_zero(x)
    if name in ("add", "sub"):
        return is_zero(x) and is_zero(node["other"]) and is_finite(node["alpha"])
    if name == "mul":
        return (is_zero(x) or is_zero(node["other"])) and is_finite(x) and is_finite(node["other"])
    if name == "div":
        return is_zero(x) and isinstance(node["other"], (int, float)) and abs(node["other"]) >= limits.tiny
    if name in ("threshold_backward", "leaky_relu_backward", "native_dropout_backward"):
        return is_zero(node["grad_output"])
    if name in ("silu_backward", "gelu_backward", "tanh_backward", "sigmoid_backward", "elu_backward"):
        return all(map(is_zero, node.inputs))
    if name == "tdgraph::segment_reduce":  # a padding segment is empty
        return node["names"].split()[0] != "prod"
    if name in ("tdgraph::segment_broadcast", "tdgraph::segment_reduce_backward", "tdgraph::segment_softmax"):
        return True
    if name == "tdgraph::scatter_messages":  # only padding edges reach a padding row
        is_apart = node["source"] == EDGE or has_spare_row(node["x"].shape[0]) or not node["index"].padded_dims
        is_plain = node["a"] is None and (node["weight"] is None or node["weight"] in zeroed)
        return node["x"] in zeroed and is_apart and is_plain
    if name == "native_dropout":
        return is_zero(node["input"])
    if name == "mm":
        return x in zeroed and out.padded_dims == [0] and node["mat2"] in weights
    if name == "cat":
        return not varies(out.shape[node["dim"]]) and all(map(is_zero, node["tensors"]))
    if name == "slice_scatter":
        return not varies(out.shape[node["dim"]]) and is_zero(x) and is_zero(node["src"])
    # The padding of an index points to the padding of what it indexes, if that is sure to have some.
    if name == "index_select":
        dim = node["dim"] % len(out.shape)
        return x in zeroed and out.padded_dims == [dim] and has_spare_row(x.shape[dim])  # type: ignore[union-attr]
    if name == "index_add":
        return is_zero(x) and node["source"] in zeroed and is_finite(node["alpha"])
    return False
