"""A batch on its way to the training loop. It crosses to another process or device as one block."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals.torch import is_raw, ordinary_tensors, shared_bytes
from tdgraph.ops.segments import CPU, Segments, host_offsets
from tdgraph.packed import memory
from tdgraph.packed.keys import SetKey, Store
from tdgraph.packed.model import Packed

SHARE = 8  # a field keeps its block alive only if it fills at least this part of it


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since each stream has a memory pool of its own."""
    return torch.cuda.Stream(device)


def _to_gpu(block: Tensor, device: torch.device) -> Tensor:
    """The copy runs beside the work that the current stream still has, and its later work waits for the copy."""
    current, side = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(side):
        block = block.to(device, non_blocking=True)
    current.wait_stream(side)
    block.record_stream(current)
    return block


def _take_out(block: Tensor, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if block.is_cpu and size * SHARE >= len(block):
        return memory.view_of_block(block, start, shape, dtype)
    return block[start : start + size].view(dtype).view(shape).clone()


class PackedBatch:
    """Packed graphs that nothing else holds.

    Args:
        numbered: for graphs that will be a PyG `Batch`, and so have shifted indices, the stores that get a
            `batch` vector. None for those that will be a `GraphBatch`.
    """

    def __init__(self, packed: Packed, numbered: list[Store] | None) -> None:
        self.packed, self.numbered = packed, numbered
        self.block: Tensor | None = None
        self.is_pinned = False

    @property
    def totals(self) -> dict[SetKey, int]:
        """The rows of each set."""
        if self.block is None:
            return {key: rows.total for key, rows in self.packed.segments.items()}
        return {key: offsets.item(-1) for key, offsets in self._offsets.items()}

    def bundle(self, shared: bool = False, pinned: bool = False) -> PackedBatch:
        """Move the tensors into one block, if they are plain ones on the CPU."""
        if self.block is not None:
            self.block = self.block.pin_memory() if pinned else self.block
            return self
        packed = self.packed
        if packed.device != CPU:
            return self
        tensors: dict[Any, Tensor] = {("field", key): column for key, column in packed.tensors().items()}
        for key, rows in packed.segments.items():
            tensors["ptr", key] = rows.ptr
            if self._is_numbered(key):
                tensors["index", key] = rows.index
        if not all(tensor.is_cpu and is_raw(tensor) and not tensor.requires_grad for tensor in tensors.values()):
            return self
        starts, size = memory.block_layout([tensor.nbytes for tensor in tensors.values()])
        self.block = (
            shared_bytes(size) if shared else torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=pinned)
        )
        self._places = {}
        for start, (name, tensor) in zip(starts, tensors.items()):
            self._places[name] = start, tuple(tensor.shape), tensor.dtype
            self.block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self._offsets = {key: host_offsets(rows) for key, rows in packed.segments.items()}
        rest = {key: None if ("field", key) in tensors else column for key, column in packed.columns.items()}
        self.packed = Packed(packed.schema, {}, rest)
        return self

    def pin_memory(self) -> PackedBatch:
        """torch's loader calls this for `pin_memory=True`.

        Each tensor is pinned apart: the allocator would not see that a copy out of a part of a block is under way.
        """
        packed, self.block = self.open(None), None
        if packed.device == CPU:
            segments = {
                key: Segments(
                    host_offsets(rows),
                    CPU,
                    rows.index.pin_memory() if self._is_numbered(key) else None,
                    rows.ptr.pin_memory(),
                )
                for key, rows in packed.segments.items()
            }
            packed = memory.map_tensors(packed, lambda _, tensor: tensor.pin_memory()).updated(segments=segments)
        self.packed, self.is_pinned = packed, packed.device == CPU
        return self

    def _is_numbered(self, key: SetKey) -> bool:
        return key[0] == "node" and key[1] in (self.numbered or ())

    def open(self, device: torch.device | None) -> Packed:
        to_gpu = device is not None and device.type == "cuda"
        block, packed = (self.bundle(pinned=True) if to_gpu else self).block, self.packed
        if block is not None:
            block = _to_gpu(block, device) if device is not None and to_gpu else block
            with ordinary_tensors():
                tensors = {name: _take_out(block, *place) for name, place in self._places.items()}
            segments = {
                key: Segments(offsets, block.device, tensors.get(("index", key)), tensors["ptr", key])
                for key, offsets in self._offsets.items()
            }
            columns = {key: tensors.get(("field", key), column) for key, column in packed.columns.items()}
            packed = Packed(packed.schema, segments, columns)
        return packed if device is None else memory.to(packed, device, None)
