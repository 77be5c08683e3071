"""The checks that the segment operations share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals.torch import is_batched, is_plain_eager, is_traced, is_transformed

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def takes_fast_path(values: Any, ptr: Any) -> bool:
    """Whether this is an eager call that passes every check as it is. On a small batch, Python sets the time."""
    return (
        is_plain_eager(values)
        and type(ptr) is Tensor
        and values.dtype in FLOATS
        and ptr.dtype is torch.int64
        and values.layout is torch.strided
        and not values.is_nested
        and values.ndim == 2
        and ptr.stride() == (1,)
        and ptr.shape[0] > 0
        and (ptr.is_cpu if values.is_cpu else values.device == ptr.device)
    )


def is_count(count: Tensor, like: Tensor) -> bool:
    """Whether a kernel that reads `like` can read `count` as one int64."""
    return count.dtype is torch.int64 and count.numel() == 1 and count.device == like.device


def is_first_derivative(grad: Tensor) -> bool:
    """Whether this is an eager backward pass that builds no graph."""
    return not (torch.is_grad_enabled() or is_traced(grad) or is_transformed() or is_batched(grad))


def formula_gradients(formula: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor) -> list[Tensor | None]:
    """For a backward pass that no kernel serves: the gradient of each of `inputs` that needs one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating the inputs themselves would run their hooks again.
        aliases: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [at for at, alias in enumerate(aliases) if alias is not None and alias.requires_grad]
        found = torch.autograd.grad(formula(*aliases), [aliases[at] for at in wanted], grad, create_graph=create_graph)
    return [found[wanted.index(at)] if at in wanted else None for at in range(len(inputs))]


def needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def is_half(x: Tensor) -> bool:
    return x.dtype is torch.float16 or x.dtype is torch.bfloat16


def widened(x: Tensor) -> Tensor:
    """float16 and bfloat16 as float32, in which a sum neither overflows nor stalls on the way to its result."""
    return x.float() if is_half(x) else x


def as_matrix(values: Tensor) -> Tensor:
    """Check `values`, and return them as [N, F]."""
    if values.layout != torch.strided or values.is_nested:
        raise TypeError("values must be a dense tensor; of a jagged one, pass .values() and .offsets()")
    if values.dtype not in FLOATS and values.dtype not in _INTEGERS:
        raise TypeError(f"values of type {values.dtype} are not supported")
    if values.dim() == 0:
        raise ValueError("values must have a dimension of rows, and is a scalar")
    return values if values.dim() == 2 else values.reshape(values.shape[0], math.prod(values.shape[1:]))


def as_segments(values: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """Check both arguments, and return them as [N, F] and as contiguous offsets."""
    if not isinstance(values, Tensor) or not isinstance(ptr, Tensor):
        raise TypeError(f"values and ptr must be tensors, not {type(values).__name__} and {type(ptr).__name__}")
    if ptr.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ptr must be int32 or int64, not {ptr.dtype}")
    if ptr.dim() != 1 or (not torch.jit.is_tracing() and ptr.shape[0] == 0):
        raise ValueError(f"ptr must have the shape [segments + 1], not {list(ptr.shape)}")
    if values.device != ptr.device:
        raise ValueError(f"values is on {values.device}, but ptr is on {ptr.device}")
    return as_matrix(values), ptr.contiguous()
