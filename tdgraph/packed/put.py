"""Write one field of some graphs in place, and keep workers from serving the old values."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from tdgraph import kernels
from tdgraph.internals.torch import is_raw, version
from tdgraph.ops.derived import mark_written
from tdgraph.ops.segments import Segments, offsets_of, ranges, upload
from tdgraph.packed.indices import check_indices, unshift
from tdgraph.packed.keys import NOTES, Key, SetKey, field_name, set_name
from tdgraph.packed.model import Packed
from tdgraph.packed.select import positions

# For each pass that workers are serving, the storages of which they have only a copy.
copied: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class _Uncounted:
    writes = 0  # to inference tensors, which have no version


def private_storages(parts: Sequence[Packed]) -> list[Any]:
    return [each.untyped_storage() for part in parts for each in part.tensors().values() if not each.is_shared()]


def versions(packed: Packed) -> list[int]:
    """They change with each write to a tensor."""
    return [_Uncounted.writes if each.is_inference() else version(each) for each in packed.tensors().values()]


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
            own, offsets = numbers[places] - first, part.offsets(set_key)
            starts[places], stops[places] = offsets[own], offsets[own + 1]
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
        sets = {each: Segments(offsets_of(runs(each)[1]), values.device) for each in (role.set, *role.points_to)}
        values = unshift(key, values, role, sets)
        check_indices(Packed(parts[0].schema, sets, {key: values}), [key], None, ids.tolist())
    casts = [_cast(key, values, column) for column in columns]
    for (_, _, places), column, own in zip(shares, columns, casts):
        if len(shares) > 1:
            own = own.index_select(
                role.dim, upload(ranges(offsets_of(lengths)[:-1][places], lengths[places]), own.device)
            )
        _write(column, role.dim, starts[places], lengths[places], own)
    return all(each.is_shared() for each in columns)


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
    for other, each in packed.tensors().items():
        if other != key and each.numel() and each.data_ptr() == column.data_ptr():
            raise ValueError(f"{name} and {field_name(other)} are the same memory. Give one of them a clone first.")
    is_lost = get_worker_info() is not None and not column.is_shared()
    if is_lost or any(each is column.untyped_storage() for own in copied.values() for each in own):
        raise RuntimeError(
            f"A loader's workers have copies of {name}, so not all would see this write. Use num_workers=0, write "
            "after the epoch, or keep the graphs in a GraphBatch in shared memory."
        )
    return column


def _cast(key: Key, values: Tensor, column: Tensor) -> Tensor:
    """Floats may be rounded. Any other value must be kept."""
    if values.dtype is column.dtype:
        return values.clone() if _may_overlap(values, column) else values
    cast = values.to(column.dtype)
    if not (column.is_floating_point() and values.is_floating_point()) and not cast.to(values.dtype).equal(values):
        raise TypeError(f"{field_name(key)} has the type {column.dtype}, which cannot hold these {values.dtype} values")
    return cast


def _may_overlap(one: Tensor, other: Tensor) -> bool:
    first, second = one.untyped_storage(), other.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
