"""Take graphs out of a `Packed`: a run of them as views, or any of them as a copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_raw, is_transformed
from tdgraph.kernels import gather
from tdgraph.ops.derived import mark_written
from tdgraph.ops.segments import Segments, host_offsets, index_buffer, offsets_of, refill, upload
from tdgraph.packed.indices import check_indices, shift, shift_all, shifted_dtype
from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, set_name
from tdgraph.packed.model import Packed
from tdgraph.packed.pad import Padding, pad


def positions(indices: Any) -> np.ndarray:
    """Numbers of graphs as an int64 array."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    indices = list(indices) if isinstance(indices, (Set, Iterator)) else indices
    array = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Graphs are numbered by integers, not by {array.dtype}")
    return array.astype(np.int64, copy=False).ravel()


def wrapped(index: np.ndarray, count: int) -> np.ndarray:
    """`index` with negative values counted from the end. It raises if one is out of range."""
    if not len(index):
        return index
    low, high = index.min(), index.max()
    if low < -count or high >= count:
        raise IndexError(f"index {low if low < -count else high} is out of range for {count} graphs")
    return np.where(index < 0, index + count, index) if low < 0 else index


def narrow(packed: Packed, start: int, stop: int) -> Packed:
    """The graphs `start:stop`, sharing their values with `packed`."""
    device, roles = packed.device, packed.schema.roles
    windows = {key: host_offsets(segments)[start : stop + 1] for key, segments in packed.segments.items()}
    segments = {key: Segments(window - window[0], device) for key, window in windows.items()}
    columns = {}
    for key, column in packed.columns.items():
        role = roles[key]
        columns[key] = role.kind.narrow(column, role.dim, windows[role.set].item(0), segments[role.set].total)
    return Packed(packed.schema, segments, columns)


def select(packed: Packed, index: np.ndarray) -> Packed:
    """A copy of the graphs `index`: int64 [n], each in `0:len(packed)`."""
    return Selector([packed])(index)


class Selector:
    """Copies graphs out of `parts`, which share one schema and are numbered through.

    The compiled gather serves every column that it can, and torch's `index_select` the rest: those on another
    device, those that need a gradient. Only the compiled gather can read several parts; see `is_compiled`.

    Args:
        flat: give a `Flat`, with the indices checked and shifted, and the nodes' `index` filled in.
    """

    def __init__(self, parts: Sequence[Packed], flat: bool = False) -> None:
        self.parts, self.flat = parts, flat
        self._prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        return Selector, (self.parts, self.flat)

    @property
    def is_compiled(self) -> bool:
        return self._plan is not None and not self._by_torch

    def describe(self) -> str:
        if self.is_compiled:
            return "a compiled kernel copies each batch straight from the packed graphs."
        names = ", ".join(map(field_name, self._by_torch))
        return f"each batch is copied straight from the packed graphs, with torch's index_select for {names}."

    def _prepare(self) -> None:
        first = self.parts[0]
        self._sets = list(first.segments)
        self._device = first.device
        self._firsts = offsets_of(np.array([len(part) for part in self.parts]))
        self._by_torch = list(first.tensors())
        self._objects = [key for key in first.columns if key not in self._by_torch]
        self._state = self._fingerprint()
        self._raw: list[list[Tensor]] = [[] for _ in self.parts]
        self._addresses: list[list[int]] = [[] for _ in self.parts]
        self._plan: Any = None
        self._copied: list[Key] = []
        kernel = kernels.kernel_for("gather", first.segments[GRAPH].ptr)
        if kernel is None or is_transformed():
            return
        described = {key: self._column(key, kernel.CHECKS_INDICES) for key in self._by_torch}
        self._copied = [key for key, column in described.items() if gather.can_copy(column, self._device)]
        columns = [described[key] for key in self._copied]
        self._raw = [[part.columns[key] for key in self._copied] for part in self.parts]
        self._by_torch = [key for key in self._by_torch if key not in self._copied]
        offsets = [[part.offsets(key) for key in self._sets] for part in self.parts]
        self._plan = gather.Plan(
            offsets, columns, [self.flat and key[0] == "node" for key in self._sets], self._device, kernel
        )
        self._addresses = [list(map(Tensor.data_ptr, raw)) for raw in self._raw]
        self._storages = [tensor.untyped_storage() for raw in self._raw for tensor in raw]  # so no address is reused
        self._dtypes = [column.tensors[0].dtype for column in columns]
        self._narrow = [
            at for at, c in enumerate(columns) if c.targets and c.shifted and self._dtypes[at] is not torch.int64
        ]

    def _column(self, key: Key, can_check: bool) -> gather.Column:
        role, tensors = self.parts[0].schema.roles[key], [part.columns[key] for part in self.parts]
        checked = can_check and role.is_bounded and tensors[0].dtype in (torch.int64, torch.int32)
        targets = tuple(map(self._sets.index, role.points_to)) if self.flat or checked else ()
        return gather.Column(
            tensors, role.dim, self._sets.index(role.set), targets, role.bounds == "markers", self.flat
        )

    def _fingerprint(self) -> list[Any]:
        offsets: list[Any] = [id(host_offsets(rows)) for part in self.parts for rows in part.segments.values()]
        return offsets + [
            (column.data_ptr(), column.shape, column.stride(), column.dtype, column.requires_grad)
            for part in self.parts
            for column in part.columns.values()
            if isinstance(column, Tensor) and not is_transformed() and is_raw(column)
        ]

    def is_current(self) -> bool:
        """Whether the tensors are as they were. A call itself looks only for storage that has moved."""
        return self._fingerprint() == self._state

    def __call__(
        self, index: np.ndarray, numbers: Any = None, padding: Padding | None = None, out: Packed | None = None
    ) -> Packed:
        """The graphs `index`, and perhaps padding. Messages call them by `numbers`.

        Args:
            out: an earlier result with the same totals, as padding gives. It is overwritten in its own memory and
                returned, and whatever was derived from it goes stale. After an error its values are undefined.
        """
        owners = np.searchsorted(self._firsts, index, side="right") - 1 if len(self.parts) > 1 else None
        used = [0] if owners is None else np.unique(owners).tolist()
        for part in used:
            if list(map(Tensor.data_ptr, self._raw[part])) != self._addresses[part]:  # as by share_memory_()
                self._prepare()
        schema, first = self.parts[0].schema, self.parts[0]
        if self._plan is not None and not self._by_torch:
            _, segments, columns, suspect = self._copy(index, padding, out)
        elif owners is not None:
            raise RuntimeError("A tensor of the data set changed its type or layout in the middle of an epoch")
        elif padding is not None:
            local = Selector(self.parts)(index, numbers)
            if self._device.type == "cpu":
                check_indices(local, numbers=numbers)
            padded = shift_all(pad(local, padding)) if self.flat else pad(local, padding)
            return padded if out is None else _overwrite(out, padded, self.flat)
        else:
            segments, columns, suspect = self._copy_with_torch(index, numbers)
        for key in self._objects:
            select = schema.roles[key].kind.select
            columns[key] = (
                select(first.columns[key], 0, index) if owners is None else self._mix(key, index, owners, used)
            )
        packed = Packed(schema, segments, columns)
        if suspect:
            numbers = index if numbers is None else numbers
            check_indices(Selector(self.parts)(index, numbers) if self.flat else packed, self._copied, numbers=numbers)
        if padding is not None:
            packed = padding.finish(packed, len(index), self.flat)
        return packed if out is None else _overwrite(out, packed, self.flat)

    def _copy_with_torch(self, index: np.ndarray, numbers: Any) -> tuple[Any, dict[Key, Any], bool]:
        schema, first = self.parts[0].schema, self.parts[0]
        columns: dict[Key, Any]
        if self._plan is None:
            starts = {key: first.offsets(key)[index] for key in self._sets}
            segments = {
                key: Segments(offsets_of(first.offsets(key)[index + 1] - start), self._device)
                for key, start in starts.items()
            }
            columns, suspect = {}, False
        else:
            where, segments, columns, suspect = self._copy(index, None, None)
            starts = dict(zip(self._sets, where))
        rows: dict[SetKey, Tensor] = {}
        for key in self._by_torch:
            role, column = schema.roles[key], first.columns[key]
            if role.set not in rows:
                chosen = segments[role.set]
                moves = upload(starts[role.set] - host_offsets(chosen)[:-1], self._device)
                rows[role.set] = torch.arange(chosen.total, device=self._device) + moves[chosen.index]
            columns[key] = role.kind.select(column, role.dim, rows[role.set])
            if column.is_cpu and (self.flat or role.is_bounded):  # elsewhere the check would wait for the device
                check_indices(Packed(schema, segments, columns), [key], numbers=numbers)
            if self.flat and role.points_to:
                columns[key] = shift(columns[key], role, segments)
        return segments, columns, suspect

    def _copy(
        self, index: np.ndarray, padding: Padding | None, out: Packed | None
    ) -> tuple[np.ndarray, Any, dict[Key, Any], bool]:
        """Where the graphs lie, the segments, the columns, and whether an index may lie outside its graph."""
        where, ptrs = self._plan.locate(index)
        if padding is not None:
            extra = padding.lengths(self.parts[0].schema, dict(zip(self._sets, ptrs[:, -1].tolist())))
            ptrs = np.concatenate([ptrs, ptrs[:, -1:] + np.cumsum(list(extra.values()), axis=1)], axis=1)
        dtypes, roles = self._dtypes, self.parts[0].schema.roles
        if self._narrow:
            dtypes = list(dtypes)
            for at in self._narrow:
                role = roles[self._copied[at]]
                largest = max(ptrs[self._sets.index(key), -1] for key in role.points_to)
                dtypes[at] = shifted_dtype(dtypes[at], role, largest)
        buffers = None if out is None else self._buffers(out, dict(zip(self._sets, ptrs[:, -1].tolist())), dtypes)
        copies, numbered, uploaded, faulty = self._plan.copy(where, ptrs, dtypes, buffers)
        segments = dict(zip(self._sets, map(Segments, ptrs, repeat(self._device), numbered, uploaded)))
        suspect = bool(faulty) and any(
            faulty >> min(at, 62) & 1 and roles[key].bounds for at, key in enumerate(self._copied)
        )
        return where, segments, dict(zip(self._copied, copies)), suspect

    def _buffers(self, out: Packed, totals: dict[SetKey, int], dtypes: Sequence[torch.dtype]) -> gather.Buffers:
        _expect_totals(out, totals, self._device)
        first = self.parts[0]
        for key, dtype in zip(self._copied, dtypes):
            role, shape = first.schema.roles[key], list(first.columns[key].shape)
            shape[role.dim] = totals[role.set]
            _expect_buffer(out, key, shape, dtype)
        columns = [out.columns[key] for key in self._copied]
        mark_written(columns)
        return gather.Buffers(
            columns, [index_buffer(out.segments[key]) if self.flat and key[0] == "node" else None for key in totals]
        )

    def _mix(self, key: Key, index: np.ndarray, owners: np.ndarray, used: list[int]) -> np.ndarray:
        values = np.empty(len(index), object)
        for part in used:
            chosen = owners == part
            values[chosen] = self.parts[part].columns[key][index[chosen] - self._firsts[part]]
        return values


def _expect_totals(out: Packed, totals: dict[SetKey, int], device: torch.device) -> None:
    if out.device != device:
        raise ValueError(f"out is on {out.device}, but the graphs are on {device}")
    for key in {**totals, **out.segments}:
        has = out.segments[key].total if key in out.segments else None
        if has != totals.get(key):
            raise ValueError(f"out has {has or 'no'} {set_name(key)}, but the result has {totals.get(key, 'none')}")


def _expect_buffer(out: Packed, key: Key, shape: Sequence[int], dtype: torch.dtype) -> None:
    buffer = out.columns.get(key)
    usable = isinstance(buffer, Tensor) and is_raw(buffer) and buffer.is_contiguous() and buffer.device == out.device
    if not (buffer is not None and usable and (list(buffer.shape), buffer.dtype) == (list(shape), dtype)):
        raise ValueError(f"{field_name(key)} of out must be a contiguous {dtype} tensor of the shape {list(shape)}")


def _overwrite(out: Packed, packed: Packed, flat: bool) -> Packed:
    """`out`, with the graphs of `packed`. What a kernel has already written there is not copied."""
    _expect_totals(out, {key: rows.total for key, rows in packed.segments.items()}, packed.device)
    for key, column in packed.tensors().items():
        _expect_buffer(out, key, column.shape, column.dtype)
    for key, column in packed.columns.items():
        if not isinstance(column, Tensor):
            out.columns[key][:] = column
        elif column is not out.columns[key]:
            out.columns[key].copy_(column)
    for key, rows in packed.segments.items():
        refill(out.segments[key], rows, numbered=flat and key[0] == "node")
    return out
