"""Add graphs to the files of a data set, with the result that `cat` of all of them would have.

The new graphs may lack a type, bring one, or refute a guessed role. Reconciling them with all earlier graphs each
time would take quadratic time. So a few *representatives* stand for those: enough graphs that any two sets which differ
in size somewhere differ on one of them. Only their sizes are kept.
"""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from tdgraph.disk import files
from tdgraph.disk.files import Array
from tdgraph.disk.manifest import Manifest
from tdgraph.disk.values import to_lines
from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.field import Fields, has_fills
from tdgraph.packed.fill import fill_of, fillable, filled, rows_like
from tdgraph.packed.join import has_exact_numbers, reconcile
from tdgraph.packed.keys import GRAPH, NOTES, Key, SetKey, field_name
from tdgraph.packed.kinds import objects
from tdgraph.packed.model import Packed
from tdgraph.packed.tensors import is_exact

BLOCK = 1 << 16  # the most graphs whose sizes or Python values are written at once

Sizes = dict[SetKey, np.ndarray]


class Written(NamedTuple):
    """What the files hold so far. It is never changed, so keeping an earlier one undoes an append."""

    manifest: Manifest
    representatives: Sizes


def representatives(*groups: Sizes) -> Sizes:
    """Of these groups of graphs, a few that tell every set from the others that differ, and from a constant one."""
    sizes = {key: np.concatenate([group[key] for group in groups]) for key in groups[0]}
    rows = list(sizes.values())
    chosen, undivided = {0}, [[*rows, np.zeros_like(rows[0])]] if len(rows[0]) else []
    chosen.update(int((row != row[0]).argmax()) for row in rows if len(row))
    while undivided:
        lead, *others = undivided.pop()
        graph = next((int(differs.argmax()) for row in others if (differs := row != lead).any()), None)
        if graph is not None:
            chosen.add(graph)
            by_size: dict[int, list[np.ndarray]] = {}
            for row in (lead, *others):
                by_size.setdefault(row.item(graph), []).append(row)
            undivided += by_size.values()
    return {key: row[sorted(chosen)] if len(row) else row for key, row in sizes.items()}


def sizes_of(packed: Packed) -> Sizes:
    return {key: packed.lengths(key) for key in packed.segments}


def append(folder: Path, written: Written | None, part: Packed, fields: Fields | None = None) -> Written:
    """Write `part` after the graphs of `written`. Of `fields`, only each `fill` matters."""
    if written is not None and not len(part):
        return written
    if written is None or not len(written.manifest):
        sets = {key: files.create_offsets(folder) for key in part.segments}
        saved = Manifest(part.schema, part.schema.data_class.__name__, False, sets, {}, {})
        earlier = {key: np.zeros(0, np.int64) for key in part.segments}
    else:
        _check_declarations(written.manifest, part)
        if has_fills(fields):
            written = _filled_earlier(folder, written, part, fields)
            part = filled(part, [_stand_in(written, part)], fields)
        saved = written.manifest
        stand_in, part = reconcile([_stand_in(written, part), part], [0, len(saved)])
        earlier = sizes_of(stand_in)
        sets = _renamed_sets(folder, written, earlier)
    count, sizes, values, lines = len(saved), sizes_of(part), {}, {}
    for key, column in part.columns.items():
        role = part.schema.roles[key]
        stored = role.kind.save(key, column, role.dim)
        if role.kind.is_tensor:
            values[key] = _append_rows(folder, saved.values.get(key), key, stored, part, count)
        else:
            text = (saved.values[key], saved.lines[key]) if key in saved.lines else _new_column(folder, saved, key)
            values[key], lines[key] = _append_lines(folder, *text, key, stored)
    sets = {key: files.extend_offsets(folder, array, sizes[key]) for key, array in sets.items()}
    is_plain = saved.class_name in (Data.__name__, HeteroData.__name__)  # else `load` must warn of the subclass
    class_name = part.schema.data_class.__name__ if is_plain else saved.class_name
    return Written(Manifest(part.schema, class_name, False, sets, values, lines), representatives(earlier, sizes))


def _check_declarations(saved: Manifest, part: Packed) -> None:
    """The earlier graphs are not read again, so a new declaration must be known to fit them."""
    for key, role in part.schema.roles.items():
        old = saved.schema.roles.get(key, role)
        if role.declared and not old.declared:
            fits = role.set in (old.set, *old.alternatives) or (role.set == GRAPH and key[0] is not None)
            if not fits or (role.points_to and (role.points_to != old.points_to or old.bounds in ("", "warning"))):
                raise ValueError(
                    f"{field_name(key)} is declared for graph {len(saved)} in another way than it was guessed for the "
                    f"earlier ones. To declare it for all, write the data set anew with fields=."
                )


def _filled_earlier(folder: Path, written: Written, part: Packed, fields: Fields | None) -> Written:
    """`written` with the fields that have a `fill` and that `part` is the first to bring."""
    saved, known = written.manifest, dict(written.representatives)
    roles = fillable(_stand_in(written, part), part, fields)
    sets, values, lines = dict(saved.sets), dict(saved.values), dict(saved.lines)
    for key, role in roles.items():
        for set_key in {role.set, *role.points_to} - sets.keys():
            sets[set_key] = files.extend_offsets(folder, files.create_offsets(folder), np.zeros(len(saved), np.int64))
            known[set_key] = np.zeros_like(known[GRAPH])
        fill, count = fill_of(fields, key), sets[role.set].total or 0
        if role.kind.is_tensor:
            row = rows_like(key, role.kind.save(key, part.columns[key], role.dim), 0, 1, fill)
            empty = files.create(folder, row.dtype, tuple(row.shape[1:]))
            values[key] = files.extend(folder, empty, row.expand(count, *row.shape[1:]))
        else:
            text = files.create(folder, torch.uint8), files.create_offsets(folder)
            values[key], lines[key] = _append_lines(folder, *text, key, np.broadcast_to(objects([fill]), count))
    schema = saved.schema.with_roles(saved.schema.roles | roles)
    return Written(dataclasses.replace(saved, schema=schema, sets=sets, values=values, lines=lines), known)


def _stand_in(written: Written, part: Packed) -> Packed:
    """The representatives, as far as `reconcile` looks at them: their columns have the right type, and no rows."""
    saved, device = written.manifest, part.device
    columns: dict[Key, Any] = {}
    for key, array in saved.values.items():
        rows = torch.empty((0, *array.shape[1:]), dtype=array.dtype)
        columns[key] = objects([]) if key in saved.lines else rows.movedim(0, saved.schema.roles[key].dim)
    segments = {key: Segments(offsets_of(sizes), device) for key, sizes in written.representatives.items()}
    return Packed(dataclasses.replace(saved.schema, data_class=part.schema.data_class), segments, columns)


def _renamed_sets(folder: Path, written: Written, now: Sizes) -> dict[SetKey, Array]:
    """The offsets of the earlier graphs. Each reconciled set has the sizes of a former one, or is empty in them."""
    saved, sets = written.manifest, {}
    for key, sizes in now.items():
        equal = [old for old, before in written.representatives.items() if np.array_equal(before, sizes)]
        if key in equal:
            sets[key] = saved.sets[key]
            continue
        assert equal or not sizes.any()
        offsets = files.read(folder, saved.sets[equal[0]]).numpy() if equal else np.broadcast_to(0, len(saved) + 1)
        sets[key] = files.create_offsets(folder)
        for start in range(0, len(saved), BLOCK):
            sets[key] = files.extend_offsets(folder, sets[key], np.diff(offsets[start : start + BLOCK + 1]))
    return sets


def _append_rows(folder: Path, array: Array | None, key: Key, rows: Tensor, part: Packed, count: int) -> Array:
    role = part.schema.roles[key]
    if array is not None and role.dim < len(array.shape) and not part.segments[role.set].total:
        return array  # a value with no rows often has a careless shape and type
    if array is None or not array.shape[0]:
        array = files.create(folder, rows.dtype, tuple(rows.shape[1:]))
    if array.shape[1:] != rows.shape[1:]:
        graph = count + int(part.lengths(role.set).nonzero()[0][0])
        raise ValueError(
            f"{field_name(key)} of graph {graph} has rows of the shape {list(rows.shape[1:])}; "
            f"earlier graphs have {list(array.shape[1:])}"
        )
    if rows.dtype != array.dtype:
        common, earlier = torch.promote_types(array.dtype, rows.dtype), files.read(folder, array)
        blocks = itertools.chain(files.blocks(earlier), files.blocks(rows))
        if not has_exact_numbers(part.schema, key) and not all(is_exact(block, common) for block in blocks):
            raise ValueError(
                f"{field_name(key)} has the type {rows.dtype} from graph {count} on, and {array.dtype} before. "
                f"Their common type {common} would round some values."
            )
        if common != array.dtype:
            array = files.extend(folder, files.create(folder, common, array.shape[1:]), earlier)
    return files.extend(folder, array, rows)


def _new_column(folder: Path, saved: Manifest, key: Key) -> tuple[Array, Array]:
    """A column of Python values for the earlier graphs: None, or their integers as the notes of a field of floats."""
    values = np.broadcast_to(objects([None]), len(saved))
    if key[-1] == NOTES and key[:-1] in saved.values:
        values = files.read(folder, saved.values[key[:-1]]).numpy()
    return _append_lines(folder, files.create(folder, torch.uint8), files.create_offsets(folder), key, values)


def _append_lines(folder: Path, text: Array, offsets: Array, key: Key, values: Any) -> tuple[Array, Array]:
    name = field_name(key[:-1] if key[-1] is NOTES else key)
    for start in range(0, len(values), BLOCK):
        raw, lengths = to_lines(values[start : start + BLOCK].tolist(), name, offsets.shape[0] - 1)
        text, offsets = files.extend(folder, text, raw), files.extend_offsets(folder, offsets, lengths)
    return text, offsets
