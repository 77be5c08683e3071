"""Operators that take a number from the data. It stays on the device, and the host checks it after the replay."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.static.graph import Node
from tdgraph.static.padder import Padder, rule


@rule("_local_scalar_dense")
def read_number(pad: Padder, node: Node) -> None:
    for size in node["self"].shape:
        pad.require_equal(size, 1)
    number = pad[node["self"]].reshape(-1)[0]
    pad.reads[node.read] = number.double() if number.is_floating_point() else number.long()


@rule("nonzero", sized_by_data=0)
def nonzero(pad: Padder, node: Node) -> Tensor:
    chosen = pad.filled(node["self"], 0)
    pad.reads[node.read] = chosen.sum() if chosen.dtype is torch.bool else chosen.count_nonzero()
    return torch.nonzero_static(chosen, size=pad.capacity(node.out.shape[0]), fill_value=0)
