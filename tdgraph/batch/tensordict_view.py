"""The TensorDicts through which tensordict sees a `Packed`, and reading back what was done to them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from tdgraph.batch.jagged import NOTES_ENTRY, Path, from_leaf, jagged, path_of, set_path, to_leaf
from tdgraph.internals.tensordict import entries, unchecked
from tdgraph.ops.segments import CPU, Segments, host_offsets, offsets_of, upload
from tdgraph.packed import memory
from tdgraph.packed.indices import check_indices
from tdgraph.packed.join import cat
from tdgraph.packed.keys import GRAPH, NOTES, Key, SetKey, field_name, steps
from tdgraph.packed.kinds import OBJECTS, ROWS, SPARSE
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import named_set
from tdgraph.packed.unchecked import normalize_sets

LEVELS = ("nodes", "edges", "graphs", "sets")
SIZES, LAYOUT = "_sizes", "_layout"  # int64 [B, sets]; a `Layout`
ENTRIES = (*LEVELS, NOTES_ENTRY, SIZES, LAYOUT)


@dataclass(frozen=True)
class Layout:
    schema: Schema
    sets: tuple[SetKey, ...]


class TensorDictView:
    """`root` gets its entries one by one, as they are asked for: a jagged tensor is slow to build.

    Args:
        foreign: tensordict made `root` from another view, and it has not been read back yet.
    """

    def __init__(self, root: Any, foreign: bool) -> None:
        self.root, self.foreign = root, foreign
        self.sizes_hint: Mapping[SetKey, Segments] | None = None  # spares reading the sizes from a device
        self.filled: set[str] = set(ENTRIES) if foreign else set()
        self._watched: list[tuple[Path, Any, dict[str, Any]]] = []
        self._tracked: list[tuple[Tensor, bool]] = []

    def has_changed(self) -> bool:
        if self.foreign:
            return True
        for _, tensordict, before in self._watched:
            now = entries(tensordict)
            if len(now) != len(before) or any(now.get(name) is not leaf for name, leaf in before.items()):
                return True
        return any(column.requires_grad != flag for column, flag in self._tracked)

    def fill(self, packed: Packed, names: tuple[str, ...]) -> None:
        """Make sure that the entries `names` exist."""
        if not self.filled.issuperset(names):
            self._write(packed, set(names) - self.filled)

    def refresh(self, packed: Packed) -> None:
        """Show `packed`, within the TensorDicts that users may hold."""
        if self.root.is_locked:
            self._share_offsets(packed)
        else:
            self._write(packed, self.filled)
        self.foreign, self.sizes_hint = False, None

    def _write(self, packed: Packed, names: set[str]) -> None:
        root, single = self.root, not self.root.batch_dims
        wanted: dict[Path, Any] = {(name,): None for name in ENTRIES if name in names}
        for key, column in packed.columns.items():
            role = packed.schema.roles[key]
            path = path_of(key, role)
            if path[0] in names:
                wanted.update(dict.fromkeys(path[:end] for end in range(2, len(path))))
                wanted[path] = to_leaf(column, role, packed.segments[role.set].ptr, single)
        if SIZES in names:
            sizes = upload(np.stack([packed.lengths(key) for key in packed.segments], 1), packed.device)
            layout = Layout(packed.schema, tuple(packed.segments))
            wanted[SIZES,] = sizes[0] if single else sizes
            wanted[LAYOUT,] = NonTensorData(layout, batch_size=root.batch_size, device=root.device)
        old = dict(_branches(root))
        new: dict[Path, Any] = {(): root}
        for path, leaf in wanted.items():
            if leaf is None:
                leaf = new[path] = old[path] if path in old else unchecked(root.batch_size, root.device)
                entries(leaf).clear()
            entries(new[path[:-1]])[path[-1]] = leaf
        self.filled |= names
        self._watch(packed)

    def _share_offsets(self, packed: Packed) -> None:
        """A locked TensorDict may be consolidated, and then counts on every leaf staying in its block."""
        offsets: dict[SetKey, Tensor] = {}
        branches = dict(_branches(self.root))
        for key, column in packed.tensors().items():
            role = packed.schema.roles[key]
            path = path_of(key, role)
            leaves = entries(branches[path[:-1]]) if path[:-1] in branches else {}
            if path[-1] in leaves and leaves[path[-1]].is_nested:
                shared = offsets.setdefault(role.set, leaves[path[-1]].offsets())
                leaves[path[-1]] = jagged(column.movedim(role.dim, 0), shared)
        self._watch(packed)

    def _watch(self, packed: Packed) -> None:
        self._watched = [(path, branch, dict(entries(branch))) for path, branch in _branches(self.root)]
        self._tracked = [(column, column.requires_grad) for column in packed.tensors().values()]

    def read_back(self, packed: Packed | None) -> Packed:
        """What the leaves now say. Unless the view is foreign, `packed` is what they said when they were made."""
        root = self.root
        if root.batch_dims > 1:
            raise ValueError(f"A GraphBatch has one batch dimension, so it cannot have the shape {list(root.shape)}")
        if packed is None:
            if not {SIZES, LAYOUT}.issubset(root.keys()):
                raise ValueError("A TensorDict operation dropped the sizes of this GraphBatch, so it holds no graphs")
            if isinstance(root, LazyStackedTensorDict) or isinstance(root.get(LAYOUT), LazyStackedTensorDict):
                packed = cat([TensorDictView(member, True).read_back(None) for member in root.unbind(0)])
                self.root = unchecked(root.batch_size, packed.device)
                return packed
            packed = self._empty(root.get(LAYOUT).data)
        before = {(*path, name): leaf for path, _, leaves in self._watched for name, leaf in leaves.items()}
        found = dict(_leaves(root))
        unchanged = {path for path, leaf in found.items() if before.get(path) is leaf}
        packed = with_leaves(packed, found, not root.batch_dims, self.filled, unchanged)
        if self.foreign and any(role.kind is SPARSE for role in packed.schema.roles.values()):
            packed = memory.to(packed, packed.device, None)  # tensordict does not move what it takes for objects
        if type(root) is not TensorDict or root.device not in (None, packed.device):
            self.root = unchecked(root.batch_size, packed.device)
        return packed

    def _empty(self, layout: Layout) -> Packed:
        """The schema and the sizes, with no columns yet."""
        sizes, hint, count = self.root.get(SIZES), self.sizes_hint, self.root.batch_size.numel()
        if hint is not None and len(hint[GRAPH]) == count and (not sizes.is_cpu or sizes.is_floating_point()):
            offsets = [host_offsets(hint[key]) for key in layout.sets]
        else:
            readable = not (sizes.is_floating_point() or sizes.is_meta) and sizes.numel() == count * len(layout.sets)
            lengths = sizes.to(CPU, torch.int64).reshape(count, len(layout.sets)).numpy() if readable else None
            if lengths is None or (lengths < 0).any() or (lengths[:, layout.sets.index(GRAPH)] != 1).any():
                raise ValueError(
                    "A TensorDict operation changed the sizes of this GraphBatch. Use the batch's own methods."
                )
            offsets = [offsets_of(set_lengths) for set_lengths in lengths.T]
        return Packed(
            layout.schema,
            {key: Segments(set_offsets, sizes.device) for key, set_offsets in zip(layout.sets, offsets)},
            {},
        )


def with_leaves(
    packed: Packed, leaves: Mapping[Path, Any], single: bool, levels: Collection[str], unchanged: Collection[Path]
) -> Packed:
    """`packed` with `leaves` as its fields. Those of `levels` that are not among them are dropped."""
    old = packed.schema.roles
    keys = {path_of(key, role): key for key, role in old.items() if role.kind.has_column}
    gone = {key for path, key in keys.items() if path[0] in levels and path not in leaves}
    roles, columns = {}, {}
    for path, leaf in leaves.items():
        if path in unchanged or path[0] in (SIZES, LAYOUT):
            continue
        key, role = (keys[path], old[keys[path]]) if path in keys else _new_field(packed, path)
        if path not in keys and key[:2] in old.keys() - gone:
            raise ValueError(f"{field_name(key)} is already a field of another level")
        if isinstance(leaf, Tensor) != role.kind.is_tensor:
            role = Role(role.set, kind=ROWS if isinstance(leaf, Tensor) else OBJECTS)
        elif role.kind.is_tensor:
            role = role._replace(kind=role.kind.holding(leaf.dim() + single))
        roles[key], columns[key] = role, from_leaf(key, leaf, role, packed.segments[role.set], single)
    notes = {(*key, NOTES) for key in (*gone, *(key for key in roles if roles[key] != old.get(key)))}
    result = packed.updated(roles, columns, without=(gone - roles.keys()) | notes)
    devices = {column.device: key for key, column in result.tensors().items()}
    if len(devices) > 1:
        places = ", ".join(f"{field_name(key)} is on {device}" for device, key in devices.items())
        raise ValueError(f"The fields of a batch must be on one device, but {places}")
    for device in devices.keys() - {packed.device}:
        result = memory.to(result, device, None)
    check_indices(result, [key for key in columns if roles[key].is_bounded and columns[key].is_cpu])
    return normalize_sets(result, packed) if result.schema.roles.keys() != old.keys() else result


def _new_field(packed: Packed, path: Path) -> tuple[Key, Role]:
    schema = packed.schema
    for set_key in packed.segments:
        prefix = set_path(set_key)
        if path[: len(prefix)] == prefix and len(path) > len(prefix):
            store, rest = set_key[1], path[len(prefix) :]
            if set_key == GRAPH:
                store = next((candidate for candidate in schema.stores if steps((candidate,)) == rest[:-1]), None)
                rest = rest[len(steps((store,))) :]
            key = (store, *rest)
            if key[1] in ("batch", "ptr", "num_nodes", "edge_index"):
                raise ValueError(f"{field_name(key)} cannot be added through a TensorDict")
            return key, Role(
                set_key, declared="index" in key[-1] or named_set(key, schema.heterogeneous, packed.segments) != set_key
            )
    raise ValueError(f"{path} belongs to no set of the batch. Add it with set_field().")


def _branches(tensordict: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, tensordict
    for name, value in entries(tensordict).items():
        if type(value) is TensorDict:
            yield from _branches(value, (*path, name))


def _leaves(tensordict: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for name, value in tensordict.items():
        if is_tensor_collection(value) and not is_non_tensor(value):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value
