"""From the drafts of a reader to a `Packed`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor
from torch_geometric.data import HeteroData

from tdgraph.ops.segments import CPU, Segments, offsets_of
from tdgraph.packed.field import Field, Fields, check_declarations, declared, level_set, target_sets
from tdgraph.packed.indices import as_integers
from tdgraph.packed.keys import GRAPH, Key, Store, field_name
from tdgraph.packed.kinds import NODE_COUNT, ROWS, STACKED
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import Draft, Lengths, decide, main_sets
from tdgraph.pyg.rules import Unsupported


def assemble(
    data_class: type, stores: Sequence[Store], count: int, drafts: list[Draft], nodes: Lengths, fields: Fields | None
) -> Packed:
    """`count` graphs. `nodes` has the sizes of the node sets that are known."""
    heterogeneous, stores = issubclass(data_class, HeteroData), tuple(stores)
    if count:
        check_declarations(fields, (draft.key for draft in drafts))
    device = CPU
    for draft in drafts:
        field = declared(fields, draft.key)
        if field and draft.role.kind.is_field:
            _declare(draft, field, stores, heterogeneous)
    drafts = drafts + _count_declared_nodes(drafts, nodes)
    for draft in drafts:
        if draft.targets:
            _settle_index(draft, nodes)
        if isinstance(draft.values, Tensor) and not draft.values.is_cpu:
            device = draft.values.device
    roles, sizes = decide(drafts, {GRAPH: np.ones(count, np.int64), **nodes}, heterogeneous)
    schema = Schema(data_class, stores, roles, heterogeneous)
    for key in main_sets(schema):
        sizes.setdefault(key, np.zeros(count, np.int64))
    segments = {key: Segments(offsets_of(lengths), device) for key, lengths in sizes.items()}
    return Packed(schema, segments, {draft.key: draft.values for draft in drafts if draft.values is not None})


def declares_nodes(fields: Fields | None, keys: Iterable[Key]) -> bool:
    """Whether one of `keys` is declared a field of the nodes. Their number then need not be guessed."""
    return any(field.level == "node" for key in keys if (field := declared(fields, key)))


def _count_declared_nodes(drafts: list[Draft], nodes: Lengths) -> list[Draft]:
    """Add to `nodes` what only declarations tell, and return a `num_nodes` for each, from which PyG can tell it."""
    counts = []
    for draft in drafts:
        if draft.role.declared and draft.role.set[0] == "node" and draft.role.set not in nodes:
            assert draft.lengths is not None
            nodes[draft.role.set] = draft.lengths
            counts.append(Draft((draft.role.set[1], "num_nodes"), None, Role(kind=NODE_COUNT)))
    return counts


def _declare(draft: Draft, field: Field, stores: tuple[Store, ...], heterogeneous: bool) -> None:
    """Bring `draft` from the layout that it was read in to the declared one."""
    key, role = draft.key, draft.role
    level = level_set(field.level, key, stores, heterogeneous)
    if not role.kind.is_tensor or (draft.lengths is None and level != GRAPH and role.kind is not STACKED):
        if level != GRAPH or field.points_to:
            raise ValueError(f"{field_name(key)} holds no dense tensors, so it can only be Field('graph')")
        draft.role = role._replace(declared=True)
        return
    values, kind, dim = draft.values, role.kind, 0
    if level == GRAPH:
        if draft.lengths is not None and (role.dim or (draft.lengths != 1).any()):
            values, kind = _stacked(draft), STACKED
        if kind is STACKED and values.shape[1:2] == (1,):
            values, kind = values.squeeze(1), ROWS
        draft.lengths = None
    else:
        ndim = values.dim() - (draft.lengths is None)
        if not -ndim <= field.dim < ndim:
            raise ValueError(f"{field_name(key)} has {ndim} dimensions in each graph, so dim={field.dim} is none")
        kind, dim = ROWS, field.dim % ndim
        if draft.lengths is None or dim != role.dim:
            stacked = values if draft.lengths is None else _stacked(draft)
            draft.lengths = np.full(len(stacked), stacked.shape[dim + 1], np.int64)
            values = stacked.movedim(0, dim).flatten(dim, dim + 1)
    draft.values, draft.targets = values, target_sets(field.points_to, key, stores, heterogeneous)
    count = len(draft.targets)
    draft.role = role._replace(
        set=level,
        dim=dim,
        kind=kind,
        declared=True,
        bounds="markers" if count else "",
        shift_shape=() if count < 2 else (count, 1) if dim else (1, count),
    )


def _stacked(draft: Draft) -> Tensor:
    """[B, ...]: the values of graphs that must all have the same shape."""
    lengths, dim = draft.lengths, draft.role.dim
    assert lengths is not None
    if (lengths != lengths[:1]).any():
        graph = int((lengths != lengths[0]).argmax())
        shape = list(draft.values.shape)
        this, that = ([*shape[:dim], int(lengths[at]), *shape[dim + 1 :]] for at in (graph, 0))
        raise ValueError(f"{field_name(draft.key)} of graph {graph} has shape {this}; graph 0 has {that}")
    return draft.values.unflatten(dim, (len(lengths), int(lengths[0]) if len(lengths) else 0)).movedim(dim, 0)


def _settle_index(draft: Draft, nodes: Lengths) -> None:
    key, role, count = draft.key, draft.role, len(draft.targets)
    if role.is_bounded:
        draft.values = as_integers(key, draft.values)
    if role.bounds == "error" and draft.values.shape == (0,) and not role.declared:
        draft.values, draft.role = draft.values.view(3 if key[1] == "face" else 2, 0), role._replace(dim=1)
    values = draft.values
    if count > 1 and (values.dim() != 2 or values.shape[1 - draft.role.dim] != count):
        fault = f"{field_name(key)} points to {count} sets, one for each row, but has the shape {list(values.shape)}"
        raise (ValueError if role.declared else Unsupported)(f"{fault}. Declare what it is with fields=.")
    for target in draft.targets:
        if isinstance(target, tuple) and target[0] == "node" and target not in nodes:
            kind = "" if target[1] is None else f" of type {target[1]!r}"
            if values.numel():
                raise ValueError(
                    f"{field_name(key)} is an index into the nodes{kind}, but their number is unknown. "
                    f"Set num_nodes, or declare what the field is with fields=."
                )
            nodes[target] = np.zeros(len(values) if draft.lengths is None else len(draft.lengths), np.int64)
