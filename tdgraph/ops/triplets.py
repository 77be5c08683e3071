"""`triplets`: the pairs of edges that meet at a node."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.search import expand_runs


@torch.compiler.disable
def triplets(edge_index: Tensor, num_nodes: int, shifts: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each path k -> j -> i that does not come back to its start, as PyG's DimeNet takes them.

    Args:
        shifts: [E, 3], from `periodic_graph`. Another image of an atom is then another atom.

    Returns:
        The targets and the sources of the edges; then for each path its nodes i, j and k, and its edges kj and ji.
        Paths are in the order of ji, and then of k.
    """
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"edge_index must be integers [2, edges], not {edge_index.dtype} {list(edge_index.shape)}")
    index = (edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index).long().contiguous()
    if (outside := (index < 0) | (index >= num_nodes)).any():
        raise ValueError(f"edge_index holds {int(index[outside][0])}, which is none of the {num_nodes} nodes")
    if shifts is not None and (shifts.dim() != 2 or len(shifts) != index.shape[1] or shifts.device != index.device):
        raise ValueError(f"shifts must have a row for each of the {index.shape[1]} edges, on their device")
    shifts = index.new_empty(index.shape[1], 0) if shifts is None else shifts.long().contiguous()
    row, col = index
    order = sort_pairs(index.flip(0), num_nodes, num_nodes)[0]
    ptr = torch.nn.functional.pad(col.bincount(minlength=num_nodes).cumsum(0), (1, 0))
    if len(row) and (kernel := kernels.eager_kernel("triplets", index)):
        return col, row, *kernel.triplets(index, shifts, order, ptr)
    ji, place = expand_runs(ptr[row], ptr[row + 1])
    kj = order[place]
    kept = (row[kj] != col[ji]) | (shifts[kj] != -shifts[ji]).any(1)
    kj, ji = kj[kept], ji[kept]
    return col, row, col[ji], row[ji], row[kj], kj, ji
