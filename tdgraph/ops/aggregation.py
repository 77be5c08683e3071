"""`aggregate`, and the other ways in which a layer reduces its messages."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from tdgraph.internals.torch import is_transformed
from tdgraph.kernels.edges import EDGE, EQUAL, RECTIFIED, Gate
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, is_half, needs_grad
from tdgraph.ops.derived import derived_from
from tdgraph.ops.messages import checked_index, gspmm, gspmm_max_or_min
from tdgraph.ops.tracing import fx_leaf

REDUCTIONS = ("sum", "mean", "max", "min")


@fx_leaf
def aggregate(
    x: Tensor, edge_index: Tensor, reduce: str = "sum", weight: Tensor | None = None, size: int | None = None
) -> Tensor:
    """For each node, reduce `x[source] * weight` over its incoming edges, without a tensor of those messages.

    Args:
        x: [N, ...].
        edge_index: [2, E], sources and then targets, in any order.
        reduce: "sum", "mean", "max" or "min". A node without edges gets 0, and ties share the gradient.
        weight: [E], a factor for each message.
        size: the number of targets, N by default.

    Returns:
        [size, ...]. Integers give an int64 sum, a mean of the default floating dtype, and a maximum or minimum of their
        own dtype, or int64 with weights.

    Example:
        >>> import torch
        >>> from tdgraph.ops import aggregate
        >>> aggregate(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([[0, 2, 1], [1, 1, 0]]))
        tensor([2., 5., 0.])
    """
    reduce, index = "sum" if reduce == "add" else reduce, checked_index(edge_index)
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce is {reduce!r}; it must be one of {', '.join(REDUCTIONS)}")
    if not x.dim() or x.layout != torch.strided or x.is_nested:
        raise ValueError("x must be a dense tensor with a row for each node")
    if weight is not None and weight.shape not in ((index.shape[1],), (index.shape[1], 1)):
        raise ValueError(f"weight has the shape {list(weight.shape)}, but there are {index.shape[1]} edges")
    if any(tensor is not None and tensor.device != x.device for tensor in (index, weight)):
        raise ValueError(f"x is on {x.device}, and so must edge_index and weight be")
    size = x.shape[0] if size is None else int(size) if isinstance(size, Tensor) else size
    if size < 0:
        raise ValueError(f"size must not be negative, and is {size}")
    out = reduce_messages(x.reshape(x.shape[0], math.prod(x.shape[1:])), weight, index, 0, size, reduce)
    return out if x.dim() == 2 else out.reshape(size, *x.shape[1:])


def promoted(*tensors: Tensor) -> list[Tensor]:
    """In their common type, as autocast may leave them in several."""
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors]


def degrees(index: Tensor, end: int, size: int, dtype: torch.dtype) -> Tensor:
    """[size, 1]: how many edges each node is that end of, and at least 1."""

    def compute() -> Tensor:
        ones = index.new_ones((index.shape[1], 1), dtype=accumulator(dtype))
        return gspmm(ones, None, index, EDGE, end, size).clamp(min=1)

    return derived_from(index, ("degrees", end, size, dtype), (), compute)


def reduce_messages(x: Tensor, weight: Tensor | None, index: Tensor, source: int, size: int, reduce: str) -> Tensor:
    """`aggregate` of x [N, F], whose rows are at the end `source` of `index`."""
    if weight is not None:
        x, weight = promoted(x, weight.reshape(-1, 1))
        x = x.clone() if needs_grad(weight) else x  # the backward pass needs it, and the caller may write to it
    if not (x.is_floating_point() or x.is_complex()):
        if reduce == "mean":
            wide = x.to(torch.float32 if x.is_mps else torch.float64)
            return reduce_messages(wide, weight, index, source, size, reduce).to(torch.get_default_dtype())
        if reduce == "sum" or weight is not None:
            x, weight = x.long(), None if weight is None else weight.long()
    if reduce == "sum":
        return gspmm(x, weight, index, source, 1 - source, size)
    if is_half(x):
        return reduce_messages(x.float(), weight, index, source, size, reduce).to(x.dtype)
    if reduce == "mean":
        return gspmm(x, weight, index, source, 1 - source, size) / degrees(index, 1 - source, size, x.dtype)
    top = gspmm_max_or_min(x, weight, index, source, 1 - source, size, reduce)
    if x.dtype not in FLOATS or not (is_transformed() or needs_grad(x) or (weight is not None and needs_grad(weight))):
        return top
    x = x.clone()  # the backward pass needs it, and a residual may add to it in place
    gate = Gate(x.detach(), top, weight if weight is None else weight.detach(), EQUAL, source)
    ties = gspmm(torch.ones_like(x), None, index, source, 1 - source, size, gate).clamp(min=1)
    # The winning messages add nothing to `top`, and carry its gradient in equal shares.
    carrier = gspmm(x.nan_to_num(0, 0, 0), weight, index, source, 1 - source, size, gate)
    return top + (carrier - carrier.detach()) / ties


def reduce_relu_messages(x: Tensor, edge: Tensor, index: Tensor, source: int, size: int, reduce: str) -> Tensor:
    """[size, F]: the "sum" or "mean" of `relu(x[source] + edge)` over each node's edges, as in GINE.

    The backward pass reads `edge` [E, F], so nobody may write to it.
    """
    x, edge = promoted(x, edge)
    if reduce == "mean" and is_half(x):
        return reduce_relu_messages(x.float(), edge.float(), index, source, size, reduce).to(x.dtype)
    gate = Gate(x.detach().clone(), None, edge, RECTIFIED, source)  # a residual may add to `x` in place
    out = gspmm(x, None, index, source, 1 - source, size, gate)
    return out if reduce == "sum" else out / degrees(index, 1 - source, size, x.dtype)
