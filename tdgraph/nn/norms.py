"""Norms over the real rows alone. Each takes the function that it stands in for, and then that one's arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.utils import degree, scatter

from tdgraph.kernels.statistics import accumulator
from tdgraph.nn.masks import along, guarded, guarded_result, known_offsets, real_rows

GRAPH_NORMS = (pyg.GraphNorm, pyg.GraphSizeNorm, pyg.InstanceNorm, pyg.LayerNorm, pyg.MeanSubtractionNorm, pyg.PairNorm)


def _centred(x: Tensor, mask: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x` less its mean, with zeros for padding; that mean; the variance; and the number of values in each."""
    wide = torch.where(along(mask, x), x.to(accumulator(x.dtype)), 0)
    total = wide.sum(dims, keepdim=True)
    count = (mask.sum() * (x[0].numel() // total.numel())).clamp(min=1).to(wide.dtype)
    mean = total / count
    centred = torch.where(along(mask, x), wide - mean, 0)
    return centred, mean, centred.square().sum(dims, keepdim=True) / count, count


@torch.no_grad()
def _follow(running: Tensor | None, value: Tensor, momentum: float) -> None:
    if running is not None:
        running.lerp_(value.flatten().to(running.dtype), momentum)


def batch_norm(
    plain: Callable[..., Tensor], input: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None = None, bias: Tensor | None = None, training: bool = False, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if (mask := real_rows(input)) is None:
        return plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:  # not by `plain`, which under a tracer calls its own name again, and so this function
        given = guarded(input), weight, bias, running_mean, running_var
        return guarded_result(torch.batch_norm(*given, False, momentum, eps, torch.backends.cudnn.enabled))
    centred, mean, var, count = _centred(input, mask, [0, *range(2, input.dim())])
    _follow(running_mean, mean, momentum)
    _follow(running_var, var.detach() * (count / (count - 1).clamp(min=1)), momentum)
    scale = (var + eps).rsqrt()
    scale = scale if weight is None else scale * weight.view(scale.shape)
    out = centred * scale if bias is None else torch.addcmul(bias.view(scale.shape), centred, scale)
    return guarded_result(out.to(input.dtype))


def graph_norm(
    plain: Callable[..., Tensor], norm: Any, x: Tensor, batch: Tensor | None = None, *size: Any, **named: Any
) -> Tensor:
    """Padding is a graph of its own, so PyG's formula needs only a `batch` vector and the number of graphs."""
    if (mask := real_rows(x)) is None or getattr(norm, "mode", "graph") != "graph":
        return plain(norm, x, batch, *size, **named)
    count, ptr = next(iter([*size, *named.values()]), None), known_offsets(batch)
    if batch is None and isinstance(norm, pyg.LayerNorm):  # its `eps` then lies outside the root
        centred, _, var, _ = _centred(x, mask, list(range(x.dim())))
        out = (centred / (var.sqrt() + norm.eps)).to(x.dtype)
        return out if norm.weight is None or norm.bias is None else out * norm.weight + norm.bias
    if batch is None:
        batch, count = (~mask).long(), 2
    elif count is None and ptr is not None:
        count = ptr.shape[0] - 1
    if isinstance(norm, pyg.InstanceNorm) and norm.training and norm.track_running_stats:
        _track_instances(norm, x.detach(), batch, count, mask)
        norm = copy.copy(norm)
        vars(norm).update(running_mean=None, running_var=None)
    return plain(norm, x, batch, count)


def _track_instances(norm: Any, x: Tensor, batch: Tensor, count: int | None, mask: Tensor) -> None:
    """The running statistics of `InstanceNorm` are means over the real graphs."""
    sizes = degree(batch, count, x.dtype)[:, None]
    means = scatter(x, batch, 0, count, "mean")
    variances = scatter((x - means[batch]).square(), batch, 0, count) / (sizes - 1).clamp(min=1)
    is_real = torch.arange(len(sizes), device=x.device)[:, None] <= (batch * mask).max()
    for running, values in ((norm.running_mean, means), (norm.running_var, variances)):
        _follow(running, torch.where(is_real, values, 0).sum(0) / is_real.sum(), norm.momentum)
