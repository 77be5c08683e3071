"""Convolutions, and pools over a sliding window."""

from __future__ import annotations

from typing import Any

from tdgraph.static.graph import Node
from tdgraph.static.padder import Padder, rule
from tdgraph.static.rules.norms import with_zeros


def _spatial_dims(pad: Padder, node: Node) -> range:
    """They may be padded: zeros there are what a convolution itself puts beyond the end."""
    x, weight = node["input"], node["weight"]
    pad.require_fixed(node, weight, range(len(weight.shape)))
    pad.require_fixed(node, x, range(1, len(x.shape) if node["transposed"] else 2))
    return range(2, len(x.shape))


@rule("convolution")
def convolution(pad: Padder, node: Node) -> Any:
    return pad.run(node, input=pad.filled(node["input"], 0, _spatial_dims(pad, node)))


@rule("convolution_backward")
def convolution_backward(pad: Padder, node: Node) -> Any:
    _spatial_dims(pad, node)
    return pad.run(node, **with_zeros(pad, node))


@rule("""max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d
    _adaptive_avg_pool2d_backward adaptive_max_pool2d adaptive_max_pool2d_backward""")
def pool(pad: Padder, node: Node) -> Any:
    pad.require_fixed(node, node["self"], [-2, -1])
    return pad.run(node, **{"indices": pad.filled(node["indices"], 0)} if "indices" in node.args else {})
