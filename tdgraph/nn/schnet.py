"""What `fuse` makes of the parts of PyG's `SchNet`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.models import schnet

from tdgraph.nn.message_passing import FusedMessagePassing, is_dense
from tdgraph.ops.aggregation import promoted
from tdgraph.ops.messages import gspmm

NEGLIGIBLE = 1e-20  # beside a Gaussian's peak of 1


class CFConv(FusedMessagePassing, schnet.CFConv):
    """SchNet's convolution, fused."""

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        x: Any = kwargs.get("x")
        filters: Any = kwargs.get("W")
        if not is_dense(x, x, -1, -1) or (graph := self._message_graph(edge_index, x, size)) is None:
            return None
        if not (x.shape[1] and is_dense(filters, x, graph.index.shape[1], x.shape[1])):
            return None
        x, filters = promoted(x, filters)
        return gspmm(x, filters, graph.index, graph.source, graph.target, graph.size)


class GaussianSmearing(schnet.GaussianSmearing):
    """Its far tails are zero. They would give subnormal numbers, on which a CPU's matmul is many times as slow."""

    _plain = schnet.GaussianSmearing

    def forward(self, dist: Tensor) -> Tensor:
        out = super().forward(dist)
        return F.hardshrink(out, NEGLIGIBLE) if out.is_cpu and out.dtype is torch.float32 else out
