"""Drop rows of some sets, with whatever cannot stay without them, and renumber what points to the rest."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from tdgraph.ops.segments import Segments
from tdgraph.packed.edit import refuse_unseen_order, tidy
from tdgraph.packed.guesses import lists_rows, undecided, warn_if_fixed_shape, warn_if_no_index
from tdgraph.packed.indices import along_rows, outside_graph, shift
from tdgraph.packed.keys import (
    NOTES,
    Key,
    SetKey,
    field_name,
    set_name,
)
from tdgraph.packed.kinds import (
    SPARSE,
)
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import check_named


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


def keep_rows(packed: Packed, masks: Mapping[SetKey, Tensor]) -> Packed:
    """Only the rows in `masks`. An edge or a row of a further set goes when something it points to goes."""
    roles, masks = packed.schema.roles, dict(masks)
    indices = {key: role for key, role in roles.items() if role.points_to}
    places: dict[Key, Tensor] = {}
    changed = True
    while changed:  # triplets follow their edges, which follow their nodes
        changed = False
        for key, role in indices.items():
            if not masks.keys().isdisjoint(role.points_to):
                if key not in places:
                    places[key] = _places(packed, key, role)
                if key[1] == "edge_index" or role.set[0] not in ("node", "edge", "graph"):
                    stays = _look_up(places[key], role, masks, True).movedim(role.dim, 0)
                    stays = stays.flatten(1).all(1) if stays.dim() > 1 else stays
                    if role.set not in masks or (masks[role.set] & ~stays).any():
                        masks[role.set], changed = masks.get(role.set, stays) & stays, True
    for key, role in roles.items():
        check_named(packed, key, masks)
        _refuse_doubt(packed, key, role, masks)

    segments, numbers = {}, {}
    for key, mask in masks.items():
        old, before = packed.segments[key], torch.nn.functional.pad(mask.cumsum(0), (1, 0))
        segments[key] = Segments(before[old.ptr].cpu().numpy(), packed.device)
        numbers[key] = torch.where(mask, before[:-1] - segments[key].ptr[old.index], -1)
    rows, columns = {key: mask.nonzero()[:, 0] for key, mask in masks.items()}, {}
    for key, column in packed.tensors().items():
        role = roles[key]
        if key in places:
            dtype = column.dtype if column.dtype.is_signed else torch.int64
            column = _look_up(places[key], role, numbers, column).to(dtype)
        if role.set in rows:
            column = column.index_select(role.dim, rows[role.set])
        if key in places and role.bounds != "markers" and (column < 0).any():
            raise ValueError(
                f"{field_name(key)} points to {set_name(role.points_to[0])} that would be dropped. Declare it with "
                f"points_to=, and it gets the marker -1 there."
            )
        if key in places and role.bounds in ("warning", "") and not torch.equal(column, packed.columns[key]):
            warn_if_no_index(packed, key)
        if column.shape != packed.columns[key].shape:
            warn_if_fixed_shape(packed, key)
        if key in places or role.set in rows:
            columns[key] = column
    return tidy(packed.updated(columns=columns, segments=segments, without=[(*k, NOTES) for k in columns]), packed)


def _places(packed: Packed, key: Key, role: Role) -> Tensor:
    """The batch-wide value of an index, with negative markers."""
    column = packed.columns[key]
    if column.is_floating_point() or column.dtype is torch.bool or outside_graph(column, role, packed.segments).any():
        raise ValueError(
            f"{field_name(key)} is shifted like an index, but does not lie within its graph, so it cannot be "
            f"renumbered. Declare what it is with fields={{{key[1]!r}: Field(...)}}."
        )
    return shift(column.long(), role, packed.segments)


def _look_up(places: Tensor, role: Role, tables: Mapping[SetKey, Tensor], otherwise: Tensor | bool) -> Tensor:
    """`tables[target][places]`, with `otherwise` for markers and for targets that have no table."""
    result = torch.as_tensor(otherwise, device=places.device).expand_as(places)
    for which, target in enumerate(role.points_to):
        if target in tables and len(tables[target]):
            flags = [places.new_full((1,), at == which, dtype=torch.bool) for at in range(len(role.points_to))]
            mine = along_rows(flags, places, role.dim) & (places >= 0)
            result = torch.where(mine, tables[target][places * mine], result)
    return result


def _refuse_doubt(packed: Packed, key: Key, role: Role, masks: Mapping[SetKey, Tensor]) -> None:
    if role.alternatives and not masks.keys().isdisjoint((role.set, *role.points_to, *role.alternatives)):
        raise undecided(key, role)
    if role.kind is SPARSE and not role.declared and len(packed) and not isinstance(packed.columns[key][0], Mapping):
        fault = "is sparse or otherwise no dense tensor"
    elif lists_rows(packed, key, masks):
        fault = "is no tensor, but has an entry for each row that is being cut"
    else:
        return
    raise ValueError(
        f"{field_name(key)} {fault}, so it cannot follow this edit. Make it a dense tensor, delete it, or "
        f"declare it Field('graph') to keep it as it is."
    )
