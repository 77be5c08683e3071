"""PyG's pooling functions with their own signatures, on tdgraph's kernels.

Each takes its index in any order, and looks at it first. On a GPU that waits for the device, except under
`torch.compile` or in a CUDA graph, where the rows are sorted instead. `batch.pool` needs neither.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from tdgraph.ops import segment_reduce, segment_softmax
from tdgraph.ops.functional import reduction_names
from tdgraph.ops.grouping import Groups, group

__all__ = ["Pool", "global_add_pool", "global_max_pool", "global_mean_pool", "softmax", "to_dense_batch"]


def _rows(x: Tensor, dim: int, index: Tensor | None) -> Tensor:
    rows = x.movedim(dim, 0) if dim % x.dim() else x
    if index is not None and index.shape != rows.shape[:1]:
        raise ValueError(f"The index has the shape {list(index.shape)}, but dimension {dim} has {len(rows)} rows")
    return rows


def _reduce(x: Tensor, dim: int, index: Tensor | None, groups: Groups, names: Sequence[str]) -> list[Tensor]:
    results = segment_reduce(groups.sort(_rows(x, dim, index)), groups.ptr, names)
    return [result.movedim(0, dim) if dim % x.dim() else result for result in results]


def _global_pool(x: Tensor, batch: Tensor | None, size: int | None, name: str) -> Tensor:
    dim = -1 if x.dim() == 1 else -2
    if batch is not None:
        return _reduce(x, dim, batch, group(batch, size), (name,))[0]
    whole = Groups(torch.arange(2, device=x.device) * x.shape[dim], None)
    result = _reduce(x, dim, None, whole, (name,))[0]
    return result if x.dim() <= 2 else result.squeeze(dim)


def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """x: [..., N, F] or [N], batch: [N] -> [..., size, F]. Without `size`, trailing empty graphs get no row."""
    return _global_pool(x, batch, size, "sum")


def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """As `global_add_pool`, with the mean."""
    return _global_pool(x, batch, size, "mean")


def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """As `global_add_pool`, with the maximum."""
    return _global_pool(x, batch, size, "max")


def _groups(index: Tensor | None, ptr: Tensor | None, size: int | None) -> Groups:
    if ptr is not None:
        return Groups(ptr.reshape(-1), None)
    if index is None:
        raise ValueError("Give index or ptr")
    return group(index, size)


def softmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_nodes: int | None = None, dim: int = 0
) -> Tensor:
    """The softmax along `dim` within each group. `ptr` is used if both it and `index` are given."""
    groups = _groups(index, ptr, num_nodes)
    return groups.unsort(segment_softmax(groups.sort(_rows(src, dim, index)), groups.ptr)).movedim(0, dim)


def to_dense_batch(
    x: Tensor,
    batch: Tensor | None = None,
    fill_value: float | Tensor = 0.0,
    max_num_nodes: int | None = None,
    batch_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """x: [N, ...] -> [B, max_num_nodes, ...], and the mask of its real rows.

    As in PyG, the nodes of a graph beyond `max_num_nodes` are left out.
    """
    if batch is None and max_num_nodes is None:
        return x[None], x.new_ones((1, len(x)), dtype=torch.bool)
    batch = x.new_zeros(len(x), dtype=torch.int64) if batch is None else batch
    (ptr, order), rows = group(batch, batch_size), _rows(x, 0, batch)
    lengths = ptr.diff()
    if max_num_nodes is None:
        max_num_nodes = int(lengths.max()) if len(lengths) else 0
    place = torch.arange(max_num_nodes, device=x.device)
    mask = place < lengths[:, None]
    row = torch.where(mask, ptr[:-1, None] + place, len(rows))
    if order is not None:
        row = torch.nn.functional.pad(order, (0, 1), value=len(rows))[row]
    filled = torch.cat(
        [rows, torch.as_tensor(fill_value, dtype=rows.dtype, device=rows.device).expand(1, *rows.shape[1:])]
    )
    return filled.index_select(0, row.flatten()).view(*mask.shape, *rows.shape[1:]), mask


class Pool(Aggregation):  # type: ignore[misc]
    """A PyG `Aggregation`, for a readout or for message passing.

    Args:
        reduce: as in `ops.segment_reduce`. Several are computed in one pass and joined along the last dimension.
    """

    def __init__(self, reduce: str | Sequence[str] = "sum") -> None:
        super().__init__()
        names = [reduce] if isinstance(reduce, str) else reduce
        self.reductions = reduction_names(["sum" if name == "add" else name for name in names])

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        results = _reduce(x, dim, index, _groups(index, ptr, dim_size), self.reductions)
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def __repr__(self) -> str:
        return f"Pool({', '.join(self.reductions)})"
