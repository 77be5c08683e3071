"""Add, drop, merge and reorder the nodes or the edges of packed graphs. Their fields and indices follow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Set

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops import segment_reduce
from tdgraph.ops.append import append_to_segments
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.segments import Segments, copy_of, offsets_of, upload
from tdgraph.packed.guesses import lists_rows, warn_if_fixed_shape, warn_of_level, warn_once
from tdgraph.packed.indices import unshift
from tdgraph.packed.keys import EDGE, GRAPH, NODE, Key, SetKey, Store, field_name, rule_name
from tdgraph.packed.kinds import SPARSE
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import check_named, fresh_set
from tdgraph.packed.subgraph import keep_rows, renumber
from tdgraph.packed.unchecked import rebuild, take_rows, tidy
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import EDGE_INDEX, batch_index, edge_set, edges, ends, has

_REDUCTIONS = {"add": "sum", "mul": "prod", "amax": "max", "amin": "min"}
_LABEL = (None, "y")


def _settle(packed: Packed, sets: Set[SetKey]) -> Packed:
    """Stand by each guess that a change of `sets` depends on, and warn of it. A script that ran with PyG goes on."""
    schema, settled = packed.schema, {}
    for key, role in schema.roles.items():
        check_named(packed, key, sets)
        if role.alternatives and not sets.isdisjoint((role.set, *role.points_to, *role.alternatives)):
            settled[key] = role._replace(alternatives=(), guessed=role.set != GRAPH)
            if key[1:] != ("y",) or role.set != GRAPH:
                warn_of_level(schema, key, role.set, role.alternatives[0][0])
        elif not role.kind.is_tensor:
            _check_other_values(packed, key, role, sets)
    for level, store in sets if (None, "graph_mask") in schema.roles else ():
        if (key := (store, f"{level}_mask")) in schema.roles:
            warn_once(schema, key, f"{field_name(key)} will not mark the real rows after this transform. Pad last.")
    return packed.updated(settled) if settled else packed


def _check_other_values(packed: Packed, key: Key, role: Role, sets: Set[SetKey]) -> None:
    advice = "Make it a dense tensor, delete it, or declare it Field('graph') to keep it as it is."
    if role.kind is SPARSE and not role.declared and any(level == "node" for level, _ in sets):
        if not isinstance(packed.columns[key][0], Mapping):
            raise BadGraph(
                f"{field_name(key)} of {{graph}} is no dense tensor, so it cannot follow its nodes. {advice}"
            )
    elif any(packed.segments[each].total and lists_rows(packed, key, [each]) for each in sets):
        warn_once(packed.schema, key, f"{field_name(key)} is no tensor, so it does not follow its rows. {advice}")


def leave_label(packed: Packed) -> Packed:
    """One graph's `y` may have as many entries as it has edges by chance. It then stays as it is, with a warning."""
    role = packed.schema.roles.get(_LABEL) if len(packed) == 1 else None
    if role is None or role.set != EDGE or not role.guessed or role.varies:
        return packed
    own = fresh_set(_LABEL, packed.segments)
    return packed.updated(
        {_LABEL: role._replace(set=own, alternatives=(EDGE,))}, segments={own: copy_of(packed.segments[EDGE])}
    )


def _is_only_named_an_index(key: Key, role: Role) -> bool:
    return role.bounds == "warning" and not role.declared and "edge_index" not in rule_name(key)


def _unrenumbered(packed: Packed, sets: Collection[SetKey]) -> dict[Key, Role]:
    """The fields that may be ids, such as `mol_index`. As in PyG they keep their values, but with a warning."""
    roles = packed.schema.roles.items()
    found = {key: role for key, role in roles if _is_only_named_an_index(key, role) and set(role.points_to) & set(sets)}
    for key in found:
        advice = "If it is an index, declare it with Field(level, points_to='node'), and else with Field(level)."
        warn_once(packed.schema, key, f"{field_name(key)} is not renumbered with the nodes. {advice}")
    return found


def members(packed: Packed, set_key: SetKey) -> dict[Key, Role]:
    """The tensors that have a row for each member of a set."""
    return {key: role for key, role in packed.schema.roles.items() if role.set == set_key and role.kind.is_tensor}


def followers(packed: Packed, set_key: SetKey) -> list[Key]:
    """The indices into a set."""
    return [key for key, role in packed.schema.roles.items() if set_key in role.points_to]


def _start(packed: Packed, set_key: SetKey) -> Packed:
    packed = _settle(packed, {set_key})
    for key in members(packed, set_key):
        warn_if_fixed_shape(packed, key)
    return packed


def shuffle_within(rows: Segments) -> Tensor:
    """[N]: a random order of the rows of each segment."""
    return torch.randint(1 << 31, (rows.total,), device=rows.ptr.device).add_(rows.index << 31).argsort()


def keep(packed: Packed, masks: Mapping[SetKey, Tensor]) -> Packed:
    if not (ids := _unrenumbered(packed, masks)):
        return keep_rows(packed, masks, _settle)
    plain = packed.updated({key: role._replace(points_to=(), bounds="") for key, role in ids.items()})
    return keep_rows(plain, masks, _settle).updated({key: role._replace(alternatives=()) for key, role in ids.items()})


def append_rows(
    packed: Packed, set_key: SetKey, counts: np.ndarray, given: Mapping[Key, Tensor], copied: Tensor | None = None
) -> Packed:
    """Each graph gets `counts` more rows, after its own. A field that is not `given` gets zeros there, or markers.

    Args:
        given: the new rows of all the graphs, in the packed layout.
        copied: for each new row, the old one whose values it gets instead of zeros; or the number of old rows.
    """
    packed, columns = _start(packed, set_key), {}
    old, added = packed.offsets(set_key), offsets_of(counts)
    for key, role in members(packed, set_key).items():
        column, new = packed.columns[key], given.get(key)
        if new is None and (copied is not None or role.bounds == "markers"):
            new = role.kind.blank(column, role.dim, int(added[-1]) if copied is None else 1)
            new = new - 1 if role.bounds == "markers" else new
            new = new if copied is None else take_rows(torch.cat([column, new], role.dim), role.dim, copied)
        columns[key] = append_to_segments(column, new, role.dim, old, added)
    result = rebuild(packed, columns, {set_key: old + added})
    return tidy(result, packed) if set_key[0] == "node" else result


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
    packed, columns = _start(packed, set_key), {}
    ids = _unrenumbered(packed, [set_key])
    if indices := [key for key in followers(packed, set_key) if key not in ids]:
        tables = {set_key: places()}
        columns = {key: renumber(packed, key, tables)[0] for key in indices}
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
    if (key := (store, "edge_shift")) in packed.columns:
        warn_once(packed.schema, key, "Edges with different 'edge_shift' are merged, though they join different images")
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
    sources, targets = (packed.segments[each] for each in ends(packed, store))
    graph = sources.index.index_select(0, index[0])
    local = index - torch.stack([sources.ptr.index_select(0, graph), targets.ptr.index_select(0, graph)])
    counts = graph.bincount(minlength=len(packed)).cpu().numpy()
    return append_rows(packed, edge_set(store), counts, {(store, "edge_index"): local})


def replace_edges(packed: Packed, index: Tensor, are_new: bool = False) -> Packed:
    """Other edges, grouped by graph and counting through the batch. Unless they `are_new`, one that was there before
    keeps its fields. The others get zeros."""
    nodes, count = packed.segments[NODE], index.shape[1]
    if not has(packed, EDGE_INDEX) and members(packed, EDGE):
        raise BadGraph("{graph} has fields of edges, but no 'edge_index' that says which edges they belong to")
    if members(packed, EDGE).keys() <= {EDGE_INDEX} and not followers(packed, EDGE):
        offsets = torch.searchsorted(nodes.index.index_select(0, index[1]), packed.segments[GRAPH].ptr).cpu().numpy()
        role = Role(EDGE, 1, points_to=(NODE,), bounds="error")
        local = unshift(EDGE_INDEX, index, role, {EDGE: Segments(offsets, packed.device), NODE: nodes})
        return rebuild(_settle(packed, {EDGE}), {EDGE_INDEX: local}, {EDGE: offsets}, {EDGE_INDEX: role})
    keys, order = (index[0] * nodes.total + index[1]).sort(stable=True)
    row, col = edges(packed)
    old_keys = row * nodes.total + col
    stays = torch.isin(old_keys, keys) & (not are_new)
    becomes = order[torch.searchsorted(keys, old_keys[stays])]  # the new edge that each old one is
    packed = keep(packed, {EDGE: stays})
    old, both = packed.segments[EDGE], append_edges(packed, None, index)
    offsets, graph = both.offsets(EDGE) - packed.offsets(EDGE), nodes.index[index[1]]
    added, rows = upload(offsets.copy(), packed.device), torch.arange(count, device=packed.device)
    old_rows, new_rows = torch.arange(old.total, device=packed.device) + added[old.index], rows + old.ptr[graph + 1]
    places = rows.new_empty(old.total + count)
    places[old_rows], places[new_rows] = becomes - added[old.index], rows - added[graph]
    return move_rows(both, EDGE, offsets, new_rows.scatter_reduce(0, becomes, old_rows, "amin"), lambda: places)
