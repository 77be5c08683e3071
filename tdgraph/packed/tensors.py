"""`torch.cat` and `torch.stack` that change no value, and whose errors name the field and the graph."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.packed.keys import Key, field_name

_DTYPE = operator.attrgetter("dtype")


def is_exact(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether promotion to `dtype` keeps the values. It can round only integers."""
    if tensor.dtype is dtype or tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta:
        return True
    promoted = tensor.to(dtype.to_real())
    fits = not promoted.is_floating_point() or bool((promoted.float() < 2.0**63).all())
    return fits and torch.equal(promoted.long(), tensor.long())


def refuse_rounding(key: Key, tensors: Sequence[Tensor], dtype: torch.dtype, numbers: Sequence[int] | None) -> None:
    """Raise if joining `tensors` in their common `dtype` changes a value."""
    if (dtype.is_floating_point or dtype.is_complex) and len(set(map(_DTYPE, tensors))) > 1:
        for number, tensor in zip(numbers or itertools.count(), tensors):
            if not is_exact(tensor, dtype):
                raise ValueError(
                    f"{field_name(key)} has the type {tensor.dtype} in graph {number}, and another in other graphs. "
                    f"Their common type {dtype} would round some values."
                )


def concatenate(key: Key, tensors: Sequence[Tensor], dim: int, numbers: Sequence[int] | None = None) -> Tensor:
    """`torch.cat`, with errors that name the field and the graph: tensor i starts at graph `numbers[i]`."""
    joined = promote_and_join(key, tensors, dim, numbers)
    try:
        refuse_rounding(key, tensors, joined.dtype, numbers)
    except ValueError:
        filled = {at: tensor for at, tensor in enumerate(tensors) if tensor.numel()}
        if len(filled) == len(tensors):
            raise
        # A value with no rows often has a careless type, which gets no say.
        return concatenate(key, list(filled.values()), dim, [numbers[at] if numbers else at for at in filled])
    return joined


def promote_and_join(key: Key, tensors: Sequence[Tensor], dim: int, numbers: Sequence[int] | None) -> Tensor:
    """As `concatenate`, but it may round."""
    if len(tensors) > 16 and tensors[0].dtype is torch.int64 and not tensors[0].is_contiguous():
        # Slices of a data set's `edge_index`, which NumPy joins twice as fast. It refuses whatever is unusual.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.from_numpy(
                np.ascontiguousarray(np.concatenate(list(map(Tensor.numpy, tensors)), dim, casting="no"))
            )
    try:
        return torch.cat(list(tensors), dim)
    except (RuntimeError, IndexError) as error:
        # A value with no rows, such as the `edge_attr` of an edgeless graph, often has a careless shape.
        filled = [at for at, tensor in enumerate(tensors) if rows_of(tensor, dim)] or [0]
        first, numbers = tensors[filled[0]], numbers or range(len(tensors))
        for at in filled:
            tensor, this, that = tensors[at], f"{field_name(key)} of graph {numbers[at]}", f"graph {numbers[filled[0]]}"
            if _other_dims(tensor, dim) != _other_dims(first, dim):
                raise ValueError(f"{this} has shape {list(tensor.shape)}; {that} has {list(first.shape)}") from None
            if tensor.device != first.device:
                raise ValueError(f"{this} is on {tensor.device}; {that} is on {first.device}") from None
        if len(filled) == len(tensors):
            raise ValueError(f"{field_name(key)} cannot be concatenated: {error}") from error
        return promote_and_join(key, [tensors[at] for at in filled], dim, [numbers[at] for at in filled])


def rows_of(tensor: Tensor, dim: int) -> int:
    """Its size along `dim`. One with too few dimensions has no rows if it is empty."""
    return tensor.shape[dim] if dim < tensor.dim() else min(tensor.numel(), 1)


def _other_dims(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return tensor.dim(), tensor.shape[:dim], tensor.shape[dim + 1 :]


def stack(key: Key, values: Sequence[Tensor], numbers: Sequence[int]) -> Tensor:
    for number, value in zip(numbers, values):
        if value.shape != values[0].shape:
            raise ValueError(
                f"{field_name(key)} of graph {number} has shape {list(value.shape)}; "
                f"graph {numbers[0]} has {list(values[0].shape)}"
            )
    stacked = torch.stack(list(values))
    refuse_rounding(key, values, stacked.dtype, numbers)
    return stacked
