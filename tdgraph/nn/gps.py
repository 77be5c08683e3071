"""`GPSConv`, whose attention needs no dense batch."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg

from tdgraph.internals.torch import has_hooks
from tdgraph.nn.masks import known_offsets, one_segment
from tdgraph.nn.message_passing import is_dense
from tdgraph.ops.attention import segment_attention
from tdgraph.ops.grouping import batch_to_ptr_without_sync


def _offsets(batch: Tensor | None, x: Tensor) -> Tensor:
    """The offsets of the graphs among the rows of `x`, perhaps with empty segments after them."""
    if batch is None:
        return one_segment(x)
    if batch.shape != x.shape[:1]:
        raise ValueError(f"'batch' has the shape {list(batch.shape)}, but there are {x.shape[0]} nodes")
    if (known := known_offsets(batch)) is not None:
        return known.minimum(one_segment(x)[1])
    return batch_to_ptr_without_sync(batch)


class GPSConv(pyg.GPSConv):
    """PyG's `GPSConv`, fused. It attends by `ops.segment_attention`, with no dense batch. `batch` must be sorted.

    Example:
        >>> import torch
        >>> from tdgraph.nn import GPSConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GPSConv(4, conv=None, heads=2)(x, edge_index, batch=torch.tensor([0, 0, 0])).shape
        torch.Size([3, 4])
    """

    _plain = pyg.GPSConv

    def _why_not_fused(self) -> str:
        attention = self.attn
        if type(attention) is not torch.nn.MultiheadAttention:
            return f"its attention is {type(attention).__name__}"
        if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
            return "its attention has kdim, vdim, add_bias_kv or add_zero_attn"
        return "its attention has hooks" if has_hooks(attention) or "forward" in vars(attention) else ""

    def forward(self, x: Tensor, edge_index: Any, batch: Tensor | None = None, **kwargs: Any) -> Tensor:
        if self._why_not_fused() or not is_dense(x, x, -1, -1):
            return super().forward(x, edge_index, batch, **kwargs)

        def normed(norm: Any, values: Tensor) -> Tensor:
            return values if norm is None else norm(values, batch=batch) if self.norm_with_batch else norm(values)

        def branch(norm: Any, change: Tensor) -> Tensor:
            return normed(norm, x + F.dropout(change, self.dropout, self.training))

        near = None if self.conv is None else branch(self.norm1, self.conv(x, edge_index, **kwargs))
        out = branch(self.norm2, self._attend(x, _offsets(batch, x)))
        out = out if near is None else near + out
        return normed(self.norm3, out + self.mlp(out))

    def _attend(self, x: Tensor, ptr: Tensor) -> Tensor:
        attention, x = self.attn, x.clone()  # the backward pass needs it, and a residual may add to it in place
        biases = [None] * 3 if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)
        parts = (F.linear(x, *weight_and_bias) for weight_and_bias in zip(attention.in_proj_weight.chunk(3), biases))
        q, k, v = (part.unflatten(1, (attention.num_heads, attention.head_dim)) for part in parts)
        out = segment_attention(q, k, v, ptr, attention.dropout if attention.training else 0.0).flatten(1)
        return F.linear(out, attention.out_proj.weight, attention.out_proj.bias)  # as in torch, no hook of it runs
