"""`periodic_graph` and `edge_vectors`."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_traced
from tdgraph.kernels.cells import ptr_to_index
from tdgraph.kernels.statistics import check_offsets
from tdgraph.ops.errors import BadGraph, LateErrors
from tdgraph.ops.recorded import as_operator, buffer, device_kernel, fill, is_recorded, real_rows, size_and_fault
from tdgraph.ops.search import as_points, expand_runs, nearest_edges, search, squared_lengths

MAX_IMAGES = 100_000  # of one atom, that may lie within the cutoff of another
FLAT = 1e-12  # the squared volume of a cell, over that of a box with its sides, below which it is singular
SLACK = 1e-7  # what only picks candidates looks so much further, to be safe from rounding
NO_CAP = 1 << 62

_SINGULAR = "'cell' of {graph} is singular, or not finite, along its periodic axes"
_TOO_MANY = f"The cutoff is so large for the 'cell' of {{graph}} that it reaches over {MAX_IMAGES:,} images of an atom"
_OVERFLOW = "The batch has {count} edges, more than max_edges"
_LATE = LateErrors(["'ptr' is wrong at {graph}", "'pos' of {graph} is not finite", _SINGULAR, _TOO_MANY, _OVERFLOW])


class Lattice(NamedTuple):
    """In float64, and with 0 for each axis that is not periodic."""

    cell: Tensor  # [B, 3, 3]
    reach: Tensor  # [B, 3]: how many cells the cutoff spans
    shares: Tensor  # [N, 3]: the fractional coordinates
    graph: Tensor  # [N]


def periodic_graph(
    pos: Tensor,
    cutoff: float,
    cell: Tensor,
    pbc: Any,
    ptr: Tensor | None,
    max_edges: int | None = None,
    max_num_neighbors: int | None = None,
) -> tuple[Tensor, ...]:
    """The edges between atoms, and their periodic images, that are nearer than `cutoff`.

    Args:
        pos: [N, 3], inside the cell or not.
        cutoff: the distance, in the units of `pos`.
        cell: [B, 3, 3], with one vector in each row. That of an axis that is not periodic is ignored.
        pbc: [B, 3] or [3], which axes are periodic.
        ptr: [B + 1], the offsets of each system's atoms, or None for one system.
        max_edges: gives the results this fixed length, so that a GPU is never waited for. The spare edges are loops
            on the last atom. More edges than this are an error.
        max_num_neighbors: each atom keeps the edges from so many of its nearest. A tie goes to the lower source, and
            then to the lower shift.

    Returns:
        `edge_index` [2, E], by target and then by source; the int64 `shifts` [E, 3] of the sources, in cells; and,
        with `max_edges`, the mask [E] of the real edges.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import periodic_graph
        >>> edge_index, shifts = periodic_graph(torch.zeros(1, 3), 2.5, 2 * torch.eye(3), [True, False, False], None)
        >>> shifts.tolist()
        [[-1, 0, 0], [1, 0, 0]]
    """
    cutoff, cell, pbc, ptr = _checked(pos, cutoff, cell, pbc, ptr)
    if (cap := NO_CAP if max_num_neighbors is None else min(operator.index(max_num_neighbors), NO_CAP)) < 0:
        raise ValueError(f"max_num_neighbors must not be negative, and is {cap}")
    if max_edges is not None and (operator.index(max_edges) < 0 or (max_edges and not len(pos))):
        raise ValueError(f"max_edges is {max_edges}, but it must be a count, and spare edges need an atom")
    if is_recorded(pos):
        sources, targets, shifts = recorded_periodic_edges(pos.detach(), cutoff, cell, pbc, ptr, cap)
        index = torch.stack([sources, targets])
        return (index, shifts) if max_edges is None else _with_spare_edges(index, shifts, len(pos), max_edges)
    if max_edges is None:
        return _edges(pos, cutoff, cell, pbc, ptr, cap)
    return _fixed_op(pos.detach(), cutoff, cell, pbc, ptr, max_edges, cap)


def _checked(pos: Tensor, cutoff: float, cell: Any, pbc: Any, ptr: Any) -> tuple[float, Tensor, Tensor, Tensor]:
    if not isinstance(pos, Tensor) or pbc is None:
        raise TypeError("pos must be a tensor, and pbc must say which axes are periodic")
    if pos.dim() != 2 or pos.shape[1] != 3:
        raise ValueError(f"pos must have the shape [atoms, 3], not {list(pos.shape)}")
    if not 0 <= cutoff < math.inf:
        raise ValueError(f"cutoff must be finite and not negative, and is {cutoff}")
    ptr = torch.arange(2, device=pos.device) * pos.shape[0] if ptr is None else torch.as_tensor(ptr, device=pos.device)
    if ptr.dim() != 1 or not ptr.shape[0] or ptr.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"ptr must be integers of the shape [systems + 1], not {ptr.dtype} {list(ptr.shape)}")
    count = ptr.shape[0] - 1
    cell = torch.as_tensor(cell, dtype=None if isinstance(cell, Tensor) else torch.float64, device=pos.device)
    if cell.shape != ((3 * count, 3) if cell.dim() == 2 else (count, 3, 3)):
        raise ValueError(
            f"cell must have the shape [{count}, 3, 3], not {list(cell.shape)}: ptr has {count + 1} offsets"
        )
    pbc = torch.as_tensor(pbc, device=pos.device).bool()
    is_laid_out = pbc.dim() == 1 or (pbc.dim() == 2 and pbc.shape[1] == 3)
    # With `|`, a recording need not know whether there is just one system.
    if pbc.dim() and not (is_laid_out and (pbc.numel() == 3) | (pbc.numel() == 3 * count)):
        raise ValueError(f"pbc must have the shape [{count}, 3] or [3], not {list(pbc.shape)}")
    pbc = pbc.reshape(-1, 3) if pbc.dim() else pbc
    cutoff = math.fabs(cutoff)  # unlike `float`, it gives a constant also while a model is recorded
    return cutoff, cell.detach().reshape(count, 3, 3), pbc.expand(count, 3), ptr.long().contiguous()


def _lattice(pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor) -> Lattice:
    cell = torch.where(pbc[:, :, None], cell.double(), 0).contiguous()
    gram = cell @ cell.mT + torch.diag_embed((~pbc).double())
    adjugate = torch.linalg.cross(gram.roll(-1, 1), gram.roll(1, 1))
    volume = (gram[:, 0] * adjugate[:, 0]).sum(1)
    inverse, has_atoms = adjugate / volume[:, None, None], ptr.diff() > 0
    reach = inverse.diagonal(0, 1, 2).sqrt() * pbc * (cutoff * (1 + SLACK))
    is_singular = ~(volume > FLAT * gram.diagonal(0, 1, 2).prod(1))
    for message, faults in ((_SINGULAR, is_singular), (_TOO_MANY, ((2 * reach).floor() + 1).prod(1) > MAX_IMAGES)):
        if (faults & has_atoms).any():
            raise BadGraph(message, int((faults & has_atoms).nonzero()[0]))
    graph = ptr_to_index(ptr, len(pos))
    duals = (inverse @ cell).mT
    return Lattice(cell, reach, pos @ duals[0] if len(cell) == 1 else _times(pos, duals, graph), graph)


def _times(rows: Tensor, matrices: Tensor, graph: Tensor | None) -> Tensor:
    """Each of `rows` [n, 3] @ its graph's matrix. Autocast leaves it exact."""
    by_row = (
        matrices if graph is None or (not is_recorded(rows) and len(matrices) == 1) else matrices.index_select(0, graph)
    )
    return rows[:, :1] * by_row[:, 0] + rows[:, 1:2] * by_row[:, 1] + rows[:, 2:] * by_row[:, 2]


@torch.compiler.disable
def _edges(
    pos: Tensor,
    cutoff: float,
    cell: Tensor,
    pbc: Tensor,
    ptr: Tensor,
    cap: int,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """A kernel may use the start of `out` for the results."""
    check_offsets(ptr, len(pos))
    if ptr[0] or ptr[-1] != len(pos):
        raise ValueError(f"ptr must run from 0 to the {len(pos)} atoms, not from {int(ptr[0])} to {int(ptr[-1])}")
    if not len(pos):
        return ptr.new_empty(2, 0), ptr.new_empty(0, 3)
    pos = as_points(pos, "pos", ptr)
    lattice, kernel = _lattice(pos, cutoff, cell, pbc, ptr), kernels.eager_kernel("periodic", pos)
    if kernel and ptr.diff().max() <= kernel.ALL_PAIRS:
        if kernel.HAS_FIXED_SHAPES:
            return _on_device(kernel, pos, cutoff, cell, pbc, ptr, cap, None)[:2]
        return kernel.all_pairs(pos, ptr, lattice, cutoff, cap, out)
    if (
        kernel
        and not kernel.HAS_FIXED_SHAPES
        and (found := kernel.among_images(pos, ptr, lattice, cutoff, SLACK, cap, out))
    ):
        return found
    homes = lattice.shares.floor().long()  # the cell that each atom lies in
    images = _images(lattice, homes)
    sources = pos[images[:, 0]] + _times(images[:, 1:], lattice.cell, lattice.graph[images[:, 0]])
    targets = pos - _times(homes, lattice.cell, lattice.graph)
    offsets = torch.searchsorted(images[:, 0].contiguous(), ptr)
    pairs = search(sources, targets, offsets, ptr, cutoff * (1 + SLACK), len(sources), False)[0]
    index, shifts = torch.stack([images[pairs[0], 0], pairs[1]]), images[pairs[0], 1:] + homes[pairs[1]]
    del pairs
    squares = squared_lengths(edge_vectors(pos, index, shifts, lattice.cell, lattice.graph))
    kept = ((squares < cutoff * cutoff) & ((index[0] != index[1]) | shifts.any(1))).nonzero()[:, 0]
    if cap < len(kept) and (nearest := nearest_edges(index[1, kept], squares[kept], cap)) is not None:
        kept = kept[nearest]
    return index[:, kept], shifts[kept]


def _on_device(
    kernel: Any, pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor, cap: int, size: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    result = kernel.search(pos, cell, pbc, ptr, *_limits(cutoff, cap), size, _LATE.flags(pos.device))
    _LATE.collect(pos.device)
    return result[:3]


def _limits(cutoff: float, cap: int) -> tuple[tuple[float, ...], int | None]:
    """As a device's kernel takes them."""
    return (cutoff, MAX_IMAGES, FLAT, SLACK), None if cap == NO_CAP else cap


def _images(lattice: Lattice, homes: Tensor) -> Tensor:
    """[n, 4], in order: each atom with each shift that brings it within reach of its system's first cell."""
    reach, shares = lattice.reach[lattice.graph], lattice.shares
    low = (-reach - shares).ceil().long().minimum(-homes)
    high = torch.where(reach > 0, (1 + reach - shares).floor().long(), -homes)
    sizes = high - low + 1
    atom, place = expand_runs(torch.zeros_like(sizes[:, 0]), sizes.prod(1))
    sizes = sizes[atom]
    steps = torch.stack(
        [place // (sizes[:, 1] * sizes[:, 2]), place // sizes[:, 2] % sizes[:, 1], place % sizes[:, 2]], 1
    )
    return torch.cat([atom[:, None], low[atom] + steps], 1)


@torch.library.custom_op("tdgraph::periodic_graph", mutates_args=())
def _fixed_op(
    pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor, max_edges: int, cap: int = NO_CAP
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = kernels.kernel_for("periodic", pos)
    if kernel and kernel.HAS_FIXED_SHAPES and len(pos) and len(cell):
        return _on_device(kernel, pos, cutoff, cell, pbc, ptr, cap, max_edges)
    index, shifts = _edges(pos, cutoff, cell, pbc, ptr, cap)
    return _with_spare_edges(index, shifts, len(pos), max_edges)


def _with_spare_edges(index: Tensor, shifts: Tensor, atoms: int, max_edges: int) -> tuple[Tensor, Tensor, Tensor]:
    if (spare := max_edges - len(shifts)) < 0:
        raise ValueError(f"{_OVERFLOW.format(count=len(shifts))}={max_edges}")
    mask = torch.arange(max_edges, device=index.device) < len(shifts)
    loops = index.new_full((2, spare), atoms - 1)
    return torch.cat([index, loops], 1), torch.cat([shifts, shifts.new_zeros(spare, 3)]), mask


@_fixed_op.register_fake
def _shapes(
    pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor, count: int, cap: int = NO_CAP
) -> tuple[Tensor, ...]:
    return ptr.new_empty(2, count), ptr.new_empty(count, 3), pbc.new_empty(count)


@as_operator("periodic_edges")
def recorded_periodic_edges(
    pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor, cap: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources [E], the targets [E] and the shifts [E, 3]."""
    index, shifts = _edges(pos, cutoff, cell, pbc, ptr.contiguous(), cap)
    return index[0], index[1], shifts


@as_operator(
    "padded_periodic_edges",
    lambda pos, *rest: (buffer(pos, 2, rest[-1]), buffer(pos, rest[-1], 3), *size_and_fault(pos, 0)),
)
def padded_periodic_edges(
    pos: Tensor, cutoff: float, cell: Tensor, pbc: Tensor, ptr: Tensor, cap: int, capacity: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The index and the shifts. The atoms past the last offset are padding, and so are the systems without atoms."""
    if kernel := device_kernel("periodic", pos):
        if not (len(pos) and len(cell)):
            return ptr.new_zeros(2, capacity), ptr.new_zeros(capacity, 3), *size_and_fault(pos, 0)
        flags = ptr.new_full((len(_LATE.messages),), -1)
        index, shifts, _, ends = kernel.search(pos, cell, pbc, ptr, *_limits(cutoff, cap), capacity, flags, True)
        return index, shifts, ends[-1].clone(), (flags[: kernel.OVERFLOW.value] >= 0).any().long()
    out = buffer(pos, 2, capacity), buffer(pos, capacity, 3)
    try:
        index, shifts = _edges(pos[: real_rows(ptr, len(pos))], cutoff, cell, pbc, ptr, cap, out)
    except ValueError:
        return out[0].zero_(), out[1].zero_(), *size_and_fault(pos, None)
    fill(out[0], index, 1)
    fill(out[1], shifts, 0)
    return *out, *size_and_fault(pos, len(shifts))


def edge_vectors(
    pos: Tensor,
    edge_index: Tensor,
    shifts: Tensor | None = None,
    cell: Tensor | None = None,
    batch: Tensor | None = None,
) -> Tensor:
    """`pos[edge_index[0]] - pos[edge_index[1]] + shifts @ cell`, with derivatives for `pos` and `cell`.

    Args:
        pos: [N, 3].
        edge_index: [2, E].
        shifts: [E, 3], from `periodic_graph`.
        cell: [B, 3, 3], or [3, 3] for one system. `shifts` needs it.
        batch: [N], the system of each atom. It is needed if there are several cells.

    Returns:
        [E, 3], from each edge's target to its source.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import edge_vectors
        >>> edge_vectors(torch.tensor([[0.0, 0.0, 0.0], [1.0, 2.0, 0.0]]), torch.tensor([[1], [0]])).tolist()
        [[1.0, 2.0, 0.0]]
    """
    vectors = pos.index_select(0, edge_index[0]) - pos.index_select(0, edge_index[1])
    if shifts is None:
        return vectors
    if cell is None or cell.shape[-1] != 3 or cell.numel() % 9:
        raise ValueError(
            f"shifts need a cell of the shape [systems, 3, 3], not {cell if cell is None else list(cell.shape)}"
        )
    if shifts.shape != vectors.shape:
        raise ValueError(f"shifts has the shape {list(shifts.shape)}, but the edges need {list(vectors.shape)}")
    cell = cell.reshape(-1, 3, 3)
    if batch is None and cell.shape[0] != 1:
        raise ValueError(f"There are {cell.shape[0]} cells, so give batch=, the system of each atom")
    if batch is not None and not is_traced(batch) and cell.shape[0] == 1 and batch.is_cpu and batch.any():
        raise ValueError("There is one cell, but batch has several systems")
    return vectors + _times(
        shifts.to(vectors.dtype), cell, None if batch is None else batch.index_select(0, edge_index[1])
    )
