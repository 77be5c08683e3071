"""Segment sums, extremes and their inverse in plain torch: the reference, for any device and any type."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.internals.torch import assert_on_device, is_traced
from tdgraph.kernels.stats import check_offsets


def _needs_sorting(x: Tensor) -> bool:
    """Whether `scatter_add` and the gradient of `index_select` would round differently from run to run.

    On CUDA they use atomics, while `index_put` and the gradient of indexing sort. On the CPU it is the reverse.
    """
    return x.is_cuda and x.is_floating_point()


class Rows:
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

    def extreme(self, x: Tensor, name: str) -> Tensor:
        """[N, F] -> [B, F]: "max" or "min", with 0 for an empty segment."""
        index = self.index[:, None].expand_as(x)
        start = x.new_zeros((self.count + 1, x.shape[1]))
        return start.scatter_reduce(0, index, x, "a" + name, include_self=False)[:-1]

    def expand(self, values: Tensor) -> Tensor:
        """[B, F] -> [N, F]"""
        padded = torch.cat([values, values.new_zeros((1, values.shape[1]))])
        return padded[self.index] if _needs_sorting(values) else padded.index_select(0, self.index)
