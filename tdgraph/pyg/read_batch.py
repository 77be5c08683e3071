"""Take a PyG `Batch` apart without visiting its graphs.

What `Batch.from_data_list` recorded is a hint only: the batch may have been edited since, or built from flat
tensors. The `batch` vector says where the nodes are, and the values of `edge_index` say where the edges are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from tdgraph.internals import pyg
from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.field import Field, Fields, declared, level_set, target_sets
from tdgraph.packed.guesses import keeps_values, undecided
from tdgraph.packed.indices import along_rows, as_integers, group_rows, renumbered, unshift
from tdgraph.packed.keys import GRAPH, NOTES, Key, SetKey, Store, field_name, rule_name, set_name, store_set
from tdgraph.packed.kinds import FIELD_NOTES, NODE_COUNT, OBJECTS, SPARSE, STACKED, objects, wrapper_notes
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import Draft, Lengths, even_lengths, fitting_sets, is_constant, named_set, same, usual_level
from tdgraph.pyg import levels, rules, sparse
from tdgraph.pyg.assemble import assemble
from tdgraph.pyg.read_storage import leaves
from tdgraph.pyg.write import Declarations, MarkedIncrements


def read_batch(batch: Any, fields: Fields | None = None) -> Packed:
    """The graphs of `batch`, sharing the fields that are no index."""
    return _BatchReader(batch, fields).read()


def lengths_of(vector: Tensor, name: str, count: int = 0) -> np.ndarray:
    """The rows of each graph, from the graph of each row."""
    owners = as_integers((None, name), vector).cpu().numpy()
    if owners.ndim != 1:
        raise ValueError(f"{name!r} must have one dimension, and has the shape {list(owners.shape)}")
    wrong = np.diff(owners, prepend=0) < 0
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"{name!r} holds graph {owners[row]} at row {row}. It must start at 0 or above and never decrease, "
            f"so sort the rows by graph first."
        )
    return np.bincount(owners, minlength=count).astype(np.int64)


class _BatchReader:
    def __init__(self, batch: Any, fields: Fields | None) -> None:
        self.batch, self.stores = batch, pyg.stores(batch)
        self.data_class, self.heterogeneous = pyg.graph_class(batch), isinstance(batch, HeteroData)
        count, self.slices, self.incs = pyg.bookkeeping(batch)
        given = {store: self._node_lengths(storage) for store, storage in self.stores.items()}
        found = {store_set(store): lengths for store, lengths in given.items() if lengths is not None}
        if count is None and not found and any(map(len, self.stores.values())):
            raise ValueError("This batch has neither a 'batch' vector nor 'ptr', so its graphs are unknown")
        self.count = max([count or 0, *map(len, found.values())])
        if self.count != count:
            self.slices, self.incs = {}, {}
        self.nodes: Lengths = {key: np.pad(lengths, (0, self.count - len(lengths))) for key, lengths in found.items()}
        self.sizes: Lengths = {GRAPH: np.ones(self.count, np.int64), **self.nodes}
        self.orders: dict[SetKey, Tensor] = {}  # for the sets whose rows are not grouped by graph
        self.before: Lengths = {}  # the sizes of sets when the batch was collated
        self.shifted: list[Key] = []  # the fields that still count through the whole batch
        self.levels = levels.carried(batch)
        dims = batch.__dict__.get("__cat_dim__")
        known = dims.fields if isinstance(dims, Declarations) else {}
        self.fields = {
            key: field
            for key, field in known.items()
            if key[1] in self.stores.get(key[0], ()) and not declared(fields, key)
        } | dict(fields or {})

    @staticmethod
    def _node_lengths(storage: Any) -> np.ndarray | None:
        vector, ptr = storage.get("batch"), storage.get("ptr")
        if isinstance(vector, Tensor):
            lengths = lengths_of(vector, "batch")
            # Only `ptr` knows of empty graphs at the end, but an edit may have left it stale.
            padded = np.pad(lengths, (0, max(len(ptr) - 1 - len(lengths), 0))) if isinstance(ptr, Tensor) else lengths
            return padded if padded is not lengths and np.array_equal(offsets_of(padded), ptr.cpu()) else lengths
        if not isinstance(ptr, Tensor):
            return None
        return checked_lengths(ptr)

    def read(self) -> Packed:
        found: list[tuple[Any, ...]] = []
        counts: list[Draft] = []
        for store, storage in self.stores.items():
            slices, incs = self._slices_and_incs(store)
            for name, value in storage.items():
                stem, _, suffix = name.rpartition("_")
                followed = suffix in ("batch", "ptr") and stem in storage and name not in slices
                if name == "num_nodes":
                    counts += self._read_count(store, value)
                elif name not in ("batch", "ptr") and not followed:
                    found += leaves((store, name), value, slices.get(name), incs.get(name))
        # Nodes and edges come first, then the other indices, since each may define a set for later fields.
        drafts = {leaf[0]: self._read(*leaf) for leaf in sorted(found, key=lambda leaf: self._rank(leaf[0]))}
        ordered = [draft for leaf in found for draft in drafts[leaf[0]]] + counts
        packed = assemble(self.data_class, list(self.stores), self.count, ordered, self.nodes, self.fields)
        roles = packed.schema.roles
        local = {key: unshift(key, packed.columns[key], roles[key], packed.segments) for key in self.shifted}
        return levels.with_levels(packed.updated(columns=local), self.levels).with_unseen(self.orders)

    def _rank(self, key: Key) -> int:
        named, field = named_set(key, self.heterogeneous), declared(self.fields, key)
        if named in self.nodes or rules.is_edge_index(key, self.heterogeneous):
            return 0
        return 1 if (field.points_to if field else rules.targets_by_name(key, Role(), self.heterogeneous)[1]) else 2

    def _read_count(self, store: Store, total: Any) -> list[Draft]:
        lengths = self.nodes.get(store_set(store))
        if lengths is None:
            raise ValueError(f"{field_name((store, 'num_nodes'))} is set, but no 'batch' vector divides the nodes")
        if total != lengths.sum():
            raise ValueError(f"{field_name((store, 'num_nodes'))} is {total}, but 'batch' has {lengths.sum()} rows")
        return [Draft((store, "num_nodes"), None, Role(kind=NODE_COUNT))]

    def _read(self, key: Key, value: Any, slices: Any, incs: Any) -> list[Draft]:
        kind, name, storage = rules.type_of(value), rule_name(key), self.stores[key[0]]
        if kind == "tensor":
            return [self._read_tensor(key, value, slices, incs)]
        if kind == "wrapped":
            draft = self._read_tensor(key, value.as_tensor(), slices, incs)
            if slices is None or draft.lengths is None or not same(np.diff(slices.numpy()), draft.lengths):
                return [draft]
            pieces = sparse.separate(name, value, slices, incs, self.batch, storage)
            notes = objects([wrapper_notes(piece) for piece in pieces])
            return [draft, Draft((*key, NOTES), notes, Role(kind=FIELD_NOTES))]
        if kind == "exotic":
            cat_dim = self.batch.__cat_dim__(name, value, storage)
            values = self._split_exotic(key, value, cat_dim, slices, incs)
            notes = objects([(cat_dim, 0)] * self.count)
            return [Draft(key, objects(values), Role(kind=SPARSE)), Draft((*key, NOTES), notes, Role(kind=FIELD_NOTES))]
        if not isinstance(value, (list, tuple, np.ndarray)) or len(value) != self.count:
            raise self._no_split(key, "is no tensor and no list of one value a graph")
        return [Draft(key, objects(value), Role(kind=OBJECTS))]

    def _split_exotic(self, key: Key, value: Any, cat_dim: Any, slices: Any, incs: Any) -> list[Any]:
        if isinstance(value, Mapping):
            return [{} for _ in range(self.count)]
        if slices is None and sparse.is_sparse(value) and store_set(key[0]) in self.nodes:
            ptr = offsets_of(self.nodes[store_set(key[0])])
            slices = torch.from_numpy(np.stack([ptr] * np.size(cat_dim), 1))
        if slices is None:
            raise self._no_split(key, "is no dense tensor and was not collated by PyG")
        if sparse.is_sparse(value):
            return sparse.split_sparse(key, value, cat_dim, slices.numpy())
        return sparse.separate(rule_name(key), value, slices, incs, self.batch, self.stores[key[0]])

    def _no_split(self, key: Key, fault: str) -> ValueError:
        return ValueError(
            f"{field_name(key)} {fault}, so it cannot be divided among the {self.count} graphs. "
            f"Declare it with fields=, or delete it."
        )

    def _read_tensor(self, key: Key, value: Tensor, slices: Any, incs: Any) -> Draft:
        if not value.dim():
            raise self._no_split(key, "is a scalar")
        field = declared(self.fields, key)
        cat_dim = self.batch.__cat_dim__(rule_name(key), value, self.stores[key[0]])
        dim = (cat_dim or 0) % value.dim()
        before = np.diff(slices.cpu().numpy()) if isinstance(slices, Tensor) and slices.dim() == 1 else None
        recorded = before if before is not None and before.sum() == value.shape[dim] else None
        if field and recorded is None:
            cat_dim = dim = 0 if field.level == "graph" else field.dim % value.dim()
        draft = Draft(key, value, Role(dim=dim))
        role, targets = self._named_targets(draft, field, incs)
        if role.is_bounded:
            draft.values = value = as_integers(key, value)
        owner = self._owner(key, field)
        if owner is not None and before is not None:
            self.before.setdefault(owner, before)
        # An edit may have moved rows between graphs and kept their number, so these are never taken on trust.
        if role.bounds == "error" and owner is not None and owner not in self.sizes and value.dim() > 1:
            recorded = None
        else:
            owner, recorded = self._choose_set(draft, field, owner, recorded, bool(targets))
        role = role._replace(points_to=targets)
        owner, lengths = self._divide(draft, role, field, owner, recorded)
        as_collated = recorded is not None and same(recorded, lengths) and owner not in self.orders
        self._localize(draft, role, field, incs if as_collated else None)
        if cat_dim is None and (lengths == 1).all():
            draft.role, draft.lengths = draft.role._replace(kind=STACKED), None
        return draft

    def _choose_set(
        self, draft: Draft, field: Field | None, named: SetKey | None, recorded: np.ndarray | None, is_index: bool
    ) -> tuple[SetKey | None, np.ndarray | None]:
        """The field's set, or None or a new one if its slices or its values must tell; and its sizes as collated."""
        key, value, dim = draft.key, draft.values, draft.role.dim
        shares = even_lengths(len(value), self.count) if recorded is None else recorded
        usual = "" if field or named or is_index or dim else usual_level(key, shares, value.shape[1:])
        if key in self.levels and recorded is not None and not (field or named):
            (level, _), varies, _ = self.levels[key]
            usual = "graph" if level not in ("node", "edge") else level if varies else usual
        recorded, rows = shares if usual == "graph" else recorded, value.shape[dim]
        if self._fits_named(key, rows, field, named, recorded):
            return named, recorded
        if named == GRAPH and (recorded is not None or (self.count and not rows % self.count)):
            return None, recorded
        owner = self._guess_set(key, rows, field, recorded, is_index, usual) or (None if named in self.sizes else named)
        if owner in self.sizes and owner != named and owner[0] != usual and recorded is not None:
            self._check_unambiguous(draft, owner, recorded)
        return owner, recorded

    def _divide(
        self, draft: Draft, role: Role, field: Field | None, owner: SetKey | None, recorded: np.ndarray | None
    ) -> tuple[SetKey | None, np.ndarray]:
        """Give `draft` its rows in each graph, grouped by graph. Returns its set and those sizes."""
        if owner in self.sizes:
            lengths = self.sizes[owner]
        elif recorded is not None:
            lengths = recorded
        elif field and field.level == "graph":
            lengths = np.full(self.count, draft.values.shape[0] // self.count, np.int64)
        else:
            lengths, order = self._group(draft, role)
            owner = owner or (draft.key[1], draft.key[0])
            if order is not None:
                self.orders[owner] = order
        if owner is not None:
            self.sizes.setdefault(owner, lengths)
        if owner in self.orders:
            draft.values = draft.values.index_select(role.dim, self.orders[owner].to(draft.values.device))
        draft.lengths = lengths
        return owner, lengths

    def _localize(self, draft: Draft, role: Role, field: Field | None, incs: Any) -> None:
        """Make an index count within its graph, or list it for that. `incs` is what the collation added, if known."""
        if isinstance(incs, Tensor) and not self._moved(role.points_to):
            self._take_increments(draft, incs, field)
        elif role.points_to:
            self.shifted.append(draft.key)
            draft.values = renumbered(draft.values, role, self.orders)
            if not field:
                draft.role, draft.targets = role._replace(points_to=()), role.points_to
        elif not field and self._has_increment(draft):
            raise self._no_split(draft.key, "has an increment of its own and is not as it was collated")

    def _named_targets(self, draft: Draft, field: Field | None, incs: Any) -> tuple[Role, tuple[SetKey, ...]]:
        """What the field points to by its declaration or its name, unless its class knows better."""
        key, role = draft.key, draft.role
        if field:
            targets = target_sets(field.points_to, key, tuple(self.stores), self.heterogeneous)
            return role._replace(bounds="markers" if targets else ""), targets
        if rules.counts_batches(key, role) or isinstance(incs, MarkedIncrements):
            return role, ()
        named, targets = rules.targets_by_name(key, role, self.heterogeneous)
        if targets and rules.has_own_rules(self.data_class):
            totals = [self.nodes[target].sum() if target in self.nodes else -1 for target in targets]
            if self._whole_increment(draft).reshape(-1).tolist() != totals:
                return role, ()
        return named, targets

    def _whole_increment(self, draft: Draft) -> Tensor:
        storage = self.stores[draft.key[0]]
        try:
            return torch.as_tensor(self.batch.__inc__(rule_name(draft.key), draft.values, storage))
        except (TypeError, ValueError, RuntimeError, AttributeError):  # the rule was written for one graph
            return torch.tensor(-2)

    def _has_increment(self, draft: Draft) -> bool:
        asks = rules.has_own_rules(self.data_class) or rules.counts_batches(draft.key, draft.role)
        return asks and bool(self._whole_increment(draft).any())

    def _moved(self, targets: tuple[SetKey, ...]) -> bool:
        return any(key in self.before and not same(self.before[key], self.sizes[key]) for key in targets)

    def _owner(self, key: Key, field: Field | None) -> SetKey | None:
        if field:
            return level_set(field.level, key, tuple(self.stores), self.heterogeneous)
        return named_set(key, self.heterogeneous, self.sizes)

    def _fits_named(self, key: Key, rows: int, field: Field | None, named: SetKey | None, recorded: Any) -> bool:
        """Whether a field fits the set of its name or declaration. It raises if it must, and does not."""
        if named not in self.sizes:
            return False
        total = self.sizes[named].sum()
        if total == rows and (field or self._had_sizes(named, recorded)):
            return True
        if named == GRAPH and (recorded is not None or (self.count and not rows % self.count)):
            return False
        was_there = recorded is None or same(recorded, self.before.get(named, recorded[:0]))
        if field or (key[1] in ("x", "pos", "edge_attr", "edge_weight") and was_there):
            raise ValueError(f"{field_name(key)} has {rows} rows, but the batch has {total} {set_name(named)}")
        return False

    def _guess_set(
        self, key: Key, rows: int, field: Field | None, recorded: Any, is_index: bool, usual: str
    ) -> SetKey | None:
        fits = fitting_sets(key, self.sizes, rows, usual)
        if recorded is not None:
            among = {
                candidate: self.before[candidate]
                for candidate in fitting_sets(key, self.sizes, rows, "")
                if candidate in self.before
            }
            fits = fitting_sets(key, among, recorded, usual)
        elif isinstance(vector := self.stores[key[0]].get(f"{key[1]}_batch"), Tensor) and len(vector) == rows:
            self.sizes[key[1], key[0]] = lengths_of(vector, f"{key[1]}_batch", self.count)
            return (key[1], key[0])
        if field or (is_index and recorded is None and GRAPH not in fits):
            fits = []
        if len(fits) > 1 and any(
            candidate in self.orders or not same(self.sizes[candidate], self.sizes[fits[0]]) for candidate in fits
        ):
            raise self._no_split(key, f"has as many rows as there are {' and '.join(map(set_name, fits))}")
        if not fits and recorded is None and not is_index and self.count != 1:
            raise self._no_split(key, f"has {rows} rows, which is the size of no set")
        return fits[0] if fits else None

    def _check_unambiguous(self, draft: Draft, owner: SetKey, recorded: np.ndarray) -> None:
        """Raise if a field that was collated with the sizes `recorded` would move with `owner` by a mere guess."""
        rivals = [set_key for set_key, lengths in self.nodes.items() if set_key != owner and same(recorded, lengths)]
        rivals += [GRAPH] * is_constant(recorded)
        if rivals and not (
            same(recorded, self.sizes[owner]) and keeps_values(draft.values, draft.role.dim, self.orders.get(owner))
        ):
            raise undecided(draft.key, Role(owner, guessed=True, alternatives=tuple(rivals)))

    def _had_sizes(self, owner: SetKey, recorded: np.ndarray | None) -> bool:
        return recorded is None or same(recorded, self.before.get(owner, recorded))

    def _group(self, draft: Draft, role: Role) -> tuple[np.ndarray, Tensor | None]:
        rows = draft.values.shape[role.dim]
        if self.count == 1 or not rows:
            return np.full(self.count, rows, np.int64), None
        if not role.points_to or any(key not in self.sizes for key in role.points_to):
            raise self._no_split(draft.key, "points to rows whose graphs are unknown")
        values = renumbered(as_integers(draft.key, draft.values), role, self.orders)
        segments = {key: Segments(offsets_of(self.sizes[key]), values.device) for key in role.points_to}
        lengths, order = group_rows(draft.key, values, role, segments)
        return lengths.cpu().numpy(), order

    def _take_increments(self, draft: Draft, starts: Tensor, field: Field | None) -> None:
        """Undo what the collation added, and take that as what the field points to."""
        key, role, values = draft.key, draft.role, draft.values
        assert draft.lengths is not None
        if starts.any():
            shifts = starts.reshape(self.count, -1).repeat_interleave(torch.from_numpy(draft.lengths), 0)
            draft.values = values - along_rows(shifts.unbind(1), values, role.dim).to(values.dtype)
        if field:
            return
        incs = None
        if rules.has_own_rules(self.data_class):
            last = self._last_graph
            storage = pyg.stores(last)[key[0]]
            last_values = draft.values.narrow(role.dim, values.shape[role.dim] - draft.lengths[-1], draft.lengths[-1])
            final = torch.as_tensor(last.__inc__(rule_name(key), last_values, storage)).cpu()
            incs = np.concatenate([np.diff(starts.cpu().numpy(), axis=0), final.reshape(1, *starts.shape[1:])])
        rules.find_targets(draft, self.nodes, self.heterogeneous, incs)

    @functools.cached_property
    def _last_graph(self) -> Any:
        """The recorded increments are running totals, so the last graph's own is not among them."""
        mappings: pyg.Mappings = {store: {} for store in self.stores}
        for store, storage in self.stores.items():
            slices, incs = self._slices_and_incs(store)
            for name in filter(storage.__contains__, slices):
                with contextlib.suppress(RuntimeError, IndexError):  # edited, so that its slices do not fit
                    mappings[store][name] = pyg.separate_value(
                        name, storage[name], self.count - 1, slices[name], incs[name], self.batch, storage
                    )
            if store_set(store) in self.nodes:
                mappings[store]["num_nodes"] = int(self.nodes[store_set(store)][-1])
        return pyg.build(self.data_class, pyg.template(self.data_class), mappings)

    def _slices_and_incs(self, store: Store) -> list[Any]:
        return [book if store is None else book.get(store, {}) for book in (self.slices, self.incs)]


def checked_lengths(ptr: Tensor) -> np.ndarray:
    """The sizes of the graphs that the offsets `ptr` describe."""
    if ptr.dim() != 1 or not len(ptr) or ptr.is_floating_point() or ptr.dtype is torch.bool:
        raise ValueError(f"ptr must be integers of shape [graphs + 1], not {ptr.dtype} of shape {list(ptr.shape)}")
    offsets = ptr.cpu().numpy().astype(np.int64)
    if offsets[0]:
        raise ValueError(f"ptr must start at 0, not at {offsets[0]}")
    lengths = np.diff(offsets)
    if (lengths < 0).any():
        graph = int((lengths < 0).argmax())
        raise ValueError(f"ptr decreases at graph {graph}, from {offsets[graph]} to {offsets[graph + 1]}")
    return lengths
