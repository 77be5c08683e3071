"""Decide each field's role, once, from its declaration, its name and its number of rows in each graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdgraph.packed.keys import EDGE, GRAPH, Key, SetKey, field_name, set_name, steps, store_set
from tdgraph.packed.model import Packed, Role, Schema

# The names from which PyG reads the number of nodes, in its order of preference after these: any with "node".
NODE_NAMES = frozenset({"x", "feat", "pos", "batch", "node_type", "n_id", "tf"})
EDGE_NAMES = frozenset({"edge_index", "edge_weight", "edge_attr", "edge_type", "e_id"})
MAIN_LEVELS = ("node", "edge", "graph")
LABEL: Key = (None, "y")

# Names that only settle a tie: those of the nodes, those of the edges, and those of a graph, with their shapes.
USUAL_LEVELS = {
    **dict.fromkeys(("force", "forces", "velocity", "velocities", "positions", "atomic_numbers", "charges"), "node"),
    **dict.fromkeys(("normal", "random_walk_pe", "laplacian_eigenvector_pe"), "node"),
    **dict.fromkeys(("train_mask", "val_mask", "test_mask"), "node"),
    **dict.fromkeys(("dist", "distance", "distances", "shifts", "unit_shifts", "cell_offsets"), "edge"),
}
USUAL_SHAPES = {
    **dict.fromkeys(("cell", "lattice", "stress", "virial", "virials"), ((3, 3), (2, 2), (3,), (6,), (9,))),
    **dict.fromkeys(("pbc", "dipole"), ((3,),)),
    **dict.fromkeys(("energy", "y"), ()),
}

Lengths = dict[SetKey, np.ndarray]


@dataclass
class Draft:
    """A field whose role is not settled yet.

    Attributes:
        role: what is known. Its `set` holds only if it is declared; `targets` takes the place of its `points_to`.
        lengths: [B], its rows in each graph. None if its kind has one row for each graph.
        targets: for an index, each set that it points to; or, where that is unknown, that set's [B] sizes.
    """

    key: Key
    values: Any
    role: Role
    lengths: np.ndarray | None = None
    targets: tuple[SetKey | np.ndarray, ...] = ()


def same(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or a.tobytes() == b.tobytes()


def is_constant(lengths: np.ndarray) -> bool:
    return lengths.tobytes() == lengths[:1].tobytes() * len(lengths)


def usual_level(key: Key, lengths: np.ndarray | None, row_shape: Sequence[int]) -> str:
    """The level that a well-known name suggests for a field with these rows in each graph, or ""."""
    if key[-1] == "y" and key != LABEL:  # that of a node type or an edge type
        return ""
    if key[-1] in USUAL_SHAPES and lengths is not None and len(lengths) and is_constant(lengths):
        return "graph" if lengths[0] == 1 or (lengths[0], *row_shape) in USUAL_SHAPES[key[-1]] else ""
    return USUAL_LEVELS.get(key[-1], "")


def even_lengths(rows: int, count: int) -> np.ndarray | None:
    """[count]: `rows` in equal shares, if there are such."""
    return np.full(count, rows // count, np.int64) if count and not rows % count else None


def fitting_sets(key: Key, sizes: Lengths, rows: int | np.ndarray, usual: str) -> list[SetKey]:
    """The sets among `sizes` that a field may belong to. Every way in makes its guess here.

    Args:
        rows: its rows in each graph; or their total, if no more is known.
        usual: its `usual_level`, which settles a tie. A graph's own matrix belongs to no set.
    """
    fits = [
        set_key
        for set_key, lengths in sizes.items()
        if set_key[1] in (key[0], None)
        and (same(lengths, rows) if isinstance(rows, np.ndarray) else lengths.sum() == rows)
    ]
    chosen = [set_key for set_key in fits if set_key[0] == usual]
    return chosen if chosen or usual == "graph" else fits


def named_set(key: Key, heterogeneous: bool, existing: Container[SetKey | None] = ()) -> SetKey | None:
    """The set that a field's name suggests. `edge_label` goes with the edges unless its own set is `existing`."""
    store, name = key[:2]
    if len(key) > 2 or not isinstance(name, str) or (heterogeneous and store is None):
        return None
    has_nodes, has_edges = not isinstance(store, tuple), not isinstance(store, str)
    if has_edges and name.startswith("edge_label") and ("index" in name or ("edge_label", store) in existing):
        return ("edge_label", store)
    if store is None and name == "face":
        return ("face", None)
    if has_nodes and (name in NODE_NAMES or name == "z" or name.startswith("node_")):
        return ("node", store)
    return ("edge", store) if has_edges and (name in EDGE_NAMES or name.startswith("edge_")) else None


def decide(drafts: Sequence[Draft], sizes: Lengths, heterogeneous: bool) -> tuple[dict[Key, Role], Lengths]:
    """The role of each draft, and the sizes of every set. `sizes` has GRAPH and the nodes, at least."""
    sizes, roles = dict(sizes), {}
    for draft in drafts:  # the edges are those of `edge_index`, whatever else claims to be on them
        if draft.key[1:] == ("edge_index",) and draft.lengths is not None and not draft.role.declared:
            sizes.setdefault(named_set(draft.key, heterogeneous) or GRAPH, draft.lengths)
    for draft in drafts:
        if draft.lengths is None:
            roles[draft.key] = draft.role
        elif draft.role.declared:
            _check_rows(draft, draft.lengths, sizes.setdefault(draft.role.set, draft.lengths))
            roles[draft.key] = draft.role
    # An index goes before the fields that may share its set.
    ragged = [(draft, draft.lengths) for draft in drafts if draft.lengths is not None and not draft.role.declared]
    ragged.sort(key=lambda pair: (pair[0].key[1] != "edge_index", not pair[0].targets))
    for draft, lengths in ragged:
        named = named_set(draft.key, heterogeneous, sizes)
        if named is not None:
            may_start = named[0] != "edge" or draft.key[1] in EDGE_NAMES
            if same(sizes.setdefault(named, lengths) if may_start else sizes.get(named, lengths[:0]), lengths):
                roles[draft.key] = draft.role._replace(set=named)
    shared = list(sizes)
    for draft, lengths in ragged:
        if draft.key not in roles:
            roles[draft.key] = _guess(draft, lengths, sizes, shared)
    for draft in drafts:
        if draft.targets:
            roles[draft.key] = _with_targets(draft, roles[draft.key], sizes)
    return {draft.key: roles[draft.key] for draft in drafts}, sizes


def _check_rows(draft: Draft, lengths: np.ndarray, expected: np.ndarray) -> None:
    if not same(lengths, expected):
        graph = int((lengths != expected).argmax())
        raise ValueError(
            f"{field_name(draft.key)} of graph {graph} has {lengths[graph]} entries along dimension "
            f"{draft.role.dim}, but that graph has {expected[graph]} {set_name(draft.role.set)}"
        )


def check_named(packed: Packed, key: Key, among: Container[SetKey]) -> None:
    """Raise if a field such as `pos` or `edge_attr` was batched as PyG does, but does not fit its set, one `among`."""
    role, named = packed.schema.roles[key], named_set(key, packed.schema.heterogeneous)
    if (
        named is not None
        and named in among
        and named != role.set
        and key[1] in NODE_NAMES | EDGE_NAMES
        and role.kind.is_ragged
        and not role.declared
    ):
        _check_rows(Draft(key, None, role._replace(set=named)), packed.lengths(role.set), packed.lengths(named))


def _guess(draft: Draft, lengths: np.ndarray, sizes: Lengths, shared: list[SetKey]) -> Role:
    """One row a graph, else a set with the same sizes, else a set of its own."""
    usual = ""
    if not draft.role.dim and not draft.targets:
        columns = draft.values if isinstance(draft.values, list) else [draft.values]
        usual = usual_level(draft.key, lengths, max(columns, key=len).shape[1:])
    among = {set_key: sizes[set_key] for set_key in shared if set_key != GRAPH or not draft.role.dim}
    fits = fitting_sets(draft.key, among, lengths, usual)
    if not fits:
        fits = [_new_set(draft.key, "", lengths, sizes)]
        if draft.targets:
            shared.append(fits[0])
    return draft.role._replace(set=fits[0], guessed=True, alternatives=tuple(fits[1:]), varies=not is_constant(lengths))


def _with_targets(draft: Draft, role: Role, sizes: Lengths) -> Role:
    """Name the sets that an index points to."""
    points_to, alternatives = [], role.alternatives
    for target in draft.targets:
        if isinstance(target, np.ndarray):
            fits = [key for key, lengths in sizes.items() if key != GRAPH and same(lengths, target)]
            target = fits[0] if fits else _new_set(draft.key, " range", target, sizes)
            alternatives += () if draft.key[1] == "edge_index" else tuple(fits[1:])
        elif target not in sizes:
            known = ", ".join(repr(level if store is None else (level, store)) for level, store in sizes)
            raise ValueError(f"{field_name(draft.key)} points to {target[0]!r}, but the sets are {known}")
        points_to.append(target)
    return role._replace(points_to=tuple(points_to), alternatives=alternatives)


def _new_set(key: Key, suffix: str, lengths: np.ndarray, sizes: Lengths) -> SetKey:
    set_key = fresh_set(key, sizes, suffix)
    sizes[set_key] = lengths
    return set_key


def fresh_set(key: Key, taken: Iterable[SetKey], suffix: str = "") -> SetKey:
    """A further set, named after the field `key`."""
    name = ".".join(steps((None, *key[1:]))) + suffix
    while name in MAIN_LEVELS or (name, key[0]) in taken:
        name += "_"
    return (name, key[0])


def main_sets(schema: Schema) -> list[SetKey]:
    """The nodes and the edges, of each type."""
    if schema.heterogeneous:
        return [store_set(store) for store in schema.stores if store is not None]
    return [store_set(None), EDGE]


def node_anchor(names: Iterable[Any]) -> str | None:
    """Which of these names of arrays PyG takes the number of nodes from."""
    names = [name for name in names if isinstance(name, str)]
    return next((name for name in names if name in NODE_NAMES), next((n for n in names if "node" in n), None))
