"""Drop rows of some sets, with whatever cannot stay without them, and renumber what points to the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.segments import Segments, host_offsets
from tdgraph.packed.edit import refuse_unseen_order
from tdgraph.packed.guesses import check_unambiguous, declaration, refuse_renumbering
from tdgraph.packed.indices import along_rows, kernel_vectors, outside_graph, shift
from tdgraph.packed.keys import Key, SetKey, field_name, set_name
from tdgraph.packed.kinds import SPARSE
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import check_named
from tdgraph.packed.unchecked import normalize_sets, rebuild, take_rows


def as_mask(chosen: Tensor, packed: Packed, set_key: SetKey) -> Tensor:
    """A mask of the rows of a set, from one or from their increasing numbers."""
    total, chosen = packed.segments[set_key].total, torch.as_tensor(chosen, device=packed.device)
    if set_key in packed.schema.unseen:
        refuse_unseen_order("the mask", as_mask(chosen, packed.with_unseen(()), set_key), set_key)
    if chosen.dtype is torch.bool:
        if chosen.shape != (total,):
            raise ValueError(f"The mask has the shape {list(chosen.shape)}, but there are {total} {set_name(set_key)}")
        return chosen
    if chosen.dim() != 1 or (len(chosen) and (chosen.is_floating_point() or chosen.dtype is torch.uint8)):
        raise TypeError(f"Choose {set_name(set_key)} by a bool mask or a vector of their numbers")
    if len(chosen) and (chosen[0] < 0 or chosen[-1] >= total or (chosen[1:] <= chosen[:-1]).any()):
        raise ValueError(f"The numbers of the chosen {set_name(set_key)} must increase and lie in 0..{total - 1}")
    return torch.zeros(total, dtype=torch.bool, device=packed.device).index_fill_(0, chosen.long(), True)


class _Kept(NamedTuple):
    """The rows of a set that stay."""

    mask: Tensor
    offsets: np.ndarray
    places: Tensor  # of each old row: its new place in its graph, or -1
    rows: Tensor  # of each new row: its old number


def _compact(mask: Tensor, old: Segments) -> _Kept:
    if kernel := kernels.eager_kernel("index", mask):
        offsets, places, rows = kernel.compact(mask.contiguous().numpy(), host_offsets(old))
        return _Kept(mask, offsets, torch.from_numpy(places), torch.from_numpy(rows))
    before = torch.nn.functional.pad(mask.cumsum(0), (1, 0))
    ptr = before[old.ptr]
    return _Kept(mask, ptr.cpu().numpy(), torch.where(mask, before[:-1] - ptr[old.index], -1), mask.nonzero()[:, 0])


def keep_rows(
    packed: Packed, masks: Mapping[SetKey, Tensor], check: Callable[[Packed, Set[SetKey]], Packed] | None = None
) -> Packed:
    """Only the rows in `masks`. An edge or a row of a further set goes when something it points to goes.

    Args:
        check: raises for the fields that cannot follow the sets that are cut.
    """
    kept, indices = _follow_indices(packed, masks)
    cut = {key for key, rows in kept.items() if len(rows.rows) < len(rows.mask)}
    packed = (check or _check_cut)(packed, cut) if cut else packed
    roles = packed.schema.roles
    columns = {}
    for key, old in packed.tensors().items():
        role, column = roles[key], indices.get(key, old)
        if role.set in kept:
            column = take_rows(column, role.dim, kept[role.set].rows)
        if key in indices:
            _check_renumbered(packed, key, column)
        if column is not old:
            columns[key] = column
    return normalize_sets(rebuild(packed, columns, {key: rows.offsets for key, rows in kept.items()}), packed)


def _is_dropped_with_targets(key: Key, role: Role) -> bool:
    """Whether the rows of this index go when what they point to goes."""
    return key[1] == "edge_index" or role.set[0] not in ("node", "edge", "graph")


def _follow_indices(packed: Packed, masks: Mapping[SetKey, Tensor]) -> tuple[dict[SetKey, _Kept], dict[Key, Tensor]]:
    """What stays of each set that is affected; and each index into those sets, renumbered, with all its old rows."""
    kept = {key: _compact(mask, packed.segments[key]) for key, mask in masks.items()}
    indices, changed = {}, set(kept)
    while changed:  # triplets follow their edges, which follow their nodes
        targets, changed = changed, set()
        for key, role in packed.schema.roles.items():
            if targets.isdisjoint(role.points_to):
                continue
            indices[key], stays = renumber(packed, key, {kept_set: rows.places for kept_set, rows in kept.items()})
            if _is_dropped_with_targets(key, role) and (role.set not in kept or (kept[role.set].mask & ~stays).any()):
                stays = stays & kept[role.set].mask if role.set in kept else stays
                kept[role.set] = _compact(stays, packed.segments[role.set])
                changed.add(role.set)
    return kept, indices


def renumber(packed: Packed, key: Key, tables: Mapping[SetKey, Tensor]) -> tuple[Tensor, Tensor]:
    """An index after its targets have moved, and the mask of its rows that point to nothing dropped.

    `tables` has each old row's new place in its graph, or -1, for the sets that have moved.
    """
    column, role = packed.columns[key], packed.schema.roles[key]
    if (result := _renumber_on_kernel(packed, column, role, tables)) is not None:
        return result
    if column.is_floating_point() or column.dtype is torch.bool or outside_graph(column, role, packed.segments).any():
        raise ValueError(
            f"{field_name(key)} is shifted like an index, but does not lie within its graph, so it cannot be "
            f"renumbered. Declare what it is with fields={{{key[1]!r}: Field(...)}}."
        )
    places, new = shift(column.long(), role, packed.segments), column
    for which, target in enumerate(role.points_to):
        if target in tables and len(tables[target]):
            flags = [places.new_full((1,), at == which, dtype=torch.bool) for at in range(len(role.points_to))]
            mine = along_rows(flags, places, role.dim) & (places >= 0)
            new = torch.where(mine, tables[target][places * mine], new)
    stays = ((new >= 0) | (places < 0)).movedim(role.dim, 0)
    return new.to(column.dtype if column.dtype.is_signed else torch.int64), stays.flatten(1).all(
        1
    ) if stays.dim() > 1 else stays


def _renumber_on_kernel(
    packed: Packed, column: Tensor, role: Role, tables: Mapping[SetKey, Tensor]
) -> tuple[Tensor, Tensor] | None:
    vectors = kernel_vectors(column, role, packed.segments)
    if vectors is None or not all(target in tables for target in role.points_to):
        return None
    new, stays = np.empty(column.shape, np.int64), np.ones(column.shape[-1], bool)
    for at, ((values, rows, starts), out) in enumerate(zip(vectors, new if role.dim else [new])):
        table = tables[role.points_to[at if len(role.points_to) > 1 else 0]].numpy()
        if not kernels.on_host("index").look_up(values, out, rows, starts, table, stays):
            return None
    return torch.from_numpy(new), torch.from_numpy(stays)


def _check_renumbered(packed: Packed, key: Key, column: Tensor) -> None:
    role = packed.schema.roles[key]
    if role.bounds != "markers" and not _is_dropped_with_targets(key, role) and (column < 0).any():
        raise ValueError(
            f"{field_name(key)} points to {set_name(role.points_to[0])} that would be dropped. Declare it with "
            f"points_to=, and it gets the marker -1 there; or with {declaration(key, role.set[0])} if it is no index."
        )
    if role.bounds in ("warning", "") and not torch.equal(column, packed.columns[key]):
        refuse_renumbering(key, role)


def check_change(packed: Packed, sets: Set[SetKey], order: Tensor | None = None) -> Packed:
    """Raise for a field that cannot follow the rows of `sets`. For `order`, see `check_unambiguous`."""
    for key, role in packed.schema.roles.items():
        if role.guessed:
            check_named(packed, key, sets)
        elif role.kind is SPARSE and any(level == "node" for level, _ in sets):
            _refuse_sparse(packed, key)
    return check_unambiguous(packed, sets, order)


def _check_cut(packed: Packed, sets: Set[SetKey]) -> Packed:
    for key, role in packed.schema.roles.items():
        if role.kind is SPARSE:
            _refuse_sparse(packed, key)
    return check_change(packed, sets)


def _refuse_sparse(packed: Packed, key: Key) -> None:
    if not packed.schema.roles[key].declared and len(packed) and not isinstance(packed.columns[key][0], Mapping):
        raise ValueError(
            f"{field_name(key)} is sparse or otherwise no dense tensor, so it cannot follow this edit. Make it a "
            f"dense tensor, delete it, or keep it as it is with {declaration(key, 'graph')}."
        )
