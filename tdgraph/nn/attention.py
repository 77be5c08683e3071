"""PyG's attention layers, fused. Of each edge they keep only its weights, one for each head."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric import utils

from tdgraph.internals.pyg import set_attention_weights
from tdgraph.kernels.edges import EDGE, POSITIVE, Gate
from tdgraph.nn.message_passing import FusedMessagePassing, MessageGraph, add_bias, is_dense, private_index
from tdgraph.ops.aggregation import promoted
from tdgraph.ops.checks import widened
from tdgraph.ops.derived import derived_from
from tdgraph.ops.edge_softmax import edge_softmax
from tdgraph.ops.head_scores import head_scores
from tdgraph.ops.messages import gsddmm, gspmm


def _weighted_sum(values: Tensor, weights: Tensor, graph: MessageGraph, source: int) -> Tensor:
    values, weights = promoted(values, weights)
    return gspmm(values, weights, graph.index, source, graph.target, graph.size)


def _attention_graph(layer: Any, x: Any, edge_index: Any, edge: Any) -> tuple[MessageGraph, list[Tensor]] | None:
    """For GAT and GATv2: the graph, and the features at both its ends."""
    pair = list(x) if isinstance(x, (tuple, list)) else [x, x]
    graph = layer._message_graph(edge_index, x) if all(isinstance(rows, Tensor) for rows in pair) else None
    if graph is None or not all(is_dense(rows, graph.index, -1, -1) for rows in pair):
        return None
    if edge is None:
        return graph, pair
    count, fill = graph.index.shape[1], layer.fill_value
    is_known = not (layer.add_self_loops and isinstance(fill, str)) or fill in ("mean", "add", "sum")
    fits = is_dense(edge, pair[0], count) or is_dense(edge, pair[0], count, -1)
    return (graph, pair) if is_known and fits and layer.lin_edge is not None else None


def _with_self_loops(
    layer: Any, graph: MessageGraph, pair: list[Tensor], edge: Tensor | None
) -> tuple[MessageGraph, int, Tensor | None]:
    """The graph with the layer's loops, the number of edges before those, and the edges' projected features.

    PyG removes the existing loops, which gives a shape that depends on the data. Here they get no weight,
    and zeros for their features, since a NaN there would still reach the result and the gradients.
    """
    edge = edge[:, None] if edge is not None and edge.dim() == 1 else edge
    if not layer.add_self_loops:
        return graph, 0, edge if edge is None else layer.lin_edge(edge)
    count, fill = min(pair[0].shape[0], pair[1].shape[0]), 1.0 if layer.fill_value is None else layer.fill_value

    def extend() -> Tensor:
        return torch.cat([graph.index, torch.arange(count, device=graph.index.device).expand(2, -1)], 1)

    index = derived_from(graph.index, ("with loops", count), (), extend)
    if edge is not None:
        stays = (graph.index[0] != graph.index[1])[:, None]
        edge = torch.where(stays, edge, 0)
        if isinstance(fill, str):  # PyG groups by the second row in both flows
            given, size = private_index(graph.index) if edge.requires_grad else graph.index, pair[graph.target].shape[0]
            loops = gspmm(widened(edge), None, given, EDGE, 1, size)[:count]
            if fill == "mean":
                loops = loops / gspmm(stays.to(loops.dtype), None, given, EDGE, 1, size)[:count].clamp(min=1)
            loops = loops.to(edge.dtype)
        elif isinstance(fill, Tensor):
            loops = fill.to(edge).expand(count, edge.shape[1])
        else:
            loops = edge.new_full((count, edge.shape[1]), fill)
        edge = layer.lin_edge(torch.cat([edge, loops]))
    return MessageGraph(index, graph.source, graph.size), graph.index.shape[1], edge


def _for_plain_path(layer: Any, x: Any, edge_index: Any, edge: Any, size: Any = None) -> Any:
    """`layer`, or a view of it whose `fill_value` holds the features of the loops.

    PyG reduces those into a row for each loop, which fails if one side of a pair has more nodes than that.
    """
    if not (layer.add_self_loops and isinstance(layer.fill_value, str) and isinstance(x, (tuple, list))):
        return layer
    sizes = size or [rows.shape[0] for rows in x if rows is not None]
    if edge is None or not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided or len(set(sizes)) < 2:
        return layer
    edge_index, edge = utils.remove_self_loops(edge_index, edge)
    loops = utils.scatter(edge, edge_index[1], 0, max(sizes), layer.fill_value)[: min(sizes)]
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), fill_value=loops)
    return view


def _attend(layer: Any, weights: Tensor, values: Tensor, graph: MessageGraph, residual: Tensor | None) -> Tensor:
    """From the edges' weights to the layer's result."""
    out = _weighted_sum(values, F.dropout(weights, layer.dropout, layer.training), graph, graph.source)
    out = out if layer.concat else out.unflatten(1, (layer.heads, layer.out_channels)).mean(1)
    out = out if residual is None else out + residual
    return add_bias(out, layer.bias)


class GATConv(FusedMessagePassing, pyg.GATConv):
    """PyG's `GATConv`, fused. Of each edge it keeps only the attention weights, one for each head.

    Example:
        >>> import torch
        >>> from tdgraph.nn import GATConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GATConv(4, 4, heads=2)(x, edge_index).shape
        torch.Size([3, 8])
    """

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None
    ) -> Any:
        found = _attention_graph(self, x, edge_index, edge_attr) if return_attention_weights is None else None
        if found is None or (size is not None and tuple(size) != tuple(rows.shape[0] for rows in found[1])):
            layer = _for_plain_path(self, x, edge_index, edge_attr, size)
            return super(GATConv, layer).forward(x, edge_index, edge_attr, size, return_attention_weights)
        graph, pair = found
        residual = None if self.res is None else self.res(pair[1])  # first, as lazy weights are drawn in PyG's order
        if self.lin is not None and pair[0] is pair[1]:
            hidden = [self.lin(pair[0])] * 2
            halves = head_scores(hidden[0], self.att_src, self.att_dst)
        else:
            layers = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
            hidden = [layer(rows) for layer, rows in zip(layers, pair)]
            halves = head_scores(hidden[0], self.att_src) + head_scores(hidden[1], self.att_dst)
        graph, replaced, edge = _with_self_loops(self, graph, pair, edge_attr)
        terms = {graph.source: halves[0], graph.target: halves[1]}
        if edge is not None:
            (terms[EDGE],) = head_scores(edge, self.att_edge)
        weights = edge_softmax(terms, graph.index, graph.target, graph.size, self.negative_slope, replaced)
        return _attend(self, weights, hidden[0], graph, residual)


class GATv2Conv(FusedMessagePassing, pyg.GATv2Conv):
    """PyG's `GATv2Conv`, fused. Of each edge it keeps only the attention weights, one for each head.

    Example:
        >>> import torch
        >>> from tdgraph.nn import GATv2Conv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GATv2Conv(4, 4, heads=2)(x, edge_index).shape
        torch.Size([3, 8])
    """

    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
        found = _attention_graph(self, x, edge_index, edge_attr) if return_attention_weights is None else None
        if found is None:
            layer = _for_plain_path(self, x, edge_index, edge_attr)
            return super(GATv2Conv, layer).forward(x, edge_index, edge_attr, return_attention_weights)
        graph, pair = found
        residual = None if self.res is None else self.res(pair[1])  # first, as lazy weights are drawn in PyG's order
        left = self.lin_l(pair[0])
        right = left if self.share_weights and pair[0] is pair[1] else self.lin_r(pair[1])
        graph, replaced, edge = _with_self_loops(self, graph, pair, edge_attr)
        ends = (right, left) if graph.source else (left, right)
        att, *terms = promoted(self.att.view(1, -1), *ends, *([] if edge is None else [edge]))
        dtype, att, terms = att.dtype, widened(att), [widened(term) for term in terms]
        # The leaky ReLU of a sum is each of its terms times one gate.
        gate = Gate(
            terms[0].detach(),
            terms[1].detach(),
            None if edge is None else terms[2].detach(),
            POSITIVE,
            0,
            float(self.negative_slope),
        )
        att = att.expand(graph.size, -1).contiguous()
        first, *rest = (
            gsddmm(term, att, graph.index, end, graph.target, self.heads, gate) for end, term in enumerate(terms)
        )
        weights = edge_softmax({EDGE: sum(rest, first)}, graph.index, graph.target, graph.size, 1.0, replaced)
        return _attend(self, weights.to(dtype), left, graph, residual)


class TransformerConv(FusedMessagePassing, pyg.TransformerConv):
    """PyG's `TransformerConv`, fused. Of each edge it keeps only the attention weights, one for each head.

    Example:
        >>> import torch
        >>> from tdgraph.nn import TransformerConv
        >>> x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> TransformerConv(4, 4, heads=2)(x, edge_index).shape
        torch.Size([3, 8])
    """

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        given, edge, width = (
            [kwargs.get(name) for name in ("query", "key", "value")],
            kwargs.get("edge_attr"),
            self.out_channels,
        )
        if not all(
            isinstance(projection, Tensor) and is_dense(projection, projection, -1, self.heads, width)
            for projection in given
        ):
            return None
        query, key, value = (projection.flatten(1) for projection in given)  # type: ignore[union-attr]
        graph = self._message_graph(edge_index, (key, query), size)
        if graph is None or (edge is None) != (self.lin_edge is None) or key.shape != value.shape:
            return None
        if edge is not None and not is_dense(edge, key, graph.index.shape[1], -1):
            return None
        terms = promoted(query, key, value, *([] if edge is None else [self.lin_edge(edge)]))
        dtype, (query, key, value, *edges) = terms[0].dtype, map(widened, terms)
        scores = gsddmm(key, query, graph.index, graph.source, graph.target, self.heads)
        for edge_rows in edges:
            scores = scores + gsddmm(edge_rows, query, graph.index, EDGE, graph.target, self.heads)
        weights = edge_softmax({EDGE: scores / math.sqrt(width)}, graph.index, graph.target, graph.size)
        set_attention_weights(self, weights.to(dtype))
        weights = F.dropout(weights, self.dropout, self.training)
        out = _weighted_sum(value, weights, graph, graph.source)
        for edge_rows in edges:
            out = out + _weighted_sum(edge_rows, weights, graph, EDGE)
        return out.to(dtype).view(graph.size, self.heads, width)
