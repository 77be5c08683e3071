"""Operators that only the passes make. Each has a schema and a rule, and needs no kernel."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from tdgraph.static.graph import Node, Value
from tdgraph.static.padder import Padder, rule
from tdgraph.static.rules.kernels import offsets

_library = torch.library.Library("tdgraph", "FRAGMENT")
_library.define("embedding_sum(Tensor[] tables, Tensor indices) -> Tensor")
_library.define("embedding_sum_backward(Tensor grad, Tensor indices, int[] sizes) -> Tensor[]")
_library.define("sorted_offsets(Tensor index, SymInt size) -> Tensor")


def _columns(pad: Padder, index: Value, sizes: list[int]) -> Tensor:
    """[N, K]: safe places in K tables of these sizes."""
    last = pad.constant([size - 1 for size in sizes])
    pad.check(pad[index] > last, index.shape)
    return pad.index(index, max(sizes)).minimum(last)


@rule("tdgraph::embedding_sum")
def embedding_sum(pad: Padder, node: Node) -> Tensor:
    sizes = [table.shape[0] for table in node["tables"]]
    places = _columns(pad, node["indices"], sizes) + pad.constant([0, *itertools.accumulate(sizes)][:-1])
    table, starts = torch.cat([pad[table] for table in node["tables"]]), pad.positions(node.out.shape[0]) * len(sizes)
    return torch.embedding_bag(table, places.view(-1), starts)[0]


@rule("tdgraph::embedding_sum_backward")
def embedding_sum_backward(pad: Padder, node: Node) -> list[Tensor]:
    sizes, grad = node["sizes"], pad.filled(node["grad"], 0)
    grad, shape = grad.to(torch.promote_types(grad.dtype, torch.float32)), (len(sizes), *grad.shape)
    places = _columns(pad, node["indices"], sizes).t()[:, :, None].expand(shape)
    totals = grad.new_zeros((len(sizes), max(sizes), shape[2])).scatter_add(1, places, grad.expand(shape))
    return [totals[at, :size] for at, size in enumerate(sizes)]


@rule("tdgraph::sorted_offsets")
def sorted_offsets(pad: Padder, node: Node) -> Tensor:
    """Offsets that never decrease, even for an index that does, so that they need no check of their own."""
    pad.index(node["index"], node["size"])
    index = pad.filled(node["index"], math.inf).long()
    ordered = index.cummax(0)[0]
    pad.check((ordered != index).any(), ())
    ptr = torch.searchsorted(ordered, pad.positions(node.out.shape[0]))
    pad.memo[offsets, node.out, node["index"].shape[0]] = ptr
    return ptr
