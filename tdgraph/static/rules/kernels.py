"""tdgraph's own operators for messages and segments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tdgraph.kernels.edges import EDGE
from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Node, Size, Value, as_list
from tdgraph.static.padder import Padder, rule


def _edges(pad: Padder, node: Node, ends: list[tuple[int, Size]], target: int | None) -> Tensor:
    """[2, E]: the index, checked against the sizes at its `ends`, with padding edges between padding nodes."""
    index, gate = node["index"], [(node["end"], node["a"]), (1 - node["end"], node["b"])]
    limits: dict[int, Size] = {}
    for end, size in [*ends, *((end, value.shape[0]) for end, value in gate if value is not None)]:
        pad.require_equal(size, index.shape[1] if end == EDGE else limits.setdefault(end, size))
    if target in limits and index.padded_dims and not pad.has_spare_row(limits[target]):
        raise no_rule("a fused layer or `aggregate` on a fixed number of nodes, with a number of edges that varies")
    rows = [_end(pad, index, end) for end in (0, 1)]
    return torch.stack([pad.index(row, limits[end]) if end in limits else pad[row] for end, row in enumerate(rows)])


def _end(pad: Padder, index: Value, end: int) -> Value:
    """One row of an index, as a value of its own, so that it is checked once."""
    is_stack = (node := index.made_by("cat")) and not node["dim"] and len(node["tensors"]) == 2
    if node and is_stack and (row := node["tensors"][end].made_by("unsqueeze")) and not row["dim"]:
        return row["self"]
    if (key := (_end, index, end)) not in pad.memo:
        pad.memo[key] = index.like(index.shape[1:])
        pad.tensors[pad.memo[key]] = pad[index][end]
    return pad.memo[key]


@rule("tdgraph::scatter_messages")
def scatter_messages(pad: Padder, node: Node) -> Tensor:
    pad.require_fixed(node, node["x"], [1])
    ends = [(node["source"], node["x"].shape[0]), (node["target"], node["size"])]
    return pad.run(node, index=_edges(pad, node, ends, node["target"]))


@rule("tdgraph::dot_along_edges")
def dot_along_edges(pad: Padder, node: Node) -> Tensor:
    pad.require_fixed(node, node["x"], [1])
    ends = [(node["source"], node["x"].shape[0]), (node["target"], node["y"].shape[0])]
    return pad.run(node, index=_edges(pad, node, ends, None))


def offsets(pad: Padder, ptr: Value, rows: Size) -> Tensor:
    """Offsets that the kernels can trust, in which every padding segment is empty. Bad real ones are a fault."""
    if (key := (offsets, ptr, rows)) not in pad.memo:
        pad.require(ptr.shape[0] > 0)
        limit = pad.count_tensor(rows).clamp(0, pad.capacity(rows))
        safe = pad.filled(ptr, -math.inf).clamp(min=0).minimum(limit).cummax(0)[0].to(ptr.dtype)
        pad.check(safe != pad[ptr], ptr.shape)
        pad.memo[key] = safe
    return pad.memo[key]


@rule("""tdgraph::segment_reduce tdgraph::segment_reduce_backward tdgraph::segment_broadcast tdgraph::segment_softmax
    tdgraph::segment_softmax_backward tdgraph::segment_attention tdgraph::segment_attention_backward""")
def segments(pad: Padder, node: Node) -> Any:
    """These ignore the rows that lie outside all segments, as padding does."""
    values = [value for name in node.args if name != "ptr" for value in as_list(node[name]) if isinstance(value, Value)]
    for value in values:
        pad.require_fixed(node, value, range(1, len(value.shape)))
    rows = node["rows"] if "rows" in node.args else values[0].shape[0]
    return pad.run(node, ptr=offsets(pad, node["ptr"], rows))
