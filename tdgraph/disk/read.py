"""Map a saved data set. Only its offsets are read."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from torch_geometric.data import Batch

from tdgraph.disk import files, manifest
from tdgraph.disk.manifest import Manifest
from tdgraph.disk.values import Lines
from tdgraph.internals.torch import ordinary_tensors
from tdgraph.ops.segments import Segments
from tdgraph.packed.model import Packed
from tdgraph.packed.roles import is_constant


def load(folder: Path, data_class: type | None) -> tuple[Packed, Manifest]:
    saved, packed = _map_latest(folder)
    base = saved.schema.data_class
    if data_class is None and saved.class_name != base.__name__:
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
    schema = dataclasses.replace(saved.schema, data_class=data_class, roles=roles)
    return dataclasses.replace(packed, schema=schema), saved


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
