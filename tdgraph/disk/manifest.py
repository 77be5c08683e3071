"""meta.json: which files make up a data set, and the roles of its fields. Replacing it is what commits a write."""

from __future__ import annotations

import json
import operator
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData

from tdgraph.disk import files
from tdgraph.disk.files import Array
from tdgraph.disk.values import DTYPES, decode, encode
from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name
from tdgraph.packed.kinds import kind_named
from tdgraph.packed.model import Role, Schema

FORMAT = 1
NAME, DRAFT = "meta.json", "tdgraph-meta.tmp"
# By this, tensordict hands the directory to GraphBatch, also where it lies within a saved TensorDict.
CLASS = "<class 'tdgraph.batch.graph_batch.GraphBatch'>"


@dataclass(frozen=True)
class Manifest:
    """The files of a `Packed`.

    Attributes:
        class_name: that of the graphs, for messages. It is never imported.
        sets: the offsets of each set.
        values: a tensor with its rows first, or the text of a column of Python values.
        lines: the offsets into such a text.
        info: the user's notes on the whole set, encoded; or None.
    """

    schema: Schema
    class_name: str
    single: bool
    sets: dict[SetKey, Array]
    values: dict[Key, Array]
    lines: dict[Key, Array]
    info: Any = None

    def __len__(self) -> int:
        return self.sets[GRAPH].shape[0] - 1

    def arrays(self) -> list[Array]:
        return [*self.sets.values(), *self.values.values(), *self.lines.values()]


def folder_of(path: str | os.PathLike[str]) -> Path:
    """The directory that a user means by `path`."""
    return Path(os.path.expanduser(path)).absolute()


def _role_entries(role: Role, places: dict[SetKey, int]) -> dict[str, Any]:
    """A role as format 1 has it. With `_parse_role`, this is the format: it stays as it is when `Role` changes."""
    return {
        "set": places[role.set],
        "dim": role.dim,
        "form": role.kind.name,
        "points_to": [places[target] for target in role.points_to],
        "shift_shape": role.shift_shape,
        "bounds": role.bounds,
        "declared": role.declared,
        "guessed": role.guessed,
        "rivals": [places[alternative] for alternative in role.alternatives if alternative in places],
    }


def _parse_role(entry: dict[str, Any], sets: list[Any]) -> Role:
    return Role(
        set=sets[entry["set"]],
        dim=entry["dim"],
        kind=kind_named(entry["form"]),
        points_to=tuple(sets[at] for at in entry["points_to"]),
        shift_shape=tuple(entry["shift_shape"]),
        bounds=entry["bounds"],
        declared=entry["declared"],
        guessed=entry["guessed"],
        alternatives=tuple(sets[at] for at in entry["rivals"]),
    )


def write(folder: Path, manifest: Manifest) -> None:
    """Replace the manifest in one step."""
    schema, places = manifest.schema, {key: at for at, key in enumerate(manifest.sets)}

    def field(key: Key, role: Role) -> dict[str, Any]:
        arrays = {"values": manifest.values.get(key), "lines": manifest.lines.get(key)}
        named = {name: array.name for name, array in arrays.items() if array}
        return {"key": encode(list(key)), **_role_entries(role, places), **named}

    section = {
        "format": FORMAT,
        "class": manifest.class_name,
        "heterogeneous": schema.heterogeneous,
        "types": encode(list(schema.stores)),
        "sets": [{"key": encode(list(key)), "offsets": array.name} for key, array in manifest.sets.items()],
        "fields": [field(key, role) for key, role in schema.roles.items()],
        **({} if manifest.info is None else {"info": manifest.info}),
    }
    shape = [] if manifest.single else [len(manifest)]
    meta: dict[str, Any] = {"tdgraph": section, "shape": shape, "device": "cpu", "_type": CLASS}
    for array in manifest.arrays():
        checks = {} if array.total is None else {"total": array.total, "crc32": array.checksum}
        meta[array.name] = {"device": "cpu", "shape": array.shape, "dtype": str(array.dtype), **checks}
    meta["crc32"] = _checksum(meta)
    if files.is_linked(folder / DRAFT):
        (folder / DRAFT).unlink()
    with files.opened(folder / DRAFT, "wb") as file:
        file.write(json.dumps(meta, indent=1).encode())
    files.sync(folder / DRAFT)
    os.replace(folder / DRAFT, folder / NAME)


def _checksum(meta: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**meta, "crc32": 0}, sort_keys=True).encode())


def read(folder: Path) -> Manifest:
    """The manifest, checked against itself. The files are not looked at."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, so no data set was saved there, or its writer did not finish")
    try:
        meta = json.loads(path.read_bytes())
        version = operator.index(meta["tdgraph"]["format"])
        manifest = _parse(meta) if version <= FORMAT else None
        fault = "" if manifest is None else _disagreement(manifest)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not that of a GraphBatch: {error!r}") from error
    if manifest is None:
        raise ValueError(f"{path} has format version {version}, and this tdgraph reads up to {FORMAT}. Upgrade it.")
    if fault or meta.get("crc32") != _checksum(meta):
        raise ValueError(f"{path} is damaged: {fault or 'it does not have the checksum that was saved'}")
    return manifest


def _parse(meta: dict[str, Any]) -> Manifest:
    def array(name: str) -> Array:
        entry = meta[name]
        shape = tuple(map(operator.index, entry["shape"]))
        if not files.NAME.fullmatch(name) or min(shape) < 0:
            raise ValueError(name)
        return Array(name, DTYPES[entry["dtype"]], shape, entry.get("total"), entry.get("crc32"))

    section = meta["tdgraph"]
    sets = {tuple(decode(entry["key"])): array(entry["offsets"]) for entry in section["sets"]}
    keys: list[Any] = list(sets)
    roles, values, lines = {}, {}, {}
    for entry in section["fields"]:
        key = tuple(decode(entry["key"]))
        role = roles[key] = _parse_role(entry, keys)
        if role.kind.has_column:
            values[key] = array(entry["values"])
            if not role.kind.is_tensor:
                lines[key] = array(entry["lines"])
    heterogeneous = bool(section["heterogeneous"])
    schema = Schema(HeteroData if heterogeneous else Data, tuple(decode(section["types"])), roles, heterogeneous)
    return Manifest(schema, str(section["class"]), meta["shape"] == [], sets, values, lines, section.get("info"))


def _disagreement(manifest: Manifest) -> str:
    """What the kernels rely on is checked even with the right checksum, since another program may have written it."""
    count = len(manifest)
    for array in (*manifest.sets.values(), *manifest.lines.values()):
        if count < 0 or (array.dtype, array.shape) != (torch.int64, (count + 1,)):
            return f"{array.name}{files.SUFFIX} is not listed as the offsets of {count} graphs"
    for key, array in manifest.values.items():
        offsets = manifest.lines.get(key, manifest.sets[manifest.schema.roles[key].set])
        if array.shape[0] != offsets.total or (key in manifest.lines and array.nbytes != offsets.total):
            return (
                f"{field_name(key)} has {array.shape[0]} rows in {array.name}{files.SUFFIX}, but its offsets in "
                f"{offsets.name}{files.SUFFIX} end at {offsets.total}"
            )
    return ""
