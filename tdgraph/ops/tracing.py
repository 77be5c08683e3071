"""What a call is made of when `needs_plain_ops()`, and how `torch.fx` records it.

Nothing here writes in place, or turns a size into a Python number: under `torch.jit.trace` a size is a tensor, and
under `torch.export` a symbol. Only operations that both ONNX exporters translate are used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from tdgraph.internals.torch import assume

Function = TypeVar("Function", bound=Callable[..., Any])


def fx_leaf(function: Function) -> Function:
    """Makes `torch.fx` record a call of `function` as one node, under whatever name it was imported."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if type(arg) is not Tensor and isinstance(arg, Proxy):
                return arg.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the compilations of each code object, so the functions must not share one.
    leaf = cast(Function, call)
    leaf.__code__ = leaf.__code__.replace(co_name=function.__name__)
    return leaf


def as_size(size: Any) -> Any:
    """A number or a tensor of one element, as a size that a tracer follows."""
    if not isinstance(size, Tensor):
        return size
    if torch.jit.is_tracing():
        return (size.reshape(()) if size.dim() else size).long()
    size = size.item()
    assume(size >= 0)
    return size


def greatest(values: Tensor) -> Any:
    """The greatest of `values` and 0, as a size."""
    return as_size(torch.cat([values.reshape(-1), values.new_zeros(1)]).max())


def group_count(index: Tensor, size: Any) -> Any:
    """`size`, or else the number of groups that `index` needs."""
    return greatest(index + 1) if size is None else as_size(size)


def ptr_to_index(ptr: Tensor, rows: int) -> Tensor:
    """ptr: [..., B + 1] -> [..., rows]: the segment of each row, and B for those outside all."""
    ptr = ptr.long()
    if ptr.is_cpu:  # an offset that decreases is put out of range, so that the scatter refuses it
        before = torch.cat([torch.zeros_like(ptr[..., :1]), ptr[..., :-1]], -1)
        ptr = torch.where(ptr < before, rows + 1, ptr)
    else:
        ptr = ptr.clamp(min=0).clamp(max=rows)
    starts = ptr.new_zeros((*ptr.shape[:-1], rows + 1)).scatter_add(-1, ptr, torch.ones_like(ptr))
    after = starts.cumsum(-1)[..., :-1]
    return torch.where(after == 0, ptr[..., 1:].shape[-1], after - 1)
