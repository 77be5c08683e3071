"""`Rows`: the few steps from which the formula of every segment operation is built, in plain torch."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from tdgraph.internals.torch import assert_on_device, is_traced
from tdgraph.kernels.statistics import check_offsets
from tdgraph.ops.tracing import ptr_to_index


class Rows(Protocol):
    """Segments of [N, F] values. `total` and `expand` have derivatives of any order; `max_or_min` needs none."""

    @property
    def ptr(self) -> Tensor: ...
    @property
    def index(self) -> Tensor:
        """[N]: the segment of each row, or B for one outside them all."""

    def total(self, x: Tensor) -> Tensor: ...
    def max_or_min(self, x: Tensor, name: str) -> Tensor: ...
    def expand(self, values: Tensor) -> Tensor: ...


def lengths(rows: Rows) -> Tensor:
    """[B, 1]"""
    ptr = rows.ptr
    return (ptr[1:] - ptr[:-1])[:, None]  # `diff` has no form in ONNX


def inside(x: Tensor, rows: Rows) -> Tensor:
    """`x` with 0 outside the segments, so that a NaN there reaches no gradient."""
    ptr, row = rows.ptr, torch.arange(x.shape[0], device=x.device)[:, None]
    return torch.where((row >= ptr[0]) & (row < ptr[-1]), x, 0)


def exponentials(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Each segment's maximum; the exponentials of `x` less that; and their sums, with 1 for an empty segment."""
    x = inside(x, rows)
    top = rows.max_or_min(x.detach(), "max").nan_to_num(0, 0, 0)
    weights = (x - rows.expand(top)).exp()
    return top, weights, rows.total(weights) + (lengths(rows) == 0)


def _needs_sorting(x: Tensor) -> bool:
    """Whether `scatter_add` and the gradient of `index_select` would round differently from run to run.

    On CUDA they use atomics, while `index_put` and the gradient of indexing sort. On the CPU it is the reverse.
    """
    return x.is_cuda and x.is_floating_point()


class TorchRows:
    """The segments `ptr` of `rows` rows. Rows outside them all belong to a spare segment that is dropped."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        if ptr.is_cpu and is_traced(ptr):
            valid = (ptr[0] >= 0) & (ptr[-1] <= rows) & (ptr[1:] >= ptr[:-1]).all()
            assert_on_device(valid, "ptr decreases or lies outside the rows of the input")
        elif ptr.is_cpu:
            check_offsets(ptr, rows)
        self.ptr, self.count = ptr, ptr.shape[0] - 1
        after = torch.searchsorted(ptr, torch.arange(rows, device=ptr.device), right=True)
        self.index = torch.where(after == 0, self.count, after - 1)

    def total(self, x: Tensor) -> Tensor:
        """[N, F] -> [B, F]"""
        start = x.new_zeros((self.count + 1, x.shape[1]))
        if _needs_sorting(x):
            return start.index_put((self.index,), x, accumulate=True)[:-1]
        return start.scatter_add(0, self.index[:, None].expand_as(x), x)[:-1]

    def max_or_min(self, x: Tensor, name: str) -> Tensor:
        """[N, F] -> [B, F]: "max" or "min", with 0 for an empty segment."""
        index = self.index[:, None].expand_as(x)
        start = x.new_zeros((self.count + 1, x.shape[1]))
        return start.scatter_reduce(0, index, x, "a" + name, include_self=False)[:-1]

    def expand(self, values: Tensor) -> Tensor:
        """[B, F] -> [N, F]"""
        padded = torch.cat([values, values.new_zeros((1, values.shape[1]))])
        return padded[self.index] if _needs_sorting(values) else padded.index_select(0, self.index)


class IndexRows:
    """For a tracer: `count` groups, from the group of each row in any order."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.index, self.count = index.long(), count

    @property
    def ptr(self) -> Tensor:
        """The offsets that the groups would have if the rows were sorted."""
        ones = torch.ones_like(self.index)
        return torch.cat([ones.new_zeros(1), ones.new_zeros((self.count,)).scatter_add(0, self.index, ones).cumsum(0)])

    def total(self, x: Tensor) -> Tensor:
        return x.new_zeros((self.count, x.shape[1])).scatter_add(0, self.index[:, None].expand_as(x), x)

    def max_or_min(self, x: Tensor, name: str) -> Tensor:
        index = self.index[:, None].expand_as(x)
        # ONNX has no `include_self=False`, so each group starts from any one of its rows.
        return x.new_zeros((self.count, x.shape[1])).scatter(0, index, x).scatter_reduce(0, index, x, "a" + name)

    def expand(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.index)


class OffsetRows:
    """For a tracer: the segments `ptr`. Rows outside them all belong to a spare group that is dropped."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        self.ptr, self._groups = ptr, IndexRows(ptr_to_index(ptr, rows), ptr.shape[0])
        self.index = self._groups.index

    def total(self, x: Tensor) -> Tensor:
        return self._groups.total(x)[:-1]

    def max_or_min(self, x: Tensor, name: str) -> Tensor:
        return self._groups.max_or_min(x, name)[:-1]

    def expand(self, values: Tensor) -> Tensor:
        return self._groups.expand(torch.cat([values, values.new_zeros((1, values.shape[1]))]))
