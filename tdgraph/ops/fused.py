"""The forward and first backward pass of each operation on a back end's kernels, without autograd.

Values are floating [N, F] and per-segment results are [B, F].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_lazy
from tdgraph.kernels.stats import (
    CENTRE,
    DOT,
    MAX,
    MAX_TIES,
    MEAN,
    MIN,
    MIN_TIES,
    SUM,
    SUMEXP,
    VAR,
    Stats,
    accumulator,
)

# For each reduction: the statistics that its result needs, with its own first; those that its gradient needs.
NEEDS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "sum": ((SUM,), ()),
    "mean": ((MEAN,), ()),
    "max": ((MAX,), (MAX, MAX_TIES)),
    "min": ((MIN,), (MIN, MIN_TIES)),
    "var": ((VAR, CENTRE), (CENTRE,)),
    "std": ((VAR, CENTRE), (CENTRE, VAR)),
    "logsumexp": ((SUMEXP, MAX), (MAX, SUMEXP)),
}


@functools.cache
def kept_stats(names: tuple[str, ...]) -> tuple[int, ...]:
    """The statistics that the backward pass of `names` needs."""
    return tuple(sorted({stat for name in names for stat in NEEDS[name][1]}))


@functools.cache
def _wanted(names: tuple[str, ...], keep: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*keep, *(stat for name in names for stat in NEEDS[name][0])}))


def _backend(tensor: Tensor) -> Any:
    return kernels.load(kernels.backend_for(tensor), "segments")


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What a kernel may read through its address."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return (tensor.clone() if is_lazy(tensor) else tensor).contiguous()


def reduce(x: Tensor, ptr: Tensor, names: tuple[str, ...], for_backward: bool) -> list[Tensor]:
    """The result of each of `names`, followed by `kept_stats(names)` if `for_backward`."""
    keep = kept_stats(names) if for_backward else ()
    stats = _backend(x).reduce(_dense(x, x.dtype), ptr, _wanted(names, keep))
    results = []
    for name in names:
        stat = NEEDS[name][0][0]
        result = stats[stat]
        if name == "std":
            result = result.sqrt()
        elif name == "logsumexp":
            result = result.log().add_(stats[MAX].nan_to_num(0, 0, 0))
        elif stat in keep and result.dtype is x.dtype:
            result = result.clone()  # the caller may write to its result
        results.append(result if result.dtype is x.dtype else result.to(x.dtype))
    return results + [stats[stat] for stat in keep]


def reduce_backward(
    x: Tensor | None, ptr: Tensor, names: tuple[str, ...], kept: Sequence[Tensor], grads: Sequence[Tensor], rows: int
) -> Tensor:
    """The gradient of `x`, which sums and means do not need. `kept` is `kept_stats(names)`."""
    dtype, stats = grads[0].dtype, dict(zip(kept_stats(names), kept))
    terms: Stats = {}
    for name, grad in zip(names, grads):
        stat, grad = NEEDS[name][0][0], _dense(grad, accumulator(dtype))
        if name == "std":
            grad = (grad / (2 * stats[VAR].sqrt())).masked_fill_(stats[VAR] == 0, 0)
        terms[stat] = terms[stat] + grad if stat in terms else grad
    x = x if x is None else _dense(x, dtype)
    return _backend(ptr).spread(x, ptr, stats, terms, (rows, grads[0].shape[1]), dtype)


def softmax(x: Tensor, ptr: Tensor) -> Tensor:
    backend, x = _backend(x), _dense(x, x.dtype)
    stats = backend.reduce(x, ptr, (MAX, SUMEXP))
    return backend.spread(x, ptr, stats, {SUMEXP: torch.ones_like(stats[MAX])}, x.shape, x.dtype)


def softmax_backward(y: Tensor, ptr: Tensor, grad: Tensor) -> Tensor:
    backend, y, grad = _backend(y), _dense(y, y.dtype), _dense(grad, y.dtype)
    return backend.spread(y, ptr, {}, backend.reduce(y, ptr, (DOT,), grad), y.shape, y.dtype, grad)


def broadcast(values: Tensor, ptr: Tensor, rows: int) -> Tensor:
    return reduce_backward(None, ptr, ("sum",), (), (values,), rows)
