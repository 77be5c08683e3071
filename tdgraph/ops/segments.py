"""`Segments`: how the rows of one set are divided among the graphs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import assert_on_device, is_raw, ordinary_tensors, version
from tdgraph.kernels.memory import CPU
from tdgraph.ops.derived import Derived, mark_written


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """[B] -> int64 [B + 1]"""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The runs `start:start + length`, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)


_captured: list[Tensor] = []  # a CUDA graph reads these again at each replay


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. The host does not wait for a CUDA device, as a copy from pageable memory may make it.

    Only CUDA keeps the source of a running copy alive, so for any other device the host waits.
    """
    if device.type != "cuda" or not (tensor.is_cpu and is_raw(tensor)):
        return tensor.to(device)
    pinned = tensor.pin_memory()
    if torch.cuda.is_current_stream_capturing():
        _captured.append(pinned)
    return pinned.to(device, non_blocking=True)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An array that nobody else holds, as a tensor on `device`."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else send(tensor, device)


class Segments:
    """How N rows, such as the nodes or the edges of a batch, are divided among B graphs.

    `batch.segments()` returns one. Import the class for annotations and `isinstance`; its constructor is not public.
    The sizes are kept on the CPU too, so reading one never synchronizes with a GPU.

    Attributes:
        ptr: int64 [B + 1]. Segment i has the rows `ptr[i]:ptr[i + 1]`.
        total: N, a Python int.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import GraphBatch
        >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(1)), Data(x=torch.ones(2))])
        >>> nodes = batch.segments("node")
        >>> nodes.lengths
        tensor([1, 2])
        >>> padded, mask = nodes.to_dense(batch.x)
        >>> padded.tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """

    __slots__ = ("_derived", "_given", "_host", "_version", "ptr", "total")

    def __init__(
        self, host: np.ndarray, device: torch.device = CPU, index: Tensor | None = None, ptr: Tensor | None = None
    ) -> None:
        self._host = host  # the truth, which is never written; `ptr` is a copy that users may reach
        self._given = index  # as a kernel made it. It joins `_derived` when it is handed out
        self._derived: Derived | None = None
        self._version = 0  # of `ptr`
        self.ptr = upload(host.copy(), device) if ptr is None else ptr
        self.total: int = host.item(-1)

    def __len__(self) -> int:
        return self.ptr.shape[0] - 1

    def __repr__(self) -> str:
        return f"Segments({len(self)} segments, {self.total} rows)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Segments, (self._host, self.ptr.device)

    @property
    def lengths(self) -> Tensor:
        """[B]: the number of rows in each segment."""
        return self.ptr.diff()

    @property
    def max_length(self) -> int:
        """The length of the longest segment as a Python int, or 0 if there are none."""
        return int(np.diff(self._host).max()) if len(self) else 0

    @property
    def cu_seqlens(self) -> Tensor:
        """[B + 1]: `ptr` as int32, as variable-length attention takes it."""
        if self.total > torch.iinfo(torch.int32).max:
            raise OverflowError(f"{self.total} rows do not fit the int32 offsets of cu_seqlens")
        return self.ptr.int()

    @property
    def index(self) -> Tensor:
        """[N]: the segment of each row."""
        if torch.compiler.is_compiling():
            return torch.repeat_interleave(self.lengths, output_size=self.total)
        if self._derived is None:
            self._derived = Derived()
        if self._given is not None:
            given, self._given = self._given, None
            self._derived.keep("index", (self._host,), given)
            return given
        return self._derived.fetch("index", (self._host,), self._compute_index)

    def _compute_index(self) -> Tensor:
        if self.ptr.is_cpu:
            return torch.from_numpy(kernels.on_host("index").ptr_to_index(self._host))
        return torch.repeat_interleave(self.lengths, output_size=self.total)

    @property
    def position(self) -> Tensor:
        """[N]: each row's position within its segment."""
        if kernel := kernels.eager_kernel("index", self.ptr):
            return torch.from_numpy(kernel.positions(self._host))
        return torch.arange(self.total, device=self.ptr.device) - self.ptr[self.index]

    def to_dense(self, values: Tensor, fill_value: float = 0, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Pad each segment to one length.

        Args:
            values: [N, ...].
            fill_value: the value of the padding.
            length: `max_length` by default, and not less than that. Give it under `torch.compile`.

        Returns:
            The padded values [B, length, ...], and the mask [B, length] of their real rows.
        """
        self._expect(values, (self.total,))
        length = self.max_length if length is None else length
        slots = self._slots(length)
        padded = values.new_full((len(self) * length, *values.shape[1:]), fill_value).index_copy_(0, slots, values)
        mask = torch.arange(length, device=self.ptr.device) < self.lengths[:, None]
        return padded.view(len(self), length, *values.shape[1:]), mask

    def from_dense(self, padded: Tensor) -> Tensor:
        """The inverse of `to_dense`: [B, length, ...] -> [N, ...]."""
        self._expect(padded, (len(self), -1))
        return padded.flatten(0, 1).index_select(0, self._slots(padded.shape[1]))

    def _slots(self, length: int) -> Tensor:
        if torch.compiler.is_compiling():
            assert_on_device((self.lengths <= length).all(), "a segment is longer than the padded length")
        elif length < self.max_length:
            longest = int(np.diff(self._host).argmax())
            raise ValueError(f"graph {longest} has {self.max_length} rows, more than the padded length {length}")
        return self.index * length + self.position

    def _expect(self, values: Tensor, leading: tuple[int, ...]) -> None:
        if values.dim() < len(leading) or values.shape[0] != leading[0]:
            wanted = f"[{leading[0]}, length, ...]" if len(leading) > 1 else f"[{leading[0]}, ...]"
            raise ValueError(f"Expected the shape {wanted}, and got {list(values.shape)}")


def copy_of(segments: Segments) -> Segments:
    """One that shares no tensor with `segments`. On a device, nothing is uploaded."""
    ptr = segments.ptr
    return Segments(
        segments._host, ptr.device, None, None if ptr.is_cpu or version(ptr) != segments._version else ptr.clone()
    )


def host_offsets(segments: Segments) -> np.ndarray:
    """`segments.ptr` on the host. Do not write to it."""
    return segments._host


def host_lengths(segments: Segments) -> np.ndarray:
    return segments._host[1:] - segments._host[:-1]


def uncached_index(segments: Segments) -> Tensor:
    """`segments.index`, for a caller that is done with `segments`, so that nothing need be kept."""
    return segments.index if segments._given is None else segments._given


def index_buffer(segments: Segments) -> Tensor:
    """The memory of `segments.index`, for a kernel to overwrite."""
    index = segments._given = uncached_index(segments)
    mark_written(index)
    return index


def refill(segments: Segments, other: Segments, numbered: bool) -> None:
    """Make `segments` equal `other`, which has the same total, in the same memory. If `numbered`, `index` too."""
    if numbered and (index := index_buffer(segments)) is not uncached_index(other):
        index.copy_(other.index)
    segments.ptr.copy_(other.ptr)
    segments._host, segments._version = other._host, version(segments.ptr)
    segments._derived, segments._given = None, segments._given if numbered else None


def undo_writes(segments: Segments) -> str:
    """Restore "ptr" or "index" if it was written in place, and return that name; else ""."""
    if version(segments.ptr) != segments._version:
        with ordinary_tensors():
            segments.ptr = upload(segments._host.copy(), segments.ptr.device)
        segments._version, segments._derived = 0, None
        return "ptr"
    return (segments._derived and segments._derived.pop_written()) or ""
