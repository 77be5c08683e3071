"""Norms. One along padded dimensions is recorded as its formula, but for batch norm, which has a kernel of ours."""

from __future__ import annotations

from typing import Any

from tdgraph.static.graph import Node, Value
from tdgraph.static.padder import Padder, rule


def with_zeros(pad: Padder, node: Node) -> dict[str, Any]:
    """All tensors with zeros for padding, for a backward pass that sums a weight's gradient over the rows."""
    return {name: pad.filled(value, 0).contiguous() for name, value in node.args.items() if isinstance(value, Value)}


@rule("native_layer_norm native_layer_norm_backward")
def layer_norm(pad: Padder, node: Node) -> Any:
    pad.require_fixed(node, node["input"], range(-len(node["normalized_shape"]), 0))
    return pad.run(node, **with_zeros(pad, node) if "output_mask" in node.args else {})


@rule("native_group_norm native_group_norm_backward")
def group_norm(pad: Padder, node: Node) -> Any:
    pad.require_fixed(node, node["input"], range(1, len(node["input"].shape)))
    if "output_mask" in node.args:
        return pad.run(node, **with_zeros(pad, node))
    return pad.run(node, input=pad[node["input"]].contiguous())


@rule("_native_batch_norm_legit_no_training")
def batch_norm_in_eval(pad: Padder, node: Node) -> Any:
    pad.require_fixed(node, node["input"], [1])
    return pad.run(node)


@rule("tdgraph::batch_norm tdgraph::batch_norm_backward")
def batch_norm(pad: Padder, node: Node) -> Any:
    pad.require_fixed(node, node["x"], [1])
    return pad.run(node, count=pad.count_tensor(node["x"].shape[0]))
