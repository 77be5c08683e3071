"""PyG's pooling functions with their own signatures, on tdgraph's kernels.

Each takes its index in any order, and looks at it first. On a GPU that waits for the device, except under
`torch.compile` or in a CUDA graph, where the rows are sorted instead. `batch.pool` needs neither.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from tdgraph.internals.torch import needs_plain_ops
from tdgraph.nn.masks import active, is_padded, known_offsets, one_segment
from tdgraph.ops import tracing
from tdgraph.ops.checks import as_segments
from tdgraph.ops.grouping import Groups, group, index_rows
from tdgraph.ops.reduce import reduce_rows, reduction_names, segment_reduce
from tdgraph.ops.rows import OffsetRows, Rows
from tdgraph.ops.softmax import segment_softmax, softmax_rows
from tdgraph.ops.tracing import fx_leaf


def _rows(x: Tensor, dim: int, index: Tensor | None) -> Tensor:
    rows = x.movedim(dim + x.dim() if -x.dim() < dim < 0 else dim, 0) if dim % x.dim() else x  # ONNX needs dim >= 0
    if index is not None and not torch.jit.is_tracing() and index.shape != rows.shape[:1]:
        raise ValueError(f"The index has the shape {list(index.shape)}, but dimension {dim} has {len(rows)} rows")
    return rows


def _given(index: Tensor | None) -> Tensor:
    if index is None:
        raise ValueError("Give index or ptr")
    return index


def _groups(index: Tensor | None, ptr: Tensor | None, size: int | None) -> Groups:
    if ptr is None and active.tracker is not None and (known := known_offsets(index)) is not None:
        ptr = known if size is None or (isinstance(size, int) and size == known.shape[0] - 1) else None
    return group(_given(index), size) if ptr is None else Groups(ptr.reshape(-1), None)


def _follows_padding(x: Tensor, index: Tensor | None, size: int | None) -> bool:
    """Whether `ignore_padding` must see the grouping as torch's own operations, since it knows no `ptr` for it."""
    if index is None or not (is_padded(x) or is_padded(index)):
        return False
    return (known := known_offsets(index)) is None or size not in (None, known.shape[0] - 1)


def _plain_groups(rows: Tensor, index: Tensor | None, ptr: Tensor | None, size: int | None) -> Rows:
    if ptr is None:
        return index_rows(_given(index), size)
    return OffsetRows(as_segments(rows, ptr.reshape(-1))[1], rows.shape[0])


def _reduce(
    x: Tensor, dim: int, index: Tensor | None, ptr: Tensor | None, size: int | None, names: Sequence[str]
) -> list[Tensor]:
    results: Sequence[Tensor]
    if needs_plain_ops() or (active.tracker is not None and ptr is None and _follows_padding(x, index, size)):
        rows = _rows(x, dim, index)
        results = reduce_rows(rows, _plain_groups(rows, index, ptr, size), names)
    else:
        groups = _groups(index, ptr, size)
        results = segment_reduce(groups.sort(_rows(x, dim, index)), groups.ptr, names)
    return [result.movedim(0, dim % x.dim()) if dim % x.dim() else result for result in results]


def _global_pool(x: Tensor, batch: Tensor | None, size: int | None, name: str) -> Tensor:
    dim = -1 if x.dim() == 1 else -2
    if batch is not None:
        return _reduce(x, dim, batch, None, size, (name,))[0]
    if name == "max" and x.requires_grad and torch.is_grad_enabled():
        x = x.clone()  # the backward pass reads it, and here PyG lets the caller write to it
    result = _reduce(x, dim, None, one_segment(_rows(x, dim, None)), None, (name,))[0]
    return result if x.dim() <= 2 else result.squeeze(dim)


@fx_leaf
def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The sum over the nodes of each graph, as `torch_geometric.nn.global_add_pool`.

    Args:
        x: [..., N, F] or [N].
        batch: [N], the graph of each node, in any order. None stands for one graph.
        size: the number of graphs. Without it, empty graphs at the end get no row.

    Returns:
        [..., size, F] or [size], with 0 for an empty graph.

    Example:
        >>> import torch
        >>> from tdgraph.nn import global_add_pool
        >>> global_add_pool(torch.tensor([[1.0], [3.0], [5.0]]), batch=torch.tensor([0, 0, 1])).tolist()
        [[4.0], [5.0]]
    """
    return _global_pool(x, batch, size, "sum")


@fx_leaf
def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The mean over the nodes of each graph, as `torch_geometric.nn.global_mean_pool`.

    Args:
        x: [..., N, F] or [N].
        batch: [N], the graph of each node, in any order. None stands for one graph.
        size: the number of graphs. Without it, empty graphs at the end get no row.

    Returns:
        [..., size, F] or [size], with 0 for an empty graph.

    Example:
        >>> import torch
        >>> from tdgraph.nn import global_mean_pool
        >>> global_mean_pool(torch.tensor([[1.0], [3.0], [5.0]]), batch=torch.tensor([0, 0, 1])).tolist()
        [[2.0], [5.0]]
    """
    return _global_pool(x, batch, size, "mean")


@fx_leaf
def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The maximum over the nodes of each graph, as `torch_geometric.nn.global_max_pool`.

    Args:
        x: [..., N, F] or [N].
        batch: [N], the graph of each node, in any order. None stands for one graph.
        size: the number of graphs. Without it, empty graphs at the end get no row.

    Returns:
        [..., size, F] or [size], with 0 for an empty graph.

    Example:
        >>> import torch
        >>> from tdgraph.nn import global_max_pool
        >>> global_max_pool(torch.tensor([[1.0], [3.0], [5.0]]), batch=torch.tensor([0, 0, 1])).tolist()
        [[3.0], [5.0]]
    """
    return _global_pool(x, batch, size, "max")


@fx_leaf
def softmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_nodes: int | None = None, dim: int = 0
) -> Tensor:
    """The softmax within each group, as `torch_geometric.utils.softmax`.

    Args:
        src: floating, with N entries along `dim`.
        index: [N], the group of each entry, in any order.
        ptr: [B + 1], the groups' offsets. It is used if both it and `index` are given.
        num_nodes: the number of groups, `index.max() + 1` by default.
        dim: the dimension that is grouped.

    Returns:
        A tensor of the shape of `src`.

    Example:
        >>> import torch
        >>> from tdgraph.nn import softmax
        >>> softmax(torch.tensor([1.0, 5.0, 1.0]), index=torch.tensor([0, 1, 0]))
        tensor([0.5000, 1.0000, 0.5000])
    """
    if needs_plain_ops() or (active.tracker is not None and ptr is None and _follows_padding(src, index, num_nodes)):
        rows = _rows(src, dim, index)
        return softmax_rows(rows, _plain_groups(rows, index, ptr, num_nodes)).movedim(0, dim % src.dim())
    groups = _groups(index, ptr, num_nodes)
    return groups.unsort(segment_softmax(groups.sort(_rows(src, dim, index)), groups.ptr)).movedim(0, dim)


def _filler(rows: Tensor, value: float | Tensor) -> Tensor:
    """One more row, of `value`. A number is not copied from the host, which would wait for a GPU."""
    shape = (1, *rows.shape[1:])
    if not isinstance(value, (int, float)):
        return torch.as_tensor(value, dtype=rows.dtype, device=rows.device).expand(shape)
    if rows.is_floating_point() and abs(value) > torch.finfo(rows.dtype).max:
        value = math.copysign(math.inf, value)  # as a cast would; `new_full` refuses it
    return rows.new_full(shape, value)


@fx_leaf
def to_dense_batch(
    x: Tensor,
    batch: Tensor | None = None,
    fill_value: float | Tensor = 0.0,
    max_num_nodes: int | None = None,
    batch_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Pad each graph's nodes to one length, as `torch_geometric.utils.to_dense_batch`.

    Args:
        x: [N, ...].
        batch: [N], the graph of each node, in any order. None stands for one graph.
        fill_value: the value of the padding.
        max_num_nodes: the length, by default that of the largest graph. As in PyG, nodes beyond it are left out.
        batch_size: the number of graphs B, `batch.max() + 1` by default.

    Returns:
        The padded nodes [B, max_num_nodes, ...], and the mask [B, max_num_nodes] of the real ones.

    Example:
        >>> import torch
        >>> from tdgraph.nn import to_dense_batch
        >>> dense, mask = to_dense_batch(torch.tensor([1.0, 3.0, 5.0]), batch=torch.tensor([0, 0, 1]))
        >>> dense.tolist(), mask.tolist()
        ([[1.0, 3.0], [5.0, 0.0]], [[True, True], [True, False]])
    """
    if batch is None and max_num_nodes is None:
        return x[None], x.new_ones((1, x.shape[0]), dtype=torch.bool)
    count = x.shape[0]
    batch = x.new_zeros((count,), dtype=torch.int64) if batch is None else batch
    rows = _rows(x, 0, batch)
    if needs_plain_ops():
        groups = index_rows(batch, batch_size)
        keys = groups.index * count + torch.arange(count, device=x.device)  # distinct, as ONNX has no stable sort
        ptr, order, rows = groups.ptr, None, rows.index_select(0, keys.sort()[1])
        lengths = ptr[1:] - ptr[:-1]
        max_num_nodes = tracing.greatest(lengths) if max_num_nodes is None else tracing.as_size(max_num_nodes)
    else:
        ptr, order = _groups(batch, None, batch_size)
        lengths = ptr.diff()
        if max_num_nodes is None:
            max_num_nodes = int(lengths.max()) if len(lengths) else 0
    place = torch.arange(max_num_nodes, device=x.device)
    mask = place < lengths[:, None]
    row = torch.where(mask, ptr[:-1, None] + place, count)
    if order is not None:
        row = torch.cat([order, order.new_full((1,), count)])[row]
    filled = torch.cat([rows, _filler(rows, fill_value)])
    return filled.index_select(0, row.flatten()).view(*mask.shape, *rows.shape[1:]), mask


class Pool(Aggregation):  # type: ignore[misc]
    """A PyG `Aggregation`, for a readout.

    As a layer's `aggr` it is slower than PyG's own, unless the layer is fused.

    Args:
        reduce: as in `ops.segment_reduce`. Several are computed in one pass and concatenated along the last dimension.

    Example:
        >>> import torch
        >>> from tdgraph.nn import Pool
        >>> readout = Pool(["mean", "max"])
        >>> readout(torch.tensor([[1.0], [3.0], [5.0]]), index=torch.tensor([0, 0, 1])).tolist()
        [[2.0, 3.0], [5.0, 5.0]]
    """

    def __init__(self, reduce: str | Sequence[str] = "sum") -> None:
        super().__init__()
        names = [reduce] if isinstance(reduce, str) else reduce
        self.reductions = reduction_names([{"add": "sum", "mul": "prod"}.get(name, name) for name in names])

    def __call__(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        **kwargs: Any,
    ) -> Tensor:
        if dim_size is None and ptr is None and index is None and is_padded(x):
            ptr = one_segment(_rows(x, dim, None))
        if dim_size is None and ptr is None:
            ptr = known_offsets(index)
        if dim_size is None and ptr is None and needs_plain_ops():  # PyG would fix the number of groups in a trace
            dim_size = 1 if index is None else tracing.group_count(index, None)
        return super().__call__(x, index, ptr, dim_size, dim, **kwargs)

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        """Reduce `x` along `dim`, by `index` [N] or `ptr` [B + 1]: [N, F] gives [B, F * reductions]."""
        results = _reduce(x, dim, index, ptr, dim_size, self.reductions)
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def __repr__(self) -> str:
        return f"Pool({', '.join(self.reductions)})"
