"""The diagonals of the powers of a block-diagonal transition matrix, without forming those powers.

A walk that is back within `steps` never gets farther than `steps // 2` hops from its start, with the edges taken in
both directions. So the walks in a large graph look only at those nodes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.checks import needs_grad
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.grouping import index_to_ptr
from tdgraph.ops.search import expand_runs
from tdgraph.ops.segments import Segments, host_offsets

WALKS = 32  # the walks from a block of so many nodes advance together
WHOLE = 256  # the nodes of a graph up to which finding the near ones costs more than it saves
EDGES = 1 << 20  # that the formula holds at once, unless one block needs more


def return_probabilities(index: Tensor, probability: Tensor, nodes: Segments, steps: int) -> Tensor:
    """[N, steps]: how likely a walk is back at its start after each step.

    Args:
        index: int64 [2, E], in any order, with no edge between two segments.
        probability: float32 [E], that a walk at the first end of the edge takes it.
    """
    order = sort_pairs(index, nodes.total, nodes.total)[0]
    edges = index_to_ptr(index[0], nodes.total), index[1].index_select(0, order), probability.index_select(0, order)
    links = edges[:2]
    if nodes.max_length > WHOLE:
        both = torch.cat([index, index.flip(0)], 1)
        order, runs = sort_pairs(both, nodes.total, nodes.total)
        both = both[:, order[runs[:-1]]]
        links = index_to_ptr(both[0], nodes.total), both[1]
    if not needs_grad(probability) and (kernel := kernels.eager_kernel("random_walk", probability)):
        return kernel.return_probabilities(edges, links, host_offsets(nodes), WHOLE, steps)
    return _formula(edges, links, nodes, steps, (nodes.position % WALKS == 0).nonzero()[:, 0])


def _formula(
    edges: tuple[Tensor, Tensor, Tensor], links: tuple[Tensor, Tensor], nodes: Segments, steps: int, firsts: Tensor
) -> Tensor:
    """The rows of the blocks that begin at the nodes `firsts`.

    Each block walks on its own copy of the nodes near it. The key of a copy is `block * N + node`.
    """
    size, (ptr, col, probability) = max(nodes.total, 1), edges
    lows = firsts - nodes.position[firsts]
    highs = lows + nodes.lengths[nodes.index[firsts]]
    block, node = expand_runs(firsts, highs.minimum(firsts + WALKS))
    keys, lane = block * size + node, node - firsts[block]
    start_keys, hops = keys, steps // 2
    if nodes.max_length <= WHOLE:
        block, node = expand_runs(lows, highs)
        keys, hops = block * size + node, 0
    for hop in range(hops + 1):
        node = keys % size
        starts, stops = links[0][node], links[0][node + 1]
        if len(firsts) > 1 and (stops - starts).sum() > EDGES:
            return torch.cat([_formula(edges, links, nodes, steps, half) for half in firsts.chunk(2)])
        if hop < hops:
            copy, link = expand_runs(starts, stops)
            keys = torch.cat([keys, (keys - node)[copy] + links[1][link]]).unique()
    source, edge = expand_runs(ptr[node], ptr[node + 1])
    wanted = (keys - node)[source] + col[edge]
    target = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    weight = (probability[edge] * (keys[target] == wanted))[:, None]
    start, state, found = torch.searchsorted(keys, start_keys), probability.new_zeros(len(keys), WALKS), []
    state[start, lane] = 1
    for _ in range(steps):
        state = torch.zeros_like(state).index_add_(0, source, state[target] * weight)
        found.append(state[start, lane])
    return torch.stack(found, 1)
