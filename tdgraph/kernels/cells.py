"""The sources that a target may be near, as runs of a sorted list, for back ends that build no tree."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

ALL_PAIRS = 2048  # the sources of a graph up to which cells cost more than they save
FARTHEST = 1e150  # of a coordinate, from where a squared distance could overflow


class Candidates(NamedTuple):
    """Target i may be near the sources `names[starts[i, r]:stops[i, r]]`, for each r."""

    names: Tensor
    starts: Tensor
    stops: Tensor


def ptr_to_index(ptr: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ptr, torch.arange(count, device=ptr.device), right=True) - 1


def candidates(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float) -> Candidates:
    """All of a target's graph, as one run; or, for large graphs, the cells around it along up to three axes."""
    graph = ptr_to_index(ptr_y, len(y))
    if len(x) <= ALL_PAIRS or not 0 < cutoff < math.inf or int(ptr_x.diff().max()) <= ALL_PAIRS:
        return Candidates(torch.arange(len(x), device=x.device), ptr_x[graph, None], ptr_x[graph + 1, None])
    keys, strides, size = torch.cat([ptr_to_index(ptr_x, len(x)), graph]), list[int](), len(ptr_x)
    for values in torch.cat([x[:, :3], y[:, :3]]).T:
        # Only occupied cells are numbered, with one between those that do not touch, so a far point costs nothing.
        cells, which = (values / (cutoff * (1 + 1e-6))).floor().unique(return_inverse=True)
        numbers = cells.diff(prepend=cells[:1] - 1).nan_to_num(2).clamp(1, 2).long().cumsum(0)
        extent = 2 * len(cells) + 2
        if size * extent < 1 << 62:
            keys, strides, size = (
                keys * extent + numbers[which],
                [*(stride * extent for stride in strides), 1],
                size * extent,
            )
    steps = itertools.product((-1, 0, 1), repeat=len(strides) - 1)  # along the last axis, three cells are one run
    around = keys[len(x) :, None] + keys.new_tensor([sum(a * b for a, b in zip(step, strides)) for step in steps])
    keys, names = keys[: len(x)].sort(stable=True)
    return Candidates(names, torch.searchsorted(keys, around - 1), torch.searchsorted(keys, around + 1, right=True))


def has_cells(x: Tensor, ptr_x: Tensor, cutoff: float) -> bool:
    """Whether `padded_candidates` uses cells. It does if the graphs are large on average."""
    return len(x) > ALL_PAIRS * (len(ptr_x) - 1) and 0 < cutoff < math.inf


def padded_candidates(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float) -> Candidates:
    """As `candidates`, with nothing read on the host. A row past the last offset has none, and is none.

    The offsets must lie within the rows. Cells are counted from a graph's first source, and the outermost reach
    to infinity.
    """
    graphs, names = len(ptr_x) - 1, torch.arange(len(x), device=x.device)
    graph = ptr_to_index(ptr_y, len(y)).clamp(0, graphs)  # the padding is one more graph
    if not has_cells(x, ptr_x, cutoff):
        return Candidates(names, ptr_x[graph, None], ptr_x[(graph + 1).clamp(max=graphs), None])
    axes, both = min(x.shape[1], 3), torch.cat([ptr_to_index(ptr_x, len(x)).clamp(0, graphs), graph])
    extent = 1 << min((61 - graphs.bit_length()) // axes, 24)
    offsets = torch.cat([x[:, :axes], y[:, :axes]]) - x[ptr_x[both].clamp(max=len(x) - 1), :axes]
    cells = ((offsets / (cutoff * (1 + 1e-6))).floor().nan_to_num(0) + extent // 2).clamp(1, extent - 2).long()
    keys, steps = both, names.new_zeros(1)
    for axis in range(axes):
        keys = keys * extent + cells[:, axis]
        if axis < axes - 1:  # along the last axis, three cells are one run
            steps = ((steps[:, None] + torch.arange(-1, 2, device=x.device)) * extent).view(-1)
    around = keys[len(x) :, None].masked_fill(graph[:, None] == graphs, -(1 << 61)) + steps
    keys, names = keys[: len(x)].sort(stable=True)
    return Candidates(names, torch.searchsorted(keys, around - 1), torch.searchsorted(keys, around + 1, right=True))
