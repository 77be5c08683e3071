"""Add, drop, merge and reorder the nodes or the edges of packed graphs. Their fields and indices follow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Set

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops import segment_reduce
from tdgraph.ops.append import append_to_segments
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.guesses import refuse_renumbering
from tdgraph.packed.indices import named_indices, unshift, why_no_index
from tdgraph.packed.keys import EDGE, GRAPH, NODE, NOTES, Key, SetKey, Store, field_name, rule_name
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import same
from tdgraph.packed.subgraph import check_change, keep_rows, renumber
from tdgraph.packed.unchecked import normalize_sets, rebuild, take_rows
from tdgraph.transforms.fields import EDGE_INDEX, batch_index, edge_set, ends

_REDUCTIONS = {"add": "sum", "mul": "prod", "amax": "max", "amin": "min"}
_OF_OLD_EDGES = frozenset({"edge_attr", "edge_weight", "edge_type", "edge_shift"})  # whatever their sizes and kinds


def _check(packed: Packed, sets: Set[SetKey], order: Tensor | None = None) -> Packed:
    """Raise for a field that cannot follow a change of `sets`."""
    for level, store in sets if (None, "graph_mask") in packed.columns else ():
        if (key := (store, f"{level}_mask")) in packed.columns:
            raise ValueError(
                f"{field_name(key)} would not mark the real rows after this transform. Pad last: transform before "
                f"pad_to(), or give the transform to the loader as batch_transform."
            )
    return check_change(packed, sets, order)


def _ids(packed: Packed, sets: Collection[SetKey]) -> dict[Key, Role]:
    """Fields such as `mol_index`, which are named like an index into `sets`, and whose values show otherwise."""
    roles = packed.schema.roles
    return {
        key: roles[key]
        for key in named_indices(packed)
        if "edge_index" not in rule_name(key) and set(roles[key].points_to) & set(sets) and why_no_index(packed, key)
    }


def members(packed: Packed, set_key: SetKey) -> dict[Key, Role]:
    """The tensors that have a row for each member of a set."""
    return {key: role for key, role in packed.schema.roles.items() if role.set == set_key and role.kind.is_tensor}


def indices_into(packed: Packed, set_key: SetKey) -> list[Key]:
    """The indices into a set."""
    return [key for key, role in packed.schema.roles.items() if set_key in role.points_to]


def shuffle_within(rows: Segments) -> Tensor:
    """[N]: a random order of the rows of each segment."""
    return torch.randint(1 << 31, (rows.total,), device=rows.ptr.device).add_(rows.index << 31).argsort()


def keep(packed: Packed, masks: Mapping[SetKey, Tensor]) -> Packed:
    if not (ids := _ids(packed, masks)):
        return keep_rows(packed, masks, _check)
    plain = packed.updated({key: role._replace(points_to=(), bounds="") for key, role in ids.items()})
    return keep_rows(plain, masks, _check).updated(ids)


def append_rows(
    packed: Packed, set_key: SetKey, counts: np.ndarray, given: Mapping[Key, Tensor], copied: Tensor | None = None
) -> Packed:
    """Each graph gets `counts` more rows, after its own. A field that is not `given` gets zeros there, or markers.

    Args:
        given: the new rows of all the graphs, in the packed layout.
        copied: for each new row, the old one whose values it gets instead of zeros; or the number of old rows.
    """
    old, added, columns = packed.offsets(set_key), offsets_of(counts), {}
    packed = _check(packed, {set_key}) if added[-1] else packed
    for key, role in members(packed, set_key).items():
        column, new = packed.columns[key], given.get(key)
        if new is None and (copied is not None or role.bounds == "markers"):
            new = role.kind.blank(column, role.dim, int(added[-1]) if copied is None else 1)
            new = new - 1 if role.bounds == "markers" else new
            new = new if copied is None else take_rows(torch.cat([column, new], role.dim), role.dim, copied)
        columns[key] = append_to_segments(column, new, role.dim, old, added)
    result = rebuild(packed, columns, {set_key: old + added})
    return normalize_sets(result, packed) if set_key[0] == "node" else result


def move_rows(
    packed: Packed,
    set_key: SetKey,
    offsets: np.ndarray,
    sources: Tensor,
    places: Callable[[], Tensor],
    given: Mapping[Key, Tensor] | None = None,
) -> Packed:
    """New rows for a set, each with the values of the old row `sources`, but for the columns `given`.

    Args:
        places: gives the new place of each old row within its graph. It is called if an index points to them.
    """
    packed, columns = _check(packed, {set_key}, sources if same(offsets, packed.offsets(set_key)) else None), {}
    ids = _ids(packed, [set_key])
    if indices := [key for key in indices_into(packed, set_key) if key not in ids]:
        tables = {set_key: places()}
        columns = {key: renumber(packed, key, tables)[0] for key in indices}
        for key in named_indices(packed):
            if key in columns and not torch.equal(columns[key], packed.columns[key]):
                refuse_renumbering(key, packed.schema.roles[key])
    for key, role in members(packed, set_key).items():
        columns[key] = (
            given[key]
            if given and key in given
            else take_rows(columns.get(key, packed.columns[key]), role.dim, sources)
        )
    return rebuild(packed, columns, {set_key: offsets})


def merge_edges(packed: Packed, store: Store, names: Collection[str] | None, reduce: str) -> Packed:
    """Sort each graph's edges, and make one of those that are equal.

    The fields `names`, or all that are no index, are reduced. The others keep their first value.
    """
    set_key, (sources, targets) = edge_set(store), ends(packed, store)
    index = batch_index(packed, (store, "edge_index"))
    order, ptr = sort_pairs(index, packed.segments[sources].total, packed.segments[targets].total)
    offsets, merged = torch.searchsorted(ptr, packed.segments[set_key].ptr), {}
    reduce = _REDUCTIONS.get(reduce, reduce)
    for key, role in members(packed, set_key).items() if len(ptr) <= len(order) and reduce != "any" else ():
        if not role.points_to and (names is None or key[1] in names):
            values = packed.columns[key].movedim(role.dim, 0)
            result = segment_reduce(values.index_select(0, order), ptr, reduce)
            merged[key] = (result if reduce == "mean" else result.to(values.dtype)).movedim(0, role.dim)

    def places() -> Tensor:
        runs = torch.repeat_interleave(ptr.diff(), output_size=len(order))
        return torch.empty_like(order).index_copy_(0, order, runs) - offsets[packed.segments[set_key].index]

    return move_rows(packed, set_key, offsets.cpu().numpy(), order.index_select(0, ptr[:-1]), places, merged)


def append_edges(packed: Packed, store: Store, index: Tensor) -> Packed:
    """More edges, with zeros in their fields. `index` counts through the batch, and is grouped by graph."""
    sources, targets = (packed.segments[node_set] for node_set in ends(packed, store))
    graph = sources.index.index_select(0, index[0])
    local = index - torch.stack([sources.ptr.index_select(0, graph), targets.ptr.index_select(0, graph)])
    counts = graph.bincount(minlength=len(packed)).cpu().numpy()
    return append_rows(packed, edge_set(store), counts, {(store, "edge_index"): local})


def replace_edges(packed: Packed, index: Tensor) -> Packed:
    """Other edges, grouped by graph and counting through the batch. The fields of the old ones go with them."""
    nodes, roles = packed.segments[NODE], packed.schema.roles
    packed = packed.updated(without=[key for key in roles if key[0] is None and key[1] in _OF_OLD_EDGES])
    if indices_into(packed, EDGE):
        packed = keep(packed, {EDGE: index.new_zeros(packed.segments[EDGE].total, dtype=torch.bool)})
    packed = _check(packed, {EDGE})
    old = [part for key in members(packed, EDGE) if key != EDGE_INDEX for part in (key, (*key, NOTES))]
    offsets = torch.searchsorted(nodes.index.index_select(0, index[1]), packed.segments[GRAPH].ptr).cpu().numpy()
    role = Role(EDGE, 1, points_to=(NODE,), bounds="error")
    local = unshift(EDGE_INDEX, index, role, {EDGE: Segments(offsets, packed.device), NODE: nodes})
    return rebuild(packed.updated(without=old), {EDGE_INDEX: local}, {EDGE: offsets}, {EDGE_INDEX: role})
