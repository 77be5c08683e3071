"""The diagonals of the powers of a block-diagonal transition matrix, without forming those powers."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.checks import needs_grad
from tdgraph.ops.segments import Segments, host_offsets

WALKS = 32  # from so many nodes of each graph at once, which bounds the memory


def return_probabilities(index: Tensor, chance: Tensor, nodes: Segments, steps: int) -> Tensor:
    """[N, steps]: how likely a walk is back at its start after each step.

    Args:
        index: int64 [2, E], sorted by its first row, with no repeats and no edge between two segments.
        chance: float32 [N], that of each edge that leaves the node.
    """
    if not needs_grad(chance) and (kernel := kernels.eager_kernel("random_walk", chance)):
        return kernel.return_probabilities(index, chance.detach(), host_offsets(nodes), steps)
    out, sizes, place = chance.new_zeros(len(chance), steps), nodes.lengths[nodes.index], nodes.position
    rows = torch.arange(len(chance), device=chance.device)
    for block in range(0, nodes.max_length, WALKS):
        if not (stays := sizes > block).all():  # the smaller graphs are done
            index = (stays.cumsum(0) - 1)[index[:, stays[index[0]]]]
            rows, sizes, place, chance = rows[stays], sizes[stays], place[stays], chance[stays]
        is_start = place[:, None] == torch.arange(block, block + WALKS, device=chance.device)
        (start, walk), state, found = is_start.nonzero().T, is_start.to(chance.dtype), []
        for _ in range(steps):
            state = torch.zeros_like(state).index_add_(0, index[0], state[index[1]]) * chance[:, None]
            found.append(state[start, walk])
        out[rows[start]] = torch.stack(found, 1)
    return out
