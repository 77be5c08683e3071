"""`triplets`: the pairs of edges that meet at a node."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.grouping import index_to_ptr
from tdgraph.ops.recorded import as_operator, buffer, device_kernel, fill, is_recorded, size_and_fault
from tdgraph.ops.search import expand_runs


@torch.compiler.disable
def triplets(edge_index: Tensor, num_nodes: int, shifts: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each path k -> j -> i that does not come back to its start, as PyG's DimeNet takes them.

    Args:
        edge_index: [2, E].
        num_nodes: the number of nodes.
        shifts: [E, 3], from `periodic_graph`. Another image of an atom is then another atom.

    Returns:
        `(col, row, idx_i, idx_j, idx_k, idx_kj, idx_ji)`: the targets and the sources of the edges, each [E]; then for
        each of T paths its nodes i, j and k, and its edges kj and ji, each [T]. Paths are ordered by ji, and then by k.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import triplets
        >>> col, row, i, j, k, kj, ji = triplets(torch.tensor([[0, 1], [1, 2]]), num_nodes=3)
        >>> k.tolist(), j.tolist(), i.tolist()
        ([0], [1], [2])
    """
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"edge_index must be integers [2, edges], not {edge_index.dtype} {list(edge_index.shape)}")
    index = (edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index).long().contiguous()
    if shifts is not None and (shifts.dim() != 2 or len(shifts) != index.shape[1] or shifts.device != index.device):
        raise ValueError(f"shifts must have a row for each of the {index.shape[1]} edges, on their device")
    shifts = None if shifts is None else shifts.long().contiguous()
    paths = recorded_triplets(index, shifts, num_nodes) if is_recorded(index) else _paths(index, shifts, num_nodes)
    return index[1], index[0], *paths.unbind()


def _paths(index: Tensor, shifts: Tensor | None, num_nodes: int, out: Tensor | None = None) -> Tensor:
    """[5, T]. A kernel may use the start of `out` for it."""
    if (outside := (index < 0) | (index >= num_nodes)).any():
        raise ValueError(f"edge_index holds {int(index[outside][0])}, which is none of the {num_nodes} nodes")
    shifts = index.new_empty(index.shape[1], 0) if shifts is None else shifts
    row, col = index
    order = sort_pairs(index.flip(0), num_nodes, num_nodes)[0]
    ptr = index_to_ptr(col, num_nodes)
    if len(row) and (kernel := kernels.eager_kernel("triplets", index)):
        return kernel.triplets(index, shifts, order, ptr, out)
    ji, place = expand_runs(ptr[row], ptr[row + 1])
    kj = order[place]
    kept = (row[kj] != col[ji]) | (shifts[kj] != -shifts[ji]).any(1)
    kj, ji = kj[kept], ji[kept]
    return torch.stack([col[ji], row[ji], row[kj], kj, ji])


@as_operator("triplets")
def recorded_triplets(index: Tensor, shifts: Tensor | None, num_nodes: int) -> Tensor:
    return _paths(index.contiguous(), None if shifts is None else shifts.contiguous(), num_nodes)


@as_operator("padded_triplets", lambda index, *rest: (buffer(index, 5, rest[-1]), *size_and_fault(index, 0)))
def padded_triplets(
    index: Tensor, shifts: Tensor | None, edges: Tensor, nodes: Tensor, rows: int, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`edges` and `nodes`, int64 [], are the real numbers of each. `rows` is the capacity of the nodes."""
    if (kernel := device_kernel("triplets", index)) and index.shape[1]:
        is_real = torch.arange(index.shape[1], device=index.device) < edges
        is_inside = ((index >= 0) & (index < nodes.clamp(max=rows))).all(0)
        index = index.masked_fill(~(is_real & is_inside), rows).contiguous()  # a node that no edge counts as entering
        keys, order = (index[1] * rows + index[0]).sort(stable=True)
        ptr = torch.searchsorted(keys, torch.arange(rows + 2, device=index.device) * rows)
        shifts = index.new_empty(index.shape[1], 0) if shifts is None else shifts.contiguous()
        out, ends = kernel.padded_triplets(index, shifts, order, ptr, capacity)
        return out, ends[-1].clone(), (is_real & ~is_inside).any().long()
    out, real = buffer(index, 5, capacity), slice(max(int(edges), 0) if index.shape[1] else 0)
    shifts = None if shifts is None else shifts[real].contiguous()
    try:
        paths = _paths(index[:, real].contiguous(), shifts, min(max(int(nodes), 0), rows) if real.stop else 0, out)
    except ValueError:
        return out.zero_(), *size_and_fault(index, None)
    fill(out, paths, 1)
    return out, *size_and_fault(index, paths.shape[1])
