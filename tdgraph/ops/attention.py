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
from tdgraph.ops.messages import gather, gsddmm, gspmm
from tdgraph.ops.tracing import fx_leaf, ptr_to_index


@fx_leaf
def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """`scaled_dot_product_attention` within each segment, with no padding, in memory that grows with N.

    Second derivatives, and heads wider than 128 on a GPU, keep a weight for each pair of rows in a segment;
    `torch.func`, export and the torch back end keep a whole row for each pair. All of those wait for the GPU. Offsets
    are checked as in the other segment operations.

    Args:
        q: [N, heads, width].
        k: [N, heads, width].
        v: [N, heads, value_width].
        ptr: [B + 1].
        dropout: the probability of dropping a weight. Give 0 in evaluation.
        scale: the factor on the scores, `width ** -0.5` by default.

    Returns:
        [N, heads, value_width], with 0 in the rows outside `ptr[0]:ptr[-1]`.

    Example:
        >>> import torch
        >>> from tdgraph.ops import segment_attention
        >>> q, v = torch.zeros(3, 1, 1), torch.tensor([1.0, 3.0, 5.0]).view(3, 1, 1)
        >>> segment_attention(q, q, v, ptr=torch.tensor([0, 2, 3])).flatten()
        tensor([2., 2., 5.])
    """
    ptr, *_ = (as_segments(tensor, ptr)[1] for tensor in (q, k, v))
    if q.dim() != 3 or v.dim() != 3 or q.shape != k.shape or q.shape[:2] != v.shape[:2] or not q.shape[1]:
        raise ValueError(f"q, k and v must be [rows, heads, width], not {[list(tensor.shape) for tensor in (q, k, v)]}")
    if not all(tensor.dtype in FLOATS for tensor in (q, k, v)):
        raise TypeError(f"q, k and v must be floating, not {[tensor.dtype for tensor in (q, k, v)]}")
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number. For a learned one, multiply q by it.")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    q, k, v = promoted(q, k, v)
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and q.dtype is not torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    seed = torch.randint(draws.RANGE, (), device=q.device) if dropout else q.new_zeros((), dtype=torch.int64)
    call = q, k, v, ptr, seed, float(dropout), max(q.shape[2], 1) ** -0.5 if scale is None else float(scale)
    return _formula(*call) if needs_plain_ops() or is_transformed() else attention_op(*call)


def _pairs(ptr: Tensor, count: int) -> Tensor:
    """[2, E]: a key and a query for each pair of rows within a segment. Their number is read on the host."""
    # On the CPU, `ptr_to_index` refuses bad offsets.
    bounds = ptr.long() if ptr.is_cpu else ptr.long().clamp(0, count).cummax(0)[0]
    segment = ptr_to_index(bounds, count)
    lengths = torch.cat([bounds.diff(), bounds.new_zeros(1)])[segment]
    query = torch.repeat_interleave(lengths)
    key = torch.arange(query.shape[0], device=ptr.device) + (bounds[segment] - lengths.cumsum(0) + lengths)[query]
    assume(query.shape[0] >= 0)
    return torch.stack([key, query])


def _dropped(values: Tensor, index: Tensor, seed: Tensor, dropout: float) -> Tensor:
    """values: [E, heads], after the dropout that `seed` stands for."""
    if not dropout:
        return values
    state = draws.mixed(draws.mixed(seed, torch.arange(values.shape[1], device=values.device)), index[1, :, None])
    return values * (draws.mixed(state, index[0, :, None]) >= draws.threshold(dropout)) * draws.gain(dropout)


def _formula(q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float) -> Tensor:
    """Message passing along an edge for each pair of rows."""
    count, heads, dtype, shape, index = q.shape[0], q.shape[1], v.dtype, v.shape, _pairs(ptr, q.shape[0])
    q, k, v = (rows.flatten(1).to(accumulator(dtype)) for rows in (q, k, v))
    weights = edge_softmax({EDGE: gsddmm(k, q, index, 0, 1, heads) * scale}, index, 1, count)
    return gspmm(v, _dropped(weights, index, seed, dropout), index, 0, 1, count).view(shape).to(dtype)


def _formula_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float
) -> list[Tensor]:
    """Written out, since autograd is off within an operator, and `torch.func` fails there under a dispatch mode."""
    count, heads, inputs, index = q.shape[0], q.shape[1], (q, k, v), _pairs(ptr, q.shape[0])
    grad, q, k, v = (rows.flatten(1).to(accumulator(rows.dtype)) for rows in (grad, q, k, v))
    weights = edge_softmax({EDGE: gsddmm(k, q, index, 0, 1, heads) * scale}, index, 1, count)
    kept = _dropped(weights, index, seed, dropout)
    shares = kept * gsddmm(v, grad, index, 0, 1, heads)
    to_scores = (shares - weights * gather(gspmm(shares, None, index, EDGE, 1, count), index, 1)) * scale
    to_q, to_k = gspmm(k, to_scores, index, 0, 1, count), gspmm(q, to_scores, index, 1, 0, count)
    to_v = gspmm(grad, kept, index, 1, 0, count)
    return [found.view(like.shape).to(like.dtype) for found, like in zip((to_q, to_k, to_v), inputs)]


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
    kernel = _kernel(q, v, ptr)
    return (kernel.backward if kernel else _formula_backward)(grad, q, k, v, ptr, seed, dropout_p, scale)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.numbers = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    given = *ctx.saved_tensors, *ctx.numbers
    if torch.is_grad_enabled() or is_transformed() or (not is_traced(grad) and is_batched(grad)):
        return *formula_gradients(lambda *qkv: _formula(*qkv, *given[3:]), given[:3], grad), *[None] * 4
    return *attention_backward_op(grad, *given), *[None] * 4


attention_op.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
attention_backward_op.register_fake(lambda grad, *given: [tensor.new_empty(tensor.shape) for tensor in given[:3]])
attention_op.register_autograd(_backward, setup_context=_save)
