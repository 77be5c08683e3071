"""The public segment operations: argument checks, shapes and types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from tdgraph.internals.torch import needs_plain_ops
from tdgraph.kernels import torch_segments
from tdgraph.kernels.stats import accumulator
from tdgraph.ops import autograd, formulas, plain, whole
from tdgraph.ops.fused import NEEDS

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_EXACT = ("sum", "max", "min")


@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: Sequence[str]) -> tuple[Tensor, ...]: ...
@plain.fx_leaf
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
    if needs_plain_ops():
        each = reduce_rows(values, offset_rows(values, ptr), asked)
        return each[0] if isinstance(reduce, str) else tuple(each)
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


@plain.fx_leaf
def segment_softmax(values: Tensor, ptr: Tensor) -> Tensor:
    """The softmax over the rows of each segment, for each column.

    Args:
        values: floating [N, ...].
        ptr: [B + 1].

    Returns:
        [N, ...], with 0 in the rows outside `ptr[0]:ptr[-1]`.
    """
    if needs_plain_ops():
        return softmax_rows(values, offset_rows(values, ptr))
    x, ptr = _as_matrix(values, ptr)
    _expect_floats(x)
    if (result := whole.attempt(x, ptr, "softmax")) is None:
        result = autograd.softmax(x, ptr)
    return result if values.dim() == 2 else result.reshape(values.shape)


@plain.fx_leaf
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
    if not torch.jit.is_tracing() and x.shape[0] != ptr.shape[0] - 1:
        raise ValueError(f"values has {x.shape[0]} rows, but ptr has {ptr.shape[0] - 1} segments")
    if needs_plain_ops():
        rows = plain.as_size(ptr[-1].clamp(min=0) if size is None else size)
        wide = x.to(accumulator(x.dtype)) if x.dtype in _FLOATS else x  # the gradient is a sum
        result = plain.OffsetRows(ptr, rows).expand(wide).to(x.dtype)
    else:
        rows = int(ptr[-1].clamp(min=0)) if size is None else int(size) if isinstance(size, Tensor) else size
        result = autograd.broadcast(x, ptr, rows) if x.dtype in _FLOATS else torch_segments.Rows(ptr, rows).expand(x)
    return result if values.dim() == 2 else result.reshape((rows, *values.shape[1:]))


def offset_rows(values: Tensor, ptr: Tensor) -> formulas.Rows:
    """The segments `ptr` of `values`, both checked, in plain operations."""
    x, ptr = _as_matrix(values, ptr)
    return plain.OffsetRows(ptr, x.shape[0])


def reduce_rows(values: Tensor, rows: formulas.Rows, names: Sequence[str]) -> list[Tensor]:
    """`segment_reduce` by the formulas."""
    x = _matrix(values)
    results = [_by_formula(x, rows, name) for name in names]
    return results if values.dim() == 2 else [each.reshape((each.shape[0], *values.shape[1:])) for each in results]


def softmax_rows(values: Tensor, rows: formulas.Rows) -> Tensor:
    """`segment_softmax` by the formulas."""
    x = _matrix(values)
    _expect_floats(x)
    return formulas.softmax(x.to(accumulator(x.dtype)), rows).to(x.dtype).reshape(values.shape)


def _expect_floats(x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"A softmax needs floating values, and these are {x.dtype}")


def _matrix(values: Tensor) -> Tensor:
    """Check `values`, and return them as [N, F]."""
    if values.layout != torch.strided or values.is_nested:
        raise TypeError("values must be a dense tensor; of a jagged one, pass .values() and .offsets()")
    if values.dtype not in _FLOATS and values.dtype not in _INTEGERS:
        raise TypeError(f"values of type {values.dtype} are not supported")
    if values.dim() == 0:
        raise ValueError("values must have a dimension of rows, and is a scalar")
    return values if values.dim() == 2 else values.reshape(values.shape[0], math.prod(values.shape[1:]))


def _as_matrix(values: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """Check both arguments, and return them as [N, F] and as contiguous offsets."""
    if not isinstance(values, Tensor) or not isinstance(ptr, Tensor):
        raise TypeError(f"values and ptr must be tensors, not {type(values).__name__} and {type(ptr).__name__}")
    if ptr.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ptr must be int32 or int64, not {ptr.dtype}")
    if ptr.dim() != 1 or (not torch.jit.is_tracing() and ptr.shape[0] == 0):
        raise ValueError(f"ptr must have the shape [segments + 1], not {list(ptr.shape)}")
    if values.device != ptr.device:
        raise ValueError(f"values is on {values.device}, but ptr is on {ptr.device}")
    return _matrix(values), ptr.contiguous()


def _has_float64(x: Tensor) -> bool:
    return not x.is_mps


def _by_formula(x: Tensor, rows: formulas.Rows, name: str) -> Tensor:
    if x.dtype in _FLOATS:
        wide, dtype = accumulator(x.dtype), x.dtype
    elif name in _EXACT:
        wide, dtype = torch.int64, torch.int64 if name == "sum" else x.dtype
    else:
        narrow = torch.int64 if name == "mean" else torch.float32  # a mean then divides an exact sum
        wide, dtype = torch.float64 if _has_float64(x) else narrow, torch.get_default_dtype()
    return formulas.reduce(x.to(wide), rows, name).to(dtype)


def _reduce_integers(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    """Integer arithmetic is exact in any order, so torch's own operations are repeatable on it."""
    inexact = tuple(name for name in names if name not in _EXACT and _has_float64(x))
    floats = autograd.reduce(x.double(), ptr, inexact) if inexact else ()
    results = {name: result.to(torch.get_default_dtype()) for name, result in zip(inexact, floats)}
    if len(inexact) < len(names):
        rows = torch_segments.Rows(ptr, x.shape[0])
        results.update({name: _by_formula(x, rows, name) for name in names if name not in inexact})
    return [results[name] for name in names]
