"""Map a saved data set. Only its offsets are read."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from torch_geometric.data import Batch

from tdgraph.disk import files, manifest
from tdgraph.disk.manifest import Manifest
from tdgraph.disk.values import Lines, decode
from tdgraph.internals import pyg
from tdgraph.internals.torch import ordinary_tensors
from tdgraph.ops.segments import Segments
from tdgraph.packed.keys import NODE, Key, field_name, rule_name, store_set
from tdgraph.packed.kinds import STACKED
from tdgraph.packed.model import Packed
from tdgraph.packed.roles import is_constant


def load(folder: Path, data_class: type | None, can_name_class: bool = True) -> tuple[Packed, Manifest]:
    """PyG collates graphs by the rules of their class, so a class with rules of its own must be named."""
    saved, packed = _map_latest(folder)
    base = saved.schema.data_class
    if data_class is None and saved.class_name != base.__name__:
        if can_name_class and (key := _with_other_rules(packed)):
            raise ValueError(
                f"{folder} was saved from graphs of the class {saved.class_name}, and {base.__name__} would collate "
                f"{field_name(key)} in another way. Pass data_class={saved.class_name}."
            )
        warnings.warn(
            f"{folder} was saved from graphs of the class {saved.class_name}, and gives {base.__name__}, which PyG "
            f"may collate and split differently. Pass data_class={saved.class_name}, or data_class={base.__name__}.",
            stacklevel=3,
        )
    data_class = data_class or base
    if not isinstance(data_class, type) or not issubclass(data_class, base) or issubclass(data_class, Batch):
        raise TypeError(f"data_class must be {base.__name__} or a subclass of it, not {data_class!r}")
    roles = saved.schema.roles
    guessed = {role.set for role in roles.values() if role.guessed}
    varying = {set_key for set_key in guessed if not is_constant(packed.lengths(set_key))}
    roles = {
        key: role._replace(varies=role.guessed and role.set in varying) for key, role in saved.schema.roles.items()
    }
    infos = () if saved.info is None else (decode(saved.info),)
    schema = dataclasses.replace(saved.schema, data_class=data_class, roles=roles, infos=infos)
    return dataclasses.replace(packed, schema=schema), saved


def _with_other_rules(packed: Packed) -> Key | None:
    """A field whose saved dimension or increment is not the one that PyG's own classes give to its name."""
    model = pyg.template(packed.schema.data_class)
    for key, column in packed.tensors().items():
        role, name, store = packed.schema.roles[key], rule_name(key), key[0]
        if role.kind is STACKED and column.dim() > 1 and not role.declared:
            return key
        if role.declared or not role.kind.is_ragged or not column.numel():
            continue
        dim = model.__cat_dim__(name, column, pyg.stand_in_storage(store))
        if isinstance(store, tuple):
            targets = {store_set(store[0]), store_set(store[2])} if "index" in name else set()
        else:
            is_index = "index" in name or name == "face"
            targets = {NODE} if is_index and not packed.schema.heterogeneous else set()
        if dim % column.dim() != role.dim or (set(role.points_to) != targets and "batch" not in name):
            return key
    return None


def _map_latest(folder: Path) -> tuple[Manifest, Packed]:
    """A writer may replace the data set, and remove its files, between our reading of the manifest and of them."""
    saved = manifest.read(folder)
    while True:
        try:
            return saved, map_all(folder, saved)
        except FileNotFoundError:
            before, saved = saved, manifest.read(folder)
            if saved == before:
                raise


def map_all(folder: Path, saved: Manifest) -> Packed:
    # `ptr` is a mapping of its own, since users may write to it.
    segments = {
        key: Segments(files.read_offsets(folder, array), ptr=files.read(folder, array))
        for key, array in saved.sets.items()
    }
    columns: dict[Any, Any] = {}
    stored: Any
    for key, array in saved.values.items():
        role, stored = saved.schema.roles[key], files.read(folder, array)
        with ordinary_tensors():
            if key in saved.lines:
                stored = Lines(array.path(folder), stored.numpy(), files.read_offsets(folder, saved.lines[key]))
            columns[key] = role.kind.load(stored, role.dim)
    return Packed(saved.schema, segments, columns)
