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


def owners(ptr: Tensor, rows: int) -> Tensor:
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


class IndexRows:
    """`formulas.Rows` for `count` groups, from the group of each row in any order."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.index, self.count = index.long(), count

    @property
    def ptr(self) -> Tensor:
        """The offsets that the groups would have if the rows were sorted."""
        ones = torch.ones_like(self.index)
        return torch.cat([ones.new_zeros(1), ones.new_zeros((self.count,)).scatter_add(0, self.index, ones).cumsum(0)])

    def total(self, x: Tensor) -> Tensor:
        return x.new_zeros((self.count, x.shape[1])).scatter_add(0, self.index[:, None].expand_as(x), x)

    def extreme(self, x: Tensor, name: str) -> Tensor:
        index = self.index[:, None].expand_as(x)
        # ONNX has no `include_self=False`, so each group starts from any one of its rows.
        return x.new_zeros((self.count, x.shape[1])).scatter(0, index, x).scatter_reduce(0, index, x, "a" + name)

    def expand(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.index)


class OffsetRows:
    """`formulas.Rows` for the segments `ptr`. Rows outside them all belong to a spare group that is dropped."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        self.ptr, self._groups = ptr, IndexRows(owners(ptr, rows), ptr.shape[0])

    def total(self, x: Tensor) -> Tensor:
        return self._groups.total(x)[:-1]

    def extreme(self, x: Tensor, name: str) -> Tensor:
        return self._groups.extreme(x, name)[:-1]

    def expand(self, values: Tensor) -> Tensor:
        return self._groups.expand(torch.cat([values, values.new_zeros((1, values.shape[1]))]))
