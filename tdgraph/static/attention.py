"""`scaled_dot_product_attention` as one operator for every device.

torch chooses its kernel by the strides of the mask, which a recording would have to guard, and each kernel has its own
extra results.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tdgraph.internals import attention
from tdgraph.kernels.statistics import accumulator
from tdgraph.static.decompositions import is_symbolic


def scaled_dot_product_attention(
    twice: bool, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: Any = None, **rest: Any,
) -> Tensor:  # fmt: skip
    """A composite, as those of composites.py. What no kernel serves is recorded as torch's formula."""
    given = [query, key, value]
    if torch.is_autocast_enabled(query.device.type) and query.dtype is not torch.float64:
        given = [part.to(torch.get_autocast_dtype(query.device.type)) for part in given]
    is_learned = attn_mask is not None and attn_mask.requires_grad
    is_usual = not (
        twice or is_causal or is_learned or any(rest.values()) or is_symbolic(scale, query.shape[-1], value.shape[-1])
    )
    is_usual = is_usual and query.dim() in (3, 4) and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if not (is_usual and query.numel() > 0 and value.numel() > 0 and attention.has_kernel(given[0], value, dropout_p)):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **rest
            )
    if (bias := attn_mask) is not None:
        bias = torch.where(bias, 0.0, -math.inf) if bias.dtype is torch.bool else bias
        bias = bias.to(given[0].dtype)[(None,) * (4 - bias.dim())]
        bias = bias.expand(*bias.shape[:3], key.shape[-2])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    op = dropping_op if dropout_p else attention_op
    out = op(*[part[None] if query.dim() == 3 else part for part in given], bias, float(dropout_p), float(scale))[0]
    return out[0] if query.dim() == 3 else out


def _by_rows(tensor: Tensor) -> Tensor:
    """[B, H, rows, width], laid out as [B, rows, H, width], as the kernels give and take it."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    out, sums, seeds = attention.forward(_by_rows(query), _by_rows(key), _by_rows(value), bias, dropout, scale)
    return _by_rows(out), sums.contiguous(), seeds


def _like(tensor: Tensor, width: int) -> Tensor:
    return tensor.new_empty((tensor.shape[0], tensor.shape[2], tensor.shape[1], width)).transpose(1, 2)


def _shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums = query.new_empty(query.shape[:3], dtype=accumulator(query.dtype))
    return _like(query, value.shape[3]), sums, query.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("tdgraph::dense_attention_backward", mutates_args=())
def backward_op(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, out: Tensor, sums: Tensor,
    seeds: Tensor, dropout: float, scale: float,
) -> list[Tensor]:  # fmt: skip
    grad, query, key, value, out = map(_by_rows, (grad, query, key, value, out))
    return list(map(_by_rows, attention.backward(grad, query, key, value, bias, out, sums, seeds, dropout, scale)))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.numbers = inputs[4:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *backward_op(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None


attention_op = torch.library.custom_op("tdgraph::dense_attention", _forward, mutates_args=())
dropping_op = torch.library.custom_op(
    "tdgraph::dense_attention_with_dropout", _forward, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
for _op in (attention_op, dropping_op):
    _op.register_fake(_shapes)
    _op.register_autograd(_backward, setup_context=_save)
backward_op.register_fake(lambda grad, *given: [_like(part, part.shape[3]) for part in given[:3]])
