"""Where a `Packed` keeps its values: another device or type, or one block of memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdgraph.internals.torch import is_raw
from tdgraph.ops.segments import Segments, copy_of, host_offsets
from tdgraph.packed.model import Packed, Role

ALIGNMENT = 64


def map_tensors(
    packed: Packed, function: Callable[[Role, Tensor], Tensor], device: torch.device | None = None
) -> Packed:
    """`function` on every tensor, which must keep its shape. With `device`, the offsets move there."""
    columns = {}
    for key, column in packed.columns.items():
        role = packed.schema.roles[key]
        columns[key] = role.kind.map(column, functools.partial(function, role), device)
    segments = packed.segments
    if device is not None and device != packed.device:
        segments = {key: Segments(host_offsets(old), device) for key, old in segments.items()}
    return Packed(packed.schema, segments, columns)


def to(packed: Packed, device: torch.device | None, dtype: torch.dtype | None, non_blocking: bool = False) -> Packed:
    """Move every tensor, and cast the floating ones that are no index."""

    def convert(role: Role, tensor: Tensor) -> Tensor:
        cast = tensor.is_floating_point() and not role.points_to
        return tensor.to(device=device, dtype=dtype if cast else None, non_blocking=non_blocking)

    return map_tensors(packed, convert, device)


def clone(packed: Packed) -> Packed:
    """A copy that shares no tensor with `packed`."""
    segments = {key: copy_of(old) for key, old in packed.segments.items()}
    return map_tensors(packed, lambda _, tensor: tensor.clone()).updated(segments=segments)


def compact(packed: Packed, keep_shared: bool = False) -> Packed:
    """`packed` with a copy of each small view of a large tensor, whose whole storage pickle would take.

    Args:
        keep_shared: leave what multiprocessing sends as a handle, which is shared memory and any CUDA tensor.
    """

    def compacted(_: Role, tensor: Tensor) -> Tensor:
        if not is_raw(tensor) or (keep_shared and tensor.is_shared()):
            return tensor
        if tensor.untyped_storage().nbytes() <= tensor.nbytes * (2 if _has_slices(tensor) else 1):
            return tensor
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return map_tensors(packed, compacted)


def _has_slices(tensor: Tensor) -> bool:
    """Whether its storage can be cut. MPS cannot, and torch does not see that a piece of pinned memory is in use."""
    return tensor.is_cuda or (tensor.is_cpu and not (torch.cuda.is_initialized() and tensor.is_pinned()))


def block_layout(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Where pieces of these sizes in bytes start within one block, and the size of that block."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end)
        end += -(-size // ALIGNMENT) * ALIGNMENT
    return starts, end


def view_of_block(block: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor within the bytes `block`, with a storage of its own where that is safe.

    Plain views would share one version counter, and `torch.save` refuses views that differ in type.
    """
    tensor = torch.empty(0, dtype=dtype, device=block.device)
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size or block.is_meta:
        return tensor.new_empty(shape)
    # Through `data`, so that the result's version is 0, as that of any tensor that was never written.
    if not _has_slices(block):
        return block[start : start + size].view(dtype).view(tuple(shape)).data
    return tensor.set_(block.untyped_storage()[start : start + size], 0, tuple(shape)).data  # type: ignore


def consolidate(packed: Packed, pin_memory: bool = False, share_memory: bool = False) -> Packed:
    """A copy whose tensors lie one after another in a single block."""
    tensors = packed.tensors()
    starts, size = block_layout([tensor.nbytes for tensor in tensors.values()])
    block = torch.empty(size, dtype=torch.uint8, device=packed.device, pin_memory=pin_memory)
    if share_memory:
        block.share_memory_()
    return packed.updated(
        columns={
            key: view_of_block(block, start, tensor.shape, tensor.dtype).copy_(tensor)
            for start, (key, tensor) in zip(starts, tensors.items())
        }
    )


def is_consolidated(packed: Packed) -> bool:
    tensors = [tensor for tensor in packed.tensors().values() if tensor.numel()]
    starts, _ = block_layout([tensor.nbytes for tensor in tensors])
    return all(
        tensor.is_contiguous() and tensor.data_ptr() == tensors[0].data_ptr() + start
        for tensor, start in zip(tensors, starts)
    )
