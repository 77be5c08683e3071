"""The public segment operations: argument checks, shapes and types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from tdgraph.kernels import torch_segments
from tdgraph.ops import autograd, formulas, whole
from tdgraph.ops.fused import NEEDS

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_EXACT = ("sum", "max", "min")


@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: Sequence[str]) -> tuple[Tensor, ...]: ...
def segment_reduce(values: Tensor, ptr: Tensor, reduce: str | Sequence[str] = "sum") -> Tensor | tuple[Tensor, ...]:
    """Reduce the rows `ptr[i]:ptr[i + 1]` of `values` to one row each.

    Args:
        values: [N, ...]. Rows outside `ptr[0]:ptr[-1]` are ignored.
        ptr: [B + 1], int32 or int64, never decreasing.
        reduce: "sum", "mean", "max", "min", "var", "std" or "logsumexp". Several of them give a tuple, from
            one pass over `values`.

    Returns:
        [B, ...], with 0 for an empty segment. Floating values keep their type. Integers give an int64 sum,
        extremes of their own type, and the default floating type otherwise.
    """
    if reduce != "softmax" and (result := whole.attempt(values, ptr, reduce)) is not None:
        return result
    asked = reduction_names(reduce)
    names = asked if len(asked) == 1 else tuple(name for name in NEEDS if name in asked)
    x, ptr = _as_matrix(values, ptr)
    results: Sequence[Tensor]
    if len(names) == 1 and (result := whole.attempt(x, ptr, names[0])) is not None:
        results = [result]
    else:
        results = autograd.reduce(x, ptr, names) if x.dtype in _FLOATS else _reduce_integers(x, ptr, names)
    if values.dim() != 2:
        results = [result.reshape(result.shape[:1] + values.shape[1:]) for result in results]
    return results[0] if isinstance(reduce, str) else tuple(results[names.index(name)] for name in asked)


def reduction_names(reduce: str | Sequence[str]) -> tuple[str, ...]:
    asked = (reduce,) if isinstance(reduce, str) else tuple(reduce)
    for name in asked or ((),):
        if name not in NEEDS:
            raise ValueError(f"reduce is {name!r}; it must be one or more of {', '.join(NEEDS)}")
    return asked


def segment_softmax(values: Tensor, ptr: Tensor) -> Tensor:
    """The softmax over the rows of each segment, for each column.

    Args:
        values: floating [N, ...].
        ptr: [B + 1].

    Returns:
        [N, ...], with 0 in the rows outside `ptr[0]:ptr[-1]`.
    """
    x, ptr = _as_matrix(values, ptr)
    if x.dtype not in _FLOATS:
        raise TypeError(f"A softmax needs floating values, and these are {x.dtype}")
    if (result := whole.attempt(x, ptr, "softmax")) is None:
        result = autograd.softmax(x, ptr)
    return result if values.dim() == 2 else result.reshape(values.shape)


def segment_broadcast(values: Tensor, ptr: Tensor, size: int | None = None) -> Tensor:
    """Give each row of a segment that segment's value: the inverse of a sum.

    Args:
        values: [B, ...].
        ptr: [B + 1].
        size: the number of rows, `ptr[-1]` by default. Give it on a GPU, where reading `ptr[-1]` waits for
            the device, and under `torch.compile`.

    Returns:
        [size, ...], with 0 in the rows outside `ptr[0]:ptr[-1]`.
    """
    x, ptr = _as_matrix(values, ptr)
    if x.shape[0] != ptr.shape[0] - 1:
        raise ValueError(f"values has {x.shape[0]} rows, but ptr has {ptr.shape[0] - 1} segments")
    rows = int(ptr[-1].clamp(min=0)) if size is None else int(size) if isinstance(size, Tensor) else size
    if x.dtype in _FLOATS:
        result = autograd.broadcast(x, ptr, rows)
    else:
        result = torch_segments.Rows(ptr, rows).expand(x)
    return result if values.dim() == 2 else result.reshape((rows, *values.shape[1:]))


def _as_matrix(values: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """Check both arguments, and return them as [N, F] and as contiguous offsets."""
    if not isinstance(values, Tensor) or not isinstance(ptr, Tensor):
        raise TypeError(f"values and ptr must be tensors, not {type(values).__name__} and {type(ptr).__name__}")
    if values.layout != torch.strided or values.is_nested:
        raise TypeError("values must be a dense tensor; of a jagged one, pass .values() and .offsets()")
    if values.dtype not in _FLOATS and values.dtype not in _INTEGERS:
        raise TypeError(f"values of type {values.dtype} are not supported")
    if ptr.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ptr must be int32 or int64, not {ptr.dtype}")
    if ptr.dim() != 1 or ptr.shape[0] == 0:
        raise ValueError(f"ptr must have the shape [segments + 1], not {list(ptr.shape)}")
    if values.dim() == 0:
        raise ValueError("values must have a dimension of rows, and is a scalar")
    if values.device != ptr.device:
        raise ValueError(f"values is on {values.device}, but ptr is on {ptr.device}")
    if values.dim() != 2:
        values = values.reshape(values.shape[0], math.prod(values.shape[1:]))
    return values, ptr.contiguous()


def _reduce_integers(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    """Integer arithmetic is exact in any order, so torch's own operations are repeatable on it."""
    inexact = tuple(name for name in names if name not in _EXACT)
    floats = autograd.reduce(x.double(), ptr, inexact) if inexact else ()
    results = {name: result.to(torch.get_default_dtype()) for name, result in zip(inexact, floats)}
    if len(inexact) < len(names):
        rows, wide = torch_segments.Rows(ptr, x.shape[0]), x.long()
        for name in names:
            if name in _EXACT:
                results[name] = formulas.reduce(wide, rows, name).to(wide.dtype if name == "sum" else x.dtype)
    return [results[name] for name in names]
