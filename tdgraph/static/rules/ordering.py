"""Sorting and searching. Padding must sort last, also among ties and NaN."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Node, Value, varies
from tdgraph.static.padder import Padder, extended, rule


@torch.library.custom_op("tdgraph::sort_on_host", mutates_args=(), device_types="cpu")
def _sort_on_host(x: Tensor, count: Tensor, k: Tensor | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The CPU's unstable `sort`, or its `topk`, of the real entries alone, so that ties fall as in the plain call."""
    real = x.narrow(dim, 0, int(count.clamp(0, x.shape[dim])))
    found = real.sort(dim, descending) if k is None else real.topk(int(k.clamp(0, real.shape[dim])), dim, descending)
    values, order = (extended(part, dim, x.shape[dim] - part.shape[dim]).contiguous() for part in found)
    return values, order


_sort_on_host.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)))


@rule("sort topk")
def sort(pad: Padder, node: Node) -> Any:
    """For `topk`, what follows the first k is cut off, or is padding."""
    x, dim, k, descending = (
        node["self"],
        node["dim"],
        node.args.get("k"),
        node["largest" if node.name == "topk" else "descending"],
    )
    if not x.shape or not (varies(x.shape[dim]) or varies(k)):
        return pad.run(node)
    if k is not None:
        pad.require(k <= x.shape[dim])
    if pad.device.type == "cpu" and not node.args.get("stable"):
        return _sort_on_host(
            pad[x], pad.count_tensor(x.shape[dim]), None if k is None else pad.count_tensor(k), dim, descending
        )
    return pad.filled(x, -math.inf if descending else math.nan, [dim]).sort(dim=dim, descending=descending, stable=True)


@rule("searchsorted bucketize")
def search_sorted(pad: Padder, node: Node) -> Tensor:
    name = "boundaries" if node.name == "bucketize" else "sorted_sequence"
    if node.args.get("sorter") is not None:
        raise no_rule("searchsorted with a sorter")
    sequence, values = node[name], node["self"]
    values = pad[values] if isinstance(values, Value) else pad.count(values)
    right = node["right"] or node.args.get("side") == "right"
    values = values.contiguous() if isinstance(values, Tensor) else values
    places = torch.searchsorted(pad.filled(sequence, math.inf, [-1]).contiguous(), values, right=right)
    return places.minimum(pad.count(sequence.shape[-1])) if varies(sequence.shape[-1]) else places
