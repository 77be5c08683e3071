"""The short way for an ordinary eager call on the CPU, where Python's share of the time is large."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_batched, is_plain_eager
from tdgraph.ops import autograd

_NAMES = ("sum", "mean", "max", "min", "softmax")
_TYPES = (torch.float32, torch.float64)


def attempt(x: Any, ptr: Any, name: Any) -> Tensor | None:
    """The result of a reduction or of "softmax", or None unless all is as numba_whole.py needs it."""
    if not (
        is_plain_eager(x)
        and type(ptr) is Tensor
        and name in _NAMES
        and x.is_cpu
        and ptr.is_cpu
        and x.dtype in _TYPES
        and ptr.dtype is torch.int64
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim == 2
        and ptr.stride() == (1,)
        and ptr.shape[0]
        and kernels.forced_backend() in ("", "numba")
    ):
        return None
    whole = kernels.load("numba", "whole")
    if not whole.suits(ptr, *x.shape):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return _apply(x.contiguous(), ptr, (whole.run, name, x.shape[0]))
    return whole.run(name, ptr, x.shape[0], x.contiguous())


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor, call: Any) -> Tensor:
        ctx.call = run, name, rows = call
        result = run(name, ptr, rows, x)
        if name in ("max", "min"):
            ctx.save_for_backward(ptr, x, result.clone())  # the caller may write to its result
        else:
            ctx.save_for_backward(ptr, result if name == "softmax" else None, None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (run, name, rows), (ptr, x, extremes) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain_eager(grad) or is_batched(grad):
            return autograd.gradient(name, x, ptr, grad, rows), None, None
        # A hook for saved tensors may give them back with other strides.
        x, extremes = x if x is None else x.contiguous(), extremes if extremes is None else extremes.contiguous()
        return run(name, ptr.contiguous(), rows, x, grad.contiguous(), extremes), None, None


_apply = bare_apply(_Whole)
