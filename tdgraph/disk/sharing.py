"""Pickle what lies in a mapped file as its path, so that processes share the pages. What was edited goes by value."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.disk import files
from tdgraph.disk.values import Lines
from tdgraph.internals.torch import is_raw, ordinary_tensors, version
from tdgraph.ops.segments import Segments, host_offsets
from tdgraph.packed.memory import compact
from tdgraph.packed.model import Packed


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def _map_again(path: Path, size: int, dtype: torch.dtype, shape: Any, strides: Any, start: int) -> Tensor:
    with ordinary_tensors():
        return files.map_bytes(path, size).view(dtype).as_strided(shape, strides, start)


def _reference(tensor: Tensor, base: Tensor | None = None) -> _Call | None:
    """How another process finds `tensor`, if its values are those of a file. `base` is what it is a view of."""
    base = tensor if base is None else base
    if not (is_raw(tensor) and tensor.is_cpu) or tensor.requires_grad or version(tensor):
        return None
    mapping = files.mapping_of(base)
    if mapping is None or not tensor.numel() or not mapping.path.exists():  # no name is used twice
        return None
    start = (tensor.data_ptr() - base.untyped_storage().data_ptr()) // tensor.element_size()
    stop = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if not files.is_unwritten(mapping, start * tensor.element_size(), stop * tensor.element_size()):
        return None
    return _Call(_map_again, mapping.path, len(mapping), tensor.dtype, tuple(tensor.shape), tensor.stride(), start)


def _array_as_tensor(array: np.ndarray) -> _Call | None:
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return _reference(torch.from_numpy(array), base) if isinstance(base, Tensor) else None


def _array_reference(array: np.ndarray) -> _Call | None:
    reference = _array_as_tensor(array)
    return reference and _Call(Tensor.numpy, reference)


def _column_reference(column: Any) -> _Call | None:
    if not isinstance(column, Lines):
        return _reference(column) if isinstance(column, Tensor) else None
    text, offsets = _array_reference(column.text), _array_reference(column.offsets)
    return text and offsets and _Call(Lines, column.path, text, offsets)


def _segments_reference(segments: Segments) -> _Call | None:
    host = _array_reference(host_offsets(segments))
    return host and _Call(Segments, host, segments.ptr.device, None, _array_as_tensor(host_offsets(segments)))


def is_mapped(packed: Packed) -> bool:
    """Whether `packed` is a whole saved data set, with the values of its files."""
    columns = [column for column in packed.columns.values() if (column.numel() if isinstance(column, Tensor) else 1)]
    return all(map(_segments_reference, packed.segments.values())) and all(map(_column_reference, columns))


def by_path(packed: Packed, keep_shared: bool = False) -> _Call:
    """What pickles as `packed`, with a path for each part of it that can have one."""
    found = {key: reference for key, column in packed.columns.items() if (reference := _column_reference(column))}
    rest = compact(packed.updated(without=found), keep_shared).columns
    segments = {key: (rows.ptr.is_cpu and _segments_reference(rows)) or rows for key, rows in packed.segments.items()}
    return _Call(Packed, packed.schema, segments, {key: found.get(key, rest.get(key)) for key in packed.columns})


# A process that is being spawned inherits the descriptors of shared tensors after all is pickled. So the copies
# that `by_path` makes must live until then.
_sent: weakref.WeakKeyDictionary[Any, list[_Call]] = weakref.WeakKeyDictionary()


def _for_process(packed: Packed) -> tuple[Any, ...]:
    call = by_path(packed, keep_shared=True)
    if (process := get_spawning_popen()) is not None:
        _sent.setdefault(process, []).append(call)
    return call.__reduce__()


ForkingPickler.register(Packed, _for_process)
