"""Write one field of some graphs in place: not behind a transform, and not behind the back of a loader's workers."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from tdgraph import kernels
from tdgraph.internals.torch import is_raw, is_transformed, version
from tdgraph.ops.derived import mark_written
from tdgraph.ops.segments import Segments, offsets_of, ranges, upload
from tdgraph.packed.indices import check_indices, unshift
from tdgraph.packed.keys import NOTES, Key, SetKey, field_name, set_name, steps
from tdgraph.packed.model import Packed
from tdgraph.packed.select import positions

# For each pass that workers are serving, the storages of which they have only a copy.
copied: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


# What the transforms of tdgraph and PyG may change: the fields of a level, or a field by its name.
# Any other transform may change anything.
_ROWS = ("node", "edge", "face")
_CHANGES = {
    name: changes
    for changes, names in {
        ("edge",): "AddRandomEdges AddRemainingSelfLoops AddSelfLoops DropEdges GCNNorm KNNGraph PeriodicGraph "
        "RadiusGraph RemoveDuplicatedEdges RemoveSelfLoops ToUndirected TwoHop",
        ("edge_attr",): "Cartesian Distance Polar TargetIndegree",
        ("x",): "Constant LocalDegreeProfile MaskFeatures OneHotDegree",
        ("pos",): "Center LinearTransformation NormalizeScale RandomFlip RandomJitter RandomOrientation RandomRotate "
        "RandomScale RandomShear",
        ("pos", "normal"): "NormalizeRotation",
        _ROWS: "DropNodes FaceToEdge FixedPoints RemoveIsolatedNodes SamplePoints VirtualNode",
    }.items()
    for name in names.split()
}


class Change(NamedTuple):
    """A step between the stored graphs and a batch, and its entry of `_CHANGES`, if it has one.

    Attributes:
        moves: those of some names that it moves with `pos`.
    """

    name: str
    fields: tuple[str, ...] | None
    moves: Callable[[list[str]], list[str]] | None = None

    @classmethod
    def of(cls, step: Any) -> Change:
        kind = type(step)
        name = getattr(step, "__name__", kind.__name__)
        if not kind.__module__.startswith(("tdgraph.transforms.", "torch_geometric.transforms.")):
            return cls(name, None)
        if name in ("AddRandomWalkPE", "AddLaplacianEigenvectorPE"):
            return cls(name, (step.attr_name or "x",))
        if name == "NormalizeFeatures":
            return cls(name, tuple(step.attrs))
        return cls(name, _CHANGES.get(name), getattr(step, "_known_to_move", None))

    def may_reach(self, packed: Packed, key: Key) -> bool:
        role = packed.schema.roles[key]
        traits = {key[1], *(level for level, _ in (role.set, *role.alternatives, *role.points_to))}
        if self.moves is not None and self.moves([key[1], ".".join(steps((None, *key[1:])))]):
            return True
        return self.fields is None or not traits.isdisjoint(self.fields)


class Pass(NamedTuple):
    """A loader's pass over a data set. `running` is dead once it has ended."""

    running: weakref.ref[Any]
    changes: list[Change]
    storages: list[Any]


# By data set, its latest pass and those that were running as that began. A new pass makes the ended ones stale.
passes: weakref.WeakKeyDictionary[Any, list[Pass]] = weakref.WeakKeyDictionary()
# By the storage of a batch's `graph_id`, what that very batch went through.
changes_by_ids: weakref.WeakKeyDictionary[Any, list[Change]] = weakref.WeakKeyDictionary()
# By the storage of a batch's `graph_id` or of a transform's result, the calls outside a loader that moved its rows.
reordered: weakref.WeakKeyDictionary[Any, frozenset[Change]] = weakref.WeakKeyDictionary()


def row_changes(transforms: Iterable[Any]) -> frozenset[Change]:
    """Only where they may move rows. New values in the old rows are what one calls a transform by hand for."""
    changes = [(name, _ROWS if fields is None else fields) for name, fields, _ in map(Change.of, transforms)]
    return frozenset(Change(name, fields) for name, fields in changes if fields and fields[0] in _ROWS)


def storages(values: Iterable[Any]) -> set[Any]:
    if torch.compiler.is_compiling() or is_transformed():
        return set()
    return {value.untyped_storage() for value in values if type(value) is Tensor and value.layout is torch.strided}


def refuse_transformed(
    dataset: Any, parts: Sequence[Packed], ids: Any, key: Key, values: Any, changes: Sequence[Change] = ()
) -> None:
    """Raise if values for `key` may come from a batch in which a transform had moved or changed that field.

    Args:
        changes: those that `dataset` itself makes.
    """
    served = changes_by_ids.get(ids.untyped_storage()) if isinstance(ids, Tensor) else None
    if served is None:
        known = passes.get(dataset)
        if known is None:  # a loader may have read these graphs through another data set
            stored = {id(part.columns[key].untyped_storage()) for part in parts}
            known = [one for some in passes.values() for one in some if not stored.isdisjoint(map(id, one.storages))]
        served = [change for one in known for change in one.changes]
    by_hand = [
        change
        for storage in storages([ids, values])
        if storage in reordered and not any(storage in storages(part.tensors().values()) for part in parts)
        for change in sorted(reordered[storage])
    ]
    for change in (*changes, *served, *by_hand):
        if change.may_reach(parts[0], key):
            raise ValueError(
                f"These graphs are read through {change.name}, which may reorder or change {field_name(key)}, and put "
                "writes the stored rows. Take the values from graphs that went through no such transform. If they "
                "do have the stored order and meaning, write put(..., as_stored=True)."
            )


class _Uncounted:
    writes = 0  # to inference tensors, which have no version


def private_storages(parts: Sequence[Packed]) -> list[Any]:
    return [tensor.untyped_storage() for part in parts for tensor in part.tensors().values() if not tensor.is_shared()]


def versions(packed: Packed) -> list[int]:
    """They change with each write to a tensor."""
    return [_Uncounted.writes if tensor.is_inference() else version(tensor) for tensor in packed.tensors().values()]


def checked_ids(ids: Any, count: int) -> np.ndarray:
    ids = positions(ids)
    if len(ids) and (ids.min() < 0 or ids.max() >= count):
        wrong = ids[(ids < 0) | (ids >= count)][0]
        hint = ". Leave out the padding." * bool(wrong == -1)
        raise IndexError(f"ids holds {wrong}, which is none of the {count} graphs{hint}")
    return ids


def put(parts: Sequence[Packed], numbers: np.ndarray, ids: np.ndarray, key: Key, values: Any) -> bool:
    """Write the graphs `numbers` of `parts`, which are counted through. Messages call them `ids`.

    Returns whether other processes see the write.
    """
    order = numbers.argsort()
    ordered = numbers[order]
    if (repeats := ordered[1:] == ordered[:-1]).any():
        raise ValueError(f"ids names graph {ids[order[repeats.argmax()]]} more than once")
    firsts = [0, *itertools.accumulate(map(len, parts))]
    cuts = ordered.searchsorted(firsts).tolist()
    shares: list[tuple[Packed, int, Any]] = [
        (part, first, order[low:high]) for part, first, low, high in zip(parts, firsts, cuts, cuts[1:]) if low < high
    ]
    shares = [(parts[0], 0, slice(None))] if len(parts) == 1 or not shares else shares

    def runs(set_key: SetKey) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = np.empty((2, len(numbers)), np.int64)
        for part, first, places in shares:
            local, offsets = numbers[places] - first, part.offsets(set_key)
            starts[places], stops[places] = offsets[local], offsets[local + 1]
        return starts, stops - starts

    role, columns = parts[0].schema.roles[key], [_writable(part, key) for part, _, _ in shares]
    starts, lengths = runs(role.set)
    if not isinstance(values, Tensor) or values.is_nested or values.layout is not torch.strided:
        raise TypeError(f"The values for {field_name(key)} must be a dense tensor, not a {type(values).__name__}")
    values, total = values.detach().to(columns[0].device), int(lengths.sum())
    for column in columns:
        if list(values.shape) != (shape := [total if at == role.dim else size for at, size in enumerate(column.shape)]):
            raise ValueError(
                f"The values have the shape {list(values.shape)}, but {field_name(key)} of these {len(ids)} graphs has "
                f"{shape}, with an entry for each of the {set_name(role.set)}"
            )
    if role.points_to:
        sets = {
            set_key: Segments(offsets_of(runs(set_key)[1]), values.device) for set_key in (role.set, *role.points_to)
        }
        values = unshift(key, values, role, sets)
        check_indices(Packed(parts[0].schema, sets, {key: values}), [key], numbers=ids.tolist())
    casts = [_cast(key, values, column) for column in columns]
    for (_, _, places), column, cast in zip(shares, columns, casts):
        if len(shares) > 1:
            cast = cast.index_select(
                role.dim, upload(ranges(offsets_of(lengths)[:-1][places], lengths[places]), cast.device)
            )
        _write(column, role.dim, starts[places], lengths[places], cast)
    return all(tensor.is_shared() for tensor in columns)


def _write(column: Tensor, dim: int, starts: np.ndarray, lengths: np.ndarray, values: Tensor) -> None:
    _Uncounted.writes += column.is_inference()
    if dim == 0 and column.is_cpu and is_raw(column) and is_raw(values) and column.is_contiguous() and len(column):
        values, pitch = values.contiguous(), column.nbytes // len(column)
        kernels.on_host("gather").put_runs(column.data_ptr(), len(column), values.data_ptr(), starts, lengths, pitch)
        mark_written(column)
        return
    with torch.inference_mode(True) if column.is_inference() else torch.no_grad():
        column.index_copy_(dim, upload(ranges(starts, lengths), column.device), values)


def _writable(packed: Packed, key: Key) -> Tensor:
    column, name = packed.columns.get(key), field_name(key)
    if not isinstance(column, Tensor) or (packed.schema.roles[key].points_to and (*key, NOTES) in packed.columns):
        raise TypeError(f"put writes plain tensors, and {name} is none")
    for other, tensor in packed.tensors().items():
        if other != key and tensor.numel() and tensor.data_ptr() == column.data_ptr():
            raise ValueError(f"{name} and {field_name(other)} are the same memory. Give one of them a clone first.")
    is_lost = get_worker_info() is not None and not column.is_shared()
    if is_lost or any(storage is column.untyped_storage() for storages in copied.values() for storage in storages):
        raise RuntimeError(
            f"A loader's workers have copies of {name}, so not all would see this write. Use num_workers=0, write "
            "after the epoch, or keep the graphs in a GraphBatch in shared memory."
        )
    return column


def _cast(key: Key, values: Tensor, column: Tensor) -> Tensor:
    if values.dtype is column.dtype:
        return values.clone() if _may_overlap(values, column) else values
    if values.is_complex() and not column.is_complex():
        kept, cast = values.imag == 0, _cast(key, values.real, column)
    else:
        cast = values.to(column.dtype)
        kept = _is_kept(values, cast)
    if not kept.all():
        raise TypeError(
            f"{field_name(key)} has the type {column.dtype}, which cannot hold the {values.dtype} value "
            f"{values[~kept][0].item()}. Store the field in a wider type, or put values.to({column.dtype})."
        )
    return cast


def _is_kept(values: Tensor, cast: Tensor) -> Tensor:
    """For each value. A float may be rounded to its neighbour, unless that is 0. Any other must stay as it is."""
    if cast.is_complex():
        return _is_kept(values.real, cast.real) & (not values.is_complex() or _is_kept(values.imag, cast.imag))
    back = cast.to(values.dtype)
    if values.is_floating_point() and cast.is_floating_point():
        limits = torch.finfo(cast.dtype)
        is_near = (back - values).abs() <= limits.eps * values.abs().clamp(min=limits.tiny)
        return (back == values) | (is_near & (back != 0) & values.isfinite()) | (values.isnan() & back.isnan())
    # A value that wraps around or overflows may come back as it was, but is far off in between.
    return (back == values) & torch.isclose(cast.float(), values.float())


def _may_overlap(one: Tensor, other: Tensor) -> bool:
    first, second = one.untyped_storage(), other.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
