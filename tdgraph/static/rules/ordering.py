"""Sorting and searching. Padding sorts last, also among ties, since the sort is stable."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Node, Value, varies
from tdgraph.static.padder import Padder, rule


def _sorted(pad: Padder, x: Value, dim: int, descending: bool) -> Any:
    return pad.filled(x, -math.inf if descending else math.nan, [dim]).sort(dim=dim, descending=descending, stable=True)


@rule("sort")
def sort(pad: Padder, node: Node) -> Any:
    x, dim = node["self"], node["dim"]
    return _sorted(pad, x, dim, node["descending"]) if x.shape and varies(x.shape[dim]) else pad.run(node)


@rule("topk")
def topk(pad: Padder, node: Node) -> Any:
    x, dim = node["self"], node["dim"]
    if not x.shape or not (varies(x.shape[dim]) or varies(node["k"])):
        return pad.run(node)
    pad.require(node["k"] <= x.shape[dim])
    return _sorted(pad, x, dim, node["largest"])  # what follows the first k is cut off, or is padding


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
