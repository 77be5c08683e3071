"""PyG's convolutions, with the same arguments, `state_dict` and results, and with no tensor of messages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch_geometric import nn as pyg

from tdgraph import kernels
from tdgraph.internals.torch import is_plain_eager, is_transformed
from tdgraph.kernels.edges import EDGE
from tdgraph.kernels.statistics import accumulator
from tdgraph.nn.message_passing import FusedMessagePassing, MessageGraph, add_bias, is_dense, private_index
from tdgraph.ops.aggregation import REDUCTIONS, promoted, reduce_messages, reduce_relu_messages
from tdgraph.ops.derived import derived_from
from tdgraph.ops.messages import gather, gspmm, gspmm_with_loops


def _source_features(x: Any) -> Tensor:
    return x[0] if isinstance(x, (tuple, list)) else x


def _aggregate(
    layer: Any, edge_index: Any, size: Any, x: Any = None, edge_weight: Any = None, **_: Any
) -> Tensor | None:
    """`propagate` for a message that is the source's row, perhaps times the edge's weight."""
    if (graph := layer._message_graph(edge_index, x, size)) is None or not is_dense(
        x := _source_features(x), x, -1, -1
    ):
        return None
    count = graph.index.shape[1]
    if edge_weight is not None and not (is_dense(edge_weight, x, count) or is_dense(edge_weight, x, count, 1)):
        return None
    return reduce_messages(x, edge_weight, graph.index, graph.source, graph.size, layer._reduction())


class GINConv(FusedMessagePassing, pyg.GINConv):
    """PyG's `GINConv`, fused. It fuses the aggregations "sum", "mean", "max" and "min".

    Example:
        >>> import torch
        >>> from tdgraph.nn import GINConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GINConv(torch.nn.Linear(4, 8))(x, edge_index).shape
        torch.Size([3, 8])
    """

    _reductions = REDUCTIONS

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        is_sum = is_dense(x, x, -1, -1) and self._reduction() == "sum" and self.eps.numel() == 1
        if (graph := self._message_graph(edge_index, x, size) if is_sum else None) is None:
            return super().forward(x, edge_index, size)
        x, loops = promoted(x, (1 + self.eps).view(1, 1))
        return self.nn(gspmm_with_loops(x, None, loops, graph.index, graph.source))

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        return _aggregate(self, edge_index, size, kwargs.get("x"))


class SAGEConv(FusedMessagePassing, pyg.SAGEConv):
    """PyG's `SAGEConv`, fused. It fuses the aggregations "sum", "mean", "max" and "min".

    Example:
        >>> import torch
        >>> from tdgraph.nn import SAGEConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> SAGEConv(4, 8)(x, edge_index).shape
        torch.Size([3, 8])
    """

    _reductions = REDUCTIONS

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        return _aggregate(self, edge_index, size, kwargs.get("x"))


class GraphConv(FusedMessagePassing, pyg.GraphConv):
    """PyG's `GraphConv`, fused. It fuses the aggregations "sum", "mean", "max" and "min".

    Example:
        >>> import torch
        >>> from tdgraph.nn import GraphConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GraphConv(4, 8)(x, edge_index).shape
        torch.Size([3, 8])
    """

    _reductions, _propagate = REDUCTIONS, _aggregate


class GINEConv(FusedMessagePassing, pyg.GINEConv):
    """PyG's `GINEConv`, fused. It fuses the aggregations "sum" and "mean".

    Example:
        >>> import torch
        >>> from tdgraph.nn import GINEConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GINEConv(torch.nn.Linear(4, 8))(x, edge_index, edge_attr=torch.randn(2, 4)).shape
        torch.Size([3, 8])
    """

    _reductions = ("sum", "mean")

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        x: Any = kwargs.get("x")
        edge: Any = kwargs.get("edge_attr")
        if (graph := self._message_graph(edge_index, x, size)) is None or not is_dense(
            x := _source_features(x), x, -1, -1
        ):
            return None
        if not is_dense(edge, x, graph.index.shape[1], x.shape[1] if self.lin is None else -1):
            return None
        if self.lin is not None:
            edge = self.lin(edge)
        elif torch.is_grad_enabled() and (x.requires_grad or edge.requires_grad):
            edge = edge.clone()  # the backward pass needs it, and PyG lets the caller write to it
        if not is_dense(edge, x, -1, x.shape[1]):
            return None
        return reduce_relu_messages(x, edge, graph.index, graph.source, graph.size, self._reduction())


class GCNConv(FusedMessagePassing, pyg.GCNConv):
    """PyG's `GCNConv`, fused. The layers of a model share the normalization of one `edge_index`.

    Example:
        >>> import torch
        >>> from tdgraph.nn import GCNConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GCNConv(4, 8)(x, edge_index).shape
        torch.Size([3, 8])
    """

    _reductions, _propagate = REDUCTIONS, _aggregate

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        normalizes = self.normalize and not self.cached and self._reduction() == "sum"
        graph = self._message_graph(edge_index, x) if normalizes and isinstance(x, Tensor) and x.dim() == 2 else None
        if graph is None or not (edge_weight is None or is_dense(edge_weight, x, graph.index.shape[1])):
            return super().forward(x, edge_index, edge_weight)
        if self.add_self_loops:
            graph = graph._replace(index=private_index(graph.index))

        def compute() -> Tensor:
            return self._norm(graph, edge_weight, x.dtype)

        is_learned = edge_weight is not None and (edge_weight.requires_grad or isinstance(edge_weight, Parameter))
        if is_learned or (edge_weight is not None and is_transformed()):
            norm = compute()
        else:
            name = "gcn", graph.source, graph.size, self.add_self_loops, self.improved, x.dtype, edge_weight is None
            norm = derived_from(graph.index, name, [] if edge_weight is None else [edge_weight], compute)
        (x, norm), count = promoted(self.lin(x), norm), graph.index.shape[1]
        if self.add_self_loops:
            return add_bias(gspmm_with_loops(x, norm[:count], norm[count:], graph.index, graph.source), self.bias)
        return add_bias(gspmm(x, norm, graph.index, graph.source, graph.target, graph.size), self.bias)

    def _norm(self, graph: MessageGraph, given: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[E, 1], followed by a row for each node's loop if there are loops.

        As in PyG, an existing loop keeps its weight, and `improved` needs given weights. PyG removes the existing
        loops, which gives a shape that depends on the data. Here all loops of a node share the weight of the new one,
        since a weight of 0 would turn an infinite feature into NaN.
        """
        dtype, index, count = dtype if given is None else given.dtype, graph.index, graph.index.shape[1]
        kernel = given is None and self.add_self_loops and kernels.eager_kernel("gcn_norm", index)
        if kernel and (norm := kernel.with_loops(index, graph.target, graph.size, dtype)) is not None:
            return norm
        weight = index.new_ones(count, dtype=accumulator(dtype)) if given is None else given.to(accumulator(dtype))
        loops: Any = float(self.add_self_loops)
        if self.add_self_loops:
            is_old = index[0] == index[1]
            if given is not None:
                numbers = torch.where(is_old, torch.arange(count, device=index.device), -1)
                nodes = index[0].clamp(0, max(graph.size - 1, 0))  # the kernels report one that is outside
                last = numbers.new_full((graph.size,), -1).scatter_reduce(0, nodes, numbers, "amax")
                loops = torch.nn.functional.pad(weight, (1, 0), value=1 + bool(self.improved))[last + 1, None]
            weight = weight.masked_fill(is_old, 0)
        scale = (gspmm(weight[:, None], None, index, EDGE, graph.target, graph.size) + loops).rsqrt()
        scale = scale.masked_fill(scale == torch.inf, 0)
        norm = gather(scale, index, 0) * weight[:, None] * gather(scale, index, 1)
        if not self.add_self_loops:
            return norm.to(dtype)
        loops = scale * loops * scale
        if not (index.is_cpu and is_plain_eager(index)) or is_old.any():
            loops = loops / (gspmm(is_old[:, None].to(norm.dtype), None, index, EDGE, 0, graph.size) + 1)
            norm = torch.where(is_old[:, None], gather(loops, index, 0), norm)
        return torch.cat([norm, loops]).to(dtype)
