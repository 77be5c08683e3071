"""`to_dense_adj`."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.internals.torch import assert_on_device, is_plain_eager, needs_plain_ops
from tdgraph.kernels.memory import zeros
from tdgraph.nn.masks import known_offsets
from tdgraph.ops.messages import checked_index, edge_index_errors
from tdgraph.ops.tracing import fx_leaf, greatest


@fx_leaf
def to_dense_adj(
    edge_index: Tensor,
    batch: Tensor | None = None,
    edge_attr: Tensor | None = None,
    max_num_nodes: int | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """A dense adjacency matrix for each graph, as `torch_geometric.utils.to_dense_adj`.

    With both `max_num_nodes` and `batch_size`, nothing waits for a GPU.

    Args:
        edge_index: [2, E].
        batch: [N], the graph of each node, sorted. None stands for one graph.
        edge_attr: [E, ...].
        max_num_nodes: by default the size of the largest graph. As in PyG, the edges of nodes beyond it are left out.
        batch_size: the number of graphs B.

    Returns:
        [B, max_num_nodes, max_num_nodes, ...]: the sum of `edge_attr`, or the number of edges, between two nodes.

    Example:
        >>> import torch
        >>> from tdgraph.nn import to_dense_adj
        >>> to_dense_adj(torch.tensor([[0, 2], [1, 2]]), batch=torch.tensor([0, 0, 1])).tolist()
        [[[0.0, 1.0], [0.0, 0.0]], [[1.0, 0.0], [0.0, 0.0]]]
    """
    index = checked_index(edge_index)
    batch = index.new_zeros(greatest(index + 1)) if batch is None else batch
    if batch_size is None:
        ptr = known_offsets(batch)
        batch_size = greatest(torch.cat([batch + 1, batch.new_ones(1)])) if ptr is None else ptr.shape[0] - 1
    values = torch.ones(index.shape[1], device=index.device) if edge_attr is None else edge_attr
    if values.shape[:1] != index.shape[1:]:
        raise ValueError(f"edge_attr has the shape {list(values.shape)}, but there are {index.shape[1]} edges")
    is_on_host = index.is_cpu and is_plain_eager(index)
    graph = (_checked_graphs(index, batch) if is_on_host else batch.index_select(0, index[0])).long()
    if not (is_on_host or needs_plain_ops()):
        is_valid = (graph == batch.index_select(0, index[1])).all() & (batch[1:] >= batch[:-1]).all()
        assert_on_device(is_valid, "'batch' must be sorted, and 'edge_index' must not join two graphs")
    lengths = index.new_zeros(batch_size).index_add(0, batch, index.new_ones(batch.shape[0]))
    side = greatest(lengths) if max_num_nodes is None else max_num_nodes
    rows, columns = index - (lengths.cumsum(0) - lengths).index_select(0, graph)
    size = batch_size * side * side
    places = (graph * side + rows) * side + columns
    if max_num_nodes is not None:  # a spare place takes what is cut
        places = torch.where(torch.maximum(rows, columns) < side, places, size)
    shape = (size + 1, *values.shape[1:])
    flat = zeros(shape, values.dtype) if is_on_host else values.new_zeros(shape)
    flat.scatter_add_(0, places.view(-1, *[1] * (values.dim() - 1)).expand_as(values), values)
    return flat[:size].view(batch_size, side, side, *values.shape[1:])


def _checked_graphs(index: Tensor, batch: Tensor) -> Tensor:
    """The graph of each edge."""
    with edge_index_errors(index, [(0, len(batch)), (1, len(batch))]):
        if index.numel() and (int(index.min()) < 0 or int(index.max()) >= len(batch)):
            raise IndexError
    sources, targets = batch.index_select(0, index.flatten()).view(index.shape)
    if not sources.equal(targets):
        edge = int((sources != targets).nonzero()[0])
        raise ValueError(f"'edge_index' joins graph {int(sources[edge])} to graph {int(targets[edge])} at edge {edge}")
    if (batch[1:] < batch[:-1]).any():
        raise ValueError("'batch' must be sorted")
    return sources
