"""Index fields: between graph-local and batch-wide numbers, and whether they stay inside their graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.segments import Segments, copy_of, host_offsets
from tdgraph.packed.guesses import only_named_an_index
from tdgraph.packed.keys import Key, SetKey, field_name, set_name
from tdgraph.packed.model import Flat, Packed, Role


def along_rows(per_target: Sequence[Tensor], values: Tensor, dim: int) -> Tensor:
    """One [rows] tensor for each target of an index, shaped to broadcast against its `values`."""
    if len(per_target) > 1:
        return torch.stack(list(per_target), 1 - dim).to(values.device)
    return per_target[0].view([-1 if d == dim else 1 for d in range(values.dim())]).to(values.device)


def _starts(values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> Tensor:
    graph = segments[role.set].index
    return along_rows([segments[key].ptr.index_select(0, graph) for key in role.points_to], values, role.dim)


def kernel_vectors(values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> list[tuple[Any, ...]] | None:
    """Each vector of an ordinary index on the CPU, with the offsets of its rows and of its target, for the kernels."""
    ordinary = values.dtype is torch.int64 and role.bounds != "markers" and values.dim() == role.dim + 1 <= 2
    if not (ordinary and kernels.eager_kernel("index", values)) or values.shape[-1] != segments[role.set].total:
        return None
    vectors, rows = values.numpy() if role.dim else [values.numpy()], host_offsets(segments[role.set])
    targets = role.points_to * len(vectors) if len(role.points_to) == 1 else role.points_to
    return [(vector, rows, host_offsets(segments[key])) for vector, key in zip(vectors, targets, strict=True)]


def _shift_on_kernel(values: Tensor, role: Role, segments: Mapping[SetKey, Segments], sign: int) -> Tensor | None:
    if (vectors := kernel_vectors(values, role, segments)) is None:
        return None
    result = torch.empty(values.shape, dtype=torch.int64, device=values.device)
    for (vector, rows, starts), out in zip(vectors, result.numpy() if role.dim else [result.numpy()]):
        kernels.on_host("index").shift_vector(vector, out, rows, starts, sign)
    return result


def shift_pairs(values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> tuple[Tensor, bool] | None:
    """An ordinary `edge_index` on the CPU, shifted, and whether it lay within its graphs. None for any other."""
    rows = segments[role.set]
    ordinary = role.dim == 1 and values.shape == (2, rows.total) and values.dtype is torch.int64
    if not ordinary or role.bounds == "markers" or not (kernel := kernels.eager_kernel("index", values)):
        return None
    sources, targets = host_offsets(segments[role.points_to[0]]), host_offsets(segments[role.points_to[-1]])
    shifted, fits = kernel.shift_pairs(values.contiguous().numpy(), host_offsets(rows), sources, targets)
    return torch.from_numpy(shifted), fits


def shifted_dtype(dtype: torch.dtype, role: Role, largest_set: int) -> torch.dtype:
    """int64 where the stored type is too narrow, and where PyG's arithmetic promotes it."""
    if dtype is torch.int64 or dtype.is_floating_point or dtype.is_complex:
        return dtype
    return torch.int64 if dtype is torch.bool or role.shift_shape or largest_set > torch.iinfo(dtype).max else dtype


def shift(values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> Tensor:
    """A contiguous copy of a graph-local index that counts through all the graphs."""
    if (pairs := shift_pairs(values, role, segments)) is not None:
        return pairs[0]
    if (result := _shift_on_kernel(values, role, segments, 1)) is not None:
        return result
    dtype = shifted_dtype(values.dtype, role, max([segments[key].total for key in role.points_to]))
    values, starts = values.to(dtype), _starts(values, role, segments).to(dtype)
    return (values + (starts * (values >= 0) if role.bounds == "markers" else starts)).contiguous()


def unshift(key: Key, values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> Tensor:
    """The inverse of `shift`."""
    if (result := _shift_on_kernel(values, role, segments, -1)) is not None:
        return result
    starts = _starts(values, role, segments)
    if role.bounds == "markers":
        starts = starts * (values >= 0)
        below = (values < starts) & (values >= 0)  # they would pass for markers
        if fault := _first_outside(key, values, role, below, segments, None):
            raise ValueError(fault)
    return values - starts.to(values.dtype)


def flatten(packed: Packed) -> Flat:
    """`packed` with shifted indices. The other columns are shared."""
    segments = {key: copy_of(old) for key, old in packed.segments.items()}
    return shift_all(Packed(packed.schema, segments, packed.columns))


def shift_all(packed: Packed) -> Flat:
    """As `flatten`, for a `packed` that nothing else holds."""
    roles, segments = packed.schema.roles, packed.segments
    columns = {
        key: shift(column, roles[key], segments) if roles[key].points_to else column
        for key, column in packed.columns.items()
    }
    return Flat(Packed(packed.schema, segments, columns))


def outside_graph(values: Tensor, role: Role, segments: Mapping[SetKey, Segments]) -> Tensor:
    """The mask of local indices that lie outside their graph."""
    graph = segments[role.set].index
    limits = along_rows([segments[key].lengths.index_select(0, graph) for key in role.points_to], values, role.dim)
    return values >= limits if role.bounds == "markers" else (values >= limits) | (values < 0)


def check_indices(packed: Packed, keys: Iterable[Key] | None = None, *, numbers: Sequence[int] | None = None) -> None:
    """Raise for an index that leaves its graph, and for a field that would be shifted but can be no index.

    Args:
        keys: the fields to check; all by default.
        numbers: what messages call each graph, if not by its position.
    """
    for key in packed.columns if keys is None else keys:
        role, values = packed.schema.roles[key], packed.columns[key]
        if not role.bounds or values.is_meta or (role.bounds == "warning" and len(packed) < 2):
            continue
        vectors = kernel_vectors(values, role, packed.segments)
        if vectors is not None and all(kernels.on_host("index").vector_fits(*vector) for vector in vectors):
            continue
        if role.bounds != "warning":
            outside = outside_graph(values, role, packed.segments)
            if fault := _first_outside(key, values, role, outside, packed.segments, numbers):
                raise ValueError(fault)
        elif fault := why_no_index(packed, key, numbers):
            raise only_named_an_index(key, role, f"{fault}, and would have the number of earlier nodes added to it")


def why_no_index(packed: Packed, key: Key, numbers: Sequence[int] | None = None) -> str:
    """What shows that a field is no index into the sets that its name suggests, or ""."""
    role, values = packed.schema.roles[key], packed.columns[key]
    if values.numel() and (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool):
        return f"{field_name(key)} has the type {values.dtype}"
    return _first_outside(key, values, role, outside_graph(values, role, packed.segments), packed.segments, numbers)


def named_indices(packed: Packed) -> list[Key]:
    """The fields that only their names make indices."""
    return [key for key, role in packed.schema.roles.items() if role.bounds == "warning"]


def _first_outside(
    key: Key,
    values: Tensor,
    role: Role,
    mask: Tensor,
    segments: Mapping[SetKey, Segments],
    numbers: Sequence[int] | None,
) -> str:
    if mask.is_meta or not mask.any():
        return ""
    at = mask.movedim(role.dim, 0).nonzero()[0].tolist()
    rows = segments[role.set]
    graph = int(rows.index[at[0]])
    target = role.points_to[at[1] if len(role.points_to) > 1 else 0]
    member = role.set[0] if role.set[0] in ("node", "edge") else "row"
    return (
        f"{field_name(key)} of graph {graph if numbers is None else numbers[graph]} holds "
        f"{values.movedim(role.dim, 0)[tuple(at)].item()} at {member} {at[0] - int(rows.ptr[graph])}, "
        f"which is none of that graph's {int(segments[target].lengths[graph])} {set_name(target)}"
    )


def as_integers(key: Key, values: Tensor) -> Tensor:
    """A field that is surely an index. An edgeless graph's is often a float tensor, which spreads by promotion."""
    if values.dtype is torch.bool or values.is_complex():
        raise TypeError(f"{field_name(key)} is an index, so it cannot have the type {values.dtype}")
    if not values.is_floating_point():
        return values
    whole = values.long()
    if not values.is_meta and not torch.equal(whole.to(values.dtype), values):
        raise ValueError(f"{field_name(key)} is an index, but holds {values[whole != values][0].item()}")
    return whole


def renumbered(values: Tensor, role: Role, orders: Mapping[SetKey, Tensor | None]) -> Tensor:
    """A batch-wide index, after the rows of the sets that it points to were taken in these `orders`."""
    for which, target in enumerate(role.points_to):
        if (order := orders.get(target)) is not None:
            flags = [values.new_full((1,), at == which, dtype=torch.bool) for at in range(len(role.points_to))]
            mine = along_rows(flags, values, role.dim) & (values >= 0) & (values < len(order))
            values = torch.where(mine, order.argsort().to(values)[(values * mine).long()], values)
    return values


def group_rows(
    key: Key, values: Tensor, role: Role, segments: Mapping[SetKey, Segments]
) -> tuple[Tensor, Tensor | None]:
    """Find the graph of each row of a batch-wide index from what it points to.

    Returns the [B] rows of each graph, and the stable order that groups the rows, or None if they are grouped.
    """
    vectors = values.movedim(role.dim, -1)
    vectors = vectors.reshape(math.prod(vectors.shape[:-1]), vectors.shape[-1]).long()
    owners = []
    for at, vector in enumerate(vectors):
        target = role.points_to[at if len(role.points_to) > 1 else 0]
        rows = segments[target]
        outside = vector >= rows.total if role.bounds == "markers" else (vector >= rows.total) | (vector < 0)
        if outside.any():
            row = int(outside.nonzero()[0])
            raise ValueError(
                f"{field_name(key)} holds {int(vector[row])} at position {row}, "
                f"but the batch has {rows.total} {set_name(target)}"
            )
        owners.append(torch.cat([rows.index, rows.index.new_full((1,), -1)])[vector.clamp(min=-1)])
    graphs = torch.stack(owners)
    owner = graphs.amax(0)
    wrong = ((graphs != owner) & (graphs >= 0)).any(0) | (owner < 0)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        involved = " and ".join(f"graph {graph}" for graph in graphs[:, row].unique().tolist() if graph >= 0)
        fault = f"joins {involved}" if involved else "belongs to no graph"
        raise ValueError(f"{field_name(key)} holds {vectors[:, row].tolist()} at position {row}, which {fault}")
    order = owner.argsort(stable=True) if (owner[1:] < owner[:-1]).any() else None
    return owner.bincount(minlength=len(segments[role.points_to[0]])), order
