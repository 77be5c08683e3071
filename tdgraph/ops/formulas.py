"""Every reduction in terms of a segment sum and its inverse, so that autograd gives derivatives of any order.

On plain torch this is the reference. On a back end's kernels it serves `create_graph=True`.
"""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor


class Rows(Protocol):
    """Segments of [N, F] values. `total` and `expand` are differentiable; `extreme` need not be."""

    @property
    def ptr(self) -> Tensor: ...
    def total(self, x: Tensor) -> Tensor: ...
    def extreme(self, x: Tensor, name: str) -> Tensor: ...
    def expand(self, values: Tensor) -> Tensor: ...


def reduce(x: Tensor, rows: Rows, name: str) -> Tensor:
    """x: [N, F] -> [B, F]"""
    if name == "sum":
        return rows.total(x)
    if name in ("max", "min"):
        return _extreme(_inside(x, rows), rows, name) if x.is_floating_point() else rows.extreme(x, name)
    if name == "mean":
        return rows.total(x) / _lengths(rows).clamp(min=1)
    x = _inside(x, rows)
    if name == "logsumexp":
        top, weights = _exponentials(x, rows)
        return top + (rows.total(weights) + (_lengths(rows) == 0)).log()
    x = x - rows.expand(rows.extreme(x.detach(), "max"))  # exact for values that lie close together
    var = reduce((x - rows.expand(reduce(x, rows, "mean"))).square(), rows, "mean")
    if name == "var":
        return var
    flat = var == 0  # the root has no slope there; like torch.std, take 0
    return var.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)


def softmax(x: Tensor, rows: Rows) -> Tensor:
    """x: [N, F] -> [N, F]"""
    weights = _exponentials(_inside(x, rows), rows)[1]
    return weights * rows.expand(1 / (rows.total(weights) + (_lengths(rows) == 0)))


def _lengths(rows: Rows) -> Tensor:
    ptr = rows.ptr
    return (ptr[1:] - ptr[:-1])[:, None]  # `diff` has no form in ONNX


def _inside(x: Tensor, rows: Rows) -> Tensor:
    """`x` with 0 outside the segments, so that a NaN there reaches no gradient."""
    ptr, row = rows.ptr, torch.arange(x.shape[0], device=x.device)[:, None]
    return torch.where((row >= ptr[0]) & (row < ptr[-1]), x, 0)


def _extreme(x: Tensor, rows: Rows, name: str) -> Tensor:
    fixed = x.detach()
    value = rows.extreme(fixed, name)
    hits = (fixed == rows.expand(value)) | fixed.isnan()
    # Adds nothing to `value`, and carries the gradient to the tied rows in equal shares.
    carrier = torch.where(hits, x - fixed.nan_to_num(0, 0, 0), 0)
    return value + rows.total(carrier) / rows.total(hits.to(x.dtype)).clamp(min=1)


def _exponentials(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    top = rows.extreme(x.detach(), "max").nan_to_num(0, 0, 0)
    return top, (x - rows.expand(top)).exp()
