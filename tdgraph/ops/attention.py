"""`segment_attention`. A back end's module has `WIDEST`, the widest head that it takes, and two functions:

forward(q, k, v, ptr, seed, dropout, scale) -> the result
backward(grad, q, k, v, ptr, seed, dropout, scale) -> the gradients of q, k and v
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import assume, is_batched, is_traced, is_transformed, needs_plain_ops
from tdgraph.kernels import draws
from tdgraph.kernels.edges import EDGE
from tdgraph.kernels.statistics import accumulator, check_offsets
from tdgraph.ops.aggregation import promoted
from tdgraph.ops.checks import FLOATS, as_segments, formula_gradients
from tdgraph.ops.edge_softmax import edge_softmax
from tdgraph.ops.messages import dot, scatter
from tdgraph.ops.tracing import fx_leaf, owners


@fx_leaf
def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """`scaled_dot_product_attention` within each segment, with no padding.

    Args:
        q: [N, heads, width].
        k: the same shape.
        v: [N, heads, any width], as the result is. That has 0 in the rows outside `ptr[0]:ptr[-1]`.
        ptr: [B + 1].
        dropout: the probability of dropping a weight. Give 0 in evaluation.
        scale: the factor on the scores, `width ** -0.5` by default.

    >>> import torch
    >>> from tdgraph.ops import segment_attention
    >>> q, v = torch.zeros(3, 1, 1), torch.tensor([1.0, 3.0, 5.0]).view(3, 1, 1)
    >>> segment_attention(q, q, v, ptr=torch.tensor([0, 2, 3])).flatten()
    tensor([2., 2., 5.])
    """
    ptr, *_ = (as_segments(each, ptr)[1] for each in (q, k, v))
    if q.dim() != 3 or v.dim() != 3 or q.shape != k.shape or q.shape[:2] != v.shape[:2] or not q.shape[1]:
        raise ValueError(f"q, k and v must be [rows, heads, width], not {[list(each.shape) for each in (q, k, v)]}")
    if not all(each.dtype in FLOATS for each in (q, k, v)):
        raise TypeError(f"q, k and v must be floating, not {[each.dtype for each in (q, k, v)]}")
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number. For a learned one, multiply q by it.")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    q, k, v = promoted(q, k, v)
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and q.dtype is not torch.float64:
        q, k, v = (each.to(torch.get_autocast_dtype(q.device.type)) for each in (q, k, v))
    seed = torch.randint(draws.RANGE, (), device=q.device) if dropout else q.new_zeros((), dtype=torch.int64)
    call = q, k, v, ptr, seed, float(dropout), max(q.shape[2], 1) ** -0.5 if scale is None else float(scale)
    return _formula(*call) if needs_plain_ops() or is_transformed() else attention_op(*call)


def _formula(q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float) -> Tensor:
    """Message passing along an edge for each pair of rows. Their number is read on the host."""
    count, heads, dtype = q.shape[0], q.shape[1], v.dtype
    bounds = ptr.long() if ptr.is_cpu else ptr.long().clamp(0, count).cummax(0)[0]  # `owners` refuses bad ones there
    segment = owners(bounds, count)
    lengths = torch.cat([bounds.diff(), bounds.new_zeros(1)])[segment]
    query = torch.repeat_interleave(lengths)
    key = torch.arange(query.shape[0], device=q.device) + (bounds[segment] - lengths.cumsum(0) + lengths)[query]
    assume(query.shape[0] >= 0)
    index, shape = torch.stack([key, query]), v.shape
    q, k, v = (each.flatten(1).to(accumulator(dtype)) for each in (q, k, v))
    weights = edge_softmax({EDGE: dot(k, q, index, 0, 1, heads) * scale}, index, 1, count)
    if dropout:
        state = draws.mixed(draws.mixed(seed, torch.arange(heads, device=q.device)), query[:, None])
        weights = weights * (draws.mixed(state, key[:, None]) >= draws.threshold(dropout)) * draws.gain(dropout)
    return scatter(v, weights, index, 0, 1, count).view(shape).to(dtype)


def _kernel(q: Tensor, v: Tensor, ptr: Tensor) -> Any:
    kernel = kernels.kernel_for("attention", q)
    is_filled = q.numel() and v.numel() and len(ptr) > 1
    return kernel if kernel and is_filled and max(q.shape[2], v.shape[2]) <= kernel.WIDEST else None


@torch.library.custom_op("tdgraph::segment_attention", mutates_args=())
def attention_op(q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout_p: float, scale: float) -> Tensor:
    if ptr.is_cpu:
        check_offsets(ptr, len(q))
    kernel = _kernel(q, v, ptr)
    return (kernel.forward if kernel else _formula)(q, k, v, ptr, seed, dropout_p, scale)


@torch.library.custom_op("tdgraph::segment_attention_backward", mutates_args=())
def attention_backward_op(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout_p: float, scale: float
) -> list[Tensor]:
    if kernel := _kernel(q, v, ptr):
        return kernel.backward(grad, q, k, v, ptr, seed, dropout_p, scale)
    # Autograd is switched off within an operator, and `torch.func` is not.
    pull = torch.func.vjp(lambda q, k, v: _formula(q, k, v, ptr, seed, dropout_p, scale), q, k, v)[1]
    return [each.contiguous() for each in pull(grad)]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.numbers = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    given = *ctx.saved_tensors, *ctx.numbers
    if torch.is_grad_enabled() or is_transformed() or (not is_traced(grad) and is_batched(grad)):
        return *formula_gradients(lambda *own: _formula(*own, *given[3:]), given[:3], grad), *[None] * 4
    return *attention_backward_op(grad, *given), *[None] * 4


attention_op.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
attention_backward_op.register_fake(lambda grad, *given: [each.new_empty(each.shape) for each in given[:3]])
attention_op.register_autograd(_backward, setup_context=_save)
