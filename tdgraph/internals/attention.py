"""torch's attention kernels that keep no matrix of scores, behind one signature for the CPU and CUDA."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_seed_is_on_host = False  # as CUDA's kernel gives it while no graph is captured, and then takes it back


def has_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    widths = query.shape[-1], value.shape[-1]
    if query.is_cpu:
        return not dropout and widths[0] == widths[1]
    is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
    is_known = query.dtype in (torch.float32, torch.float16, torch.bfloat16) and torch.version.hip is None
    return query.is_cuda and is_aligned and is_known and torch.backends.cuda.mem_efficient_sdp_enabled()


def _aligned(bias: Tensor | None, query: Tensor) -> Tensor | None:
    """CUDA's kernel needs each row of the bias to start at a multiple of 16."""
    if bias is None:
        return None
    keys = bias.shape[-1]
    return torch.nn.functional.pad(bias, (0, -keys % 16)).contiguous()[..., :keys].expand(*query.shape[:3], keys)


def _moved(seeds: Tensor, device: torch.device) -> Tensor:
    """Within a capture the seed stays on the device, so a wait here is no sign that a capture would fail."""
    if seeds.is_meta or torch.cuda.is_current_stream_capturing():
        return seeds
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(0)
    seeds = seeds.to(device)
    torch.cuda.set_sync_debug_mode(mode)
    return seeds


def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scale: float) -> Any:
    """For [B, H, rows, width]: the result, the [B, H, rows] logarithms of the softmax's sums, and two seeds."""
    global _seed_is_on_host
    seeds = query.new_empty(2, dtype=torch.int64)
    if query.is_cpu:
        return *aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=scale), seeds
    out, sums, *drawn = aten._scaled_dot_product_efficient_attention(
        query, key, value, _aligned(bias, query), True, dropout, scale=scale
    )
    if dropout:
        _seed_is_on_host |= drawn[0].is_cpu
        seeds = _moved(torch.stack(drawn), query.device)
    return out, sums[..., : query.shape[2]], seeds


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, out: Tensor, sums: Tensor,
    seeds: Tensor, dropout: float, scale: float,
) -> Any:  # fmt: skip
    """The gradients of the query, the key and the value."""
    if query.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, sums, 0.0, False, attn_mask=bias, scale=scale
        )
    sums = torch.nn.functional.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)
    seed, offset = _moved(seeds, torch.device("cpu")) if dropout and _seed_is_on_host else seeds
    return aten._scaled_dot_product_efficient_attention_backward(
        grad,
        query,
        key,
        value,
        _aligned(bias, query),
        out,
        sums,
        seed,
        offset,
        dropout,
        [True] * 3 + [False],
        scale=scale,
    )[:3]
