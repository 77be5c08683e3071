"""`to_dense_adj`."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.internals.torch import is_plain_eager
from tdgraph.nn.masks import known_offsets
from tdgraph.ops.messages import checked_index, naming_the_edge
from tdgraph.ops.tracing import fx_leaf, greatest


@fx_leaf
def to_dense_adj(
    edge_index: Tensor,
    batch: Tensor | None = None,
    edge_attr: Tensor | None = None,
    max_num_nodes: int | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """[B, max_num_nodes, max_num_nodes, ...]: the sum of `edge_attr`, or the number of edges, between two nodes.

    As in PyG, the edges of nodes beyond `max_num_nodes` are left out. With both sizes, nothing waits for a GPU.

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
    if index.is_cpu and is_plain_eager(index):
        _check(index, batch)
    lengths = index.new_zeros(batch_size).index_add(0, batch, index.new_ones(batch.shape[0]))
    side = greatest(lengths) if max_num_nodes is None else max_num_nodes
    graph = batch.index_select(0, index[0]).long()
    rows, columns = index - (lengths.cumsum(0) - lengths).index_select(0, graph)
    size = batch_size * side * side
    places = torch.where((rows < side) & (columns < side), (graph * side + rows) * side + columns, size)
    flat = values.new_zeros((size + 1, *values.shape[1:])).index_add_(0, places, values)  # the last takes what is cut
    return flat[:size].view(batch_size, side, side, *values.shape[1:])


def _check(index: Tensor, batch: Tensor) -> None:
    with naming_the_edge(index, [(0, len(batch)), (1, len(batch))]):
        if index.numel() and (int(index.min()) < 0 or int(index.max()) >= len(batch)):
            raise IndexError
    sources, targets = batch.index_select(0, index.flatten()).view(index.shape)
    if not sources.equal(targets):
        edge = int((sources != targets).nonzero()[0])
        raise ValueError(f"'edge_index' joins graph {int(sources[edge])} to graph {int(targets[edge])} at edge {edge}")
    if (batch[1:] < batch[:-1]).any():
        raise ValueError("'batch' must be sorted")
