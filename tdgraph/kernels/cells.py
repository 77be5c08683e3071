"""The sources that a target may be near, as runs of a sorted list, for back ends that build no tree."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

ALL_PAIRS = 2048  # the sources of a graph up to which cells cost more than they save


class Candidates(NamedTuple):
    """Target i may be near the sources `names[starts[i, r]:stops[i, r]]`, for each r."""

    names: Tensor
    starts: Tensor
    stops: Tensor


def owners(ptr: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ptr, torch.arange(count, device=ptr.device), right=True) - 1


def candidates(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float) -> Candidates:
    """All of a target's graph, as one run; or, for large graphs, the cells around it along up to three axes."""
    graph = owners(ptr_y, len(y))
    if len(x) <= ALL_PAIRS or not 0 < cutoff < math.inf or int(ptr_x.diff().max()) <= ALL_PAIRS:
        return Candidates(torch.arange(len(x), device=x.device), ptr_x[graph, None], ptr_x[graph + 1, None])
    keys, strides, size = torch.cat([owners(ptr_x, len(x)), graph]), list[int](), len(ptr_x)
    for values in torch.cat([x[:, :3], y[:, :3]]).T:
        # Only occupied cells are numbered, with one between those that do not touch, so a far point costs nothing.
        cells, which = (values / (cutoff * (1 + 1e-6))).floor().unique(return_inverse=True)
        numbers = cells.diff(prepend=cells[:1] - 1).nan_to_num(2).clamp(1, 2).long().cumsum(0)
        extent = 2 * len(cells) + 2
        if size * extent < 1 << 62:
            keys, strides, size = (
                keys * extent + numbers[which],
                [*(each * extent for each in strides), 1],
                size * extent,
            )
    steps = itertools.product((-1, 0, 1), repeat=len(strides) - 1)  # along the last axis, three cells are one run
    around = keys[len(x) :, None] + keys.new_tensor([sum(a * b for a, b in zip(each, strides)) for each in steps])
    keys, names = keys[: len(x)].sort(stable=True)
    return Candidates(names, torch.searchsorted(keys, around - 1), torch.searchsorted(keys, around + 1, right=True))
