"""What saved data sets must have in common to open as one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tdgraph.disk.info import agree
from tdgraph.packed.join import reconcile
from tdgraph.packed.keys import field_name
from tdgraph.packed.model import Packed


def common_info(parts: Sequence[Packed], folders: Sequence[Path]) -> dict[Any, Any]:
    """The entries of all."""
    found: dict[Any, tuple[Any, Path]] = {}
    for folder, part in zip(folders, parts):
        for name, value in (entry for info in part.schema.infos for entry in info.items()):
            first, place = found.setdefault(name, (value, folder))
            if not agree(first, value):
                raise ValueError(f"{place} and {folder} differ in info[{name!r}]. Choose one by info=.")
    return {name: value for name, (value, _) in found.items()}


def as_one(parts: Sequence[Packed], folders: Sequence[Path]) -> list[Packed]:
    """The parts that have graphs, as one gather can read them: with one schema, order, width and type of fields."""
    try:
        joined = reconcile(parts)
    except ValueError as error:
        firsts = itertools.accumulate(map(len, parts), initial=0)
        starts = ", ".join(f"{shard} at {first}" for shard, first in zip(folders, firsts))
        raise ValueError(f"The shards do not fit together: {error}. Their graphs start so: {starts}") from error
    first, folders = joined[0], [folder for folder, part in zip(folders, parts) if len(part)]
    result = [
        Packed(
            first.schema,
            {key: part.segments[key] for key in first.segments},
            {key: part.columns[key] for key in first.columns},
        )
        for part in joined
    ]
    for key in first.tensors():
        role = first.schema.roles[key]
        filled = {at: part.columns[key] for at, part in enumerate(result) if part.segments[role.set].total}
        forms = {(column.dtype, column.movedim(role.dim, 0).shape[1:]): folders[at] for at, column in filled.items()}
        if len(forms) > 1:
            found = " and ".join(
                f"{dtype} of the shape {list(shape)} in {folder}" for (dtype, shape), folder in forms.items()
            )
            raise ValueError(f"The shards do not fit together: the rows of {field_name(key)} are {found}")
        for at, part in enumerate(result if filled else ()):
            if at not in filled:  # a value with no rows often has a careless shape and type
                part.columns[key] = role.kind.blank(next(iter(filled.values())), role.dim, 0)
    return result
