"""Values that are no plain tensors: `Index`, `EdgeIndex` and sparse matrices. These take a step a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index

from tdgraph.internals import pyg
from tdgraph.packed.model import Key, field_name


def wrapper_notes(value: Any) -> dict[str, Any]:
    """The arguments that make an `EdgeIndex` or an `Index` of a plain tensor."""
    if isinstance(value, EdgeIndex):
        order = value.sort_order
        return {"sparse_size": value.sparse_size(), "sort_order": order, "is_undirected": value.is_undirected}
    return {"dim_size": value.dim_size, "is_sorted": value.is_sorted}


def wrap(tensor: Tensor, notes: dict[str, Any]) -> Tensor:
    """The inverse of `wrapper_notes`."""
    return (Index if "dim_size" in notes else EdgeIndex)(tensor.contiguous(), **notes)


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout not in (torch.strided, torch.jagged)


def split_sparse(key: Key, value: Tensor, cat_dim: Any, cuts: np.ndarray) -> list[Tensor]:
    """The blocks of a sparse matrix. `cuts` is [B + 1, dims]: where they start in each of `cat_dim`."""
    dims = [cat_dim % value.dim()] if isinstance(cat_dim, int) else list(cat_dim)
    if cuts[-1].tolist() != [value.shape[dim] for dim in dims]:
        raise ValueError(f"{field_name(key)} has the shape {list(value.shape)}, which does not fit the graphs")
    whole, offsets = value.to_sparse_coo().coalesce(), torch.from_numpy(cuts).to(value.device)
    places = whole.indices().clone()
    graph = torch.searchsorted(offsets[1:, 0].contiguous(), places[dims[0]], right=True)
    places[dims] -= offsets[graph].T
    outside = ((places[dims] < 0) | (places[dims] >= offsets.diff(dim=0)[graph].T)).any(0)
    if outside.any():
        raise ValueError(f"{field_name(key)} joins graph {int(graph[outside][0])} to another graph")
    order, counts = graph.argsort(stable=True), graph.bincount(minlength=len(cuts) - 1).tolist()
    shapes = np.tile(value.shape, (len(counts), 1))
    shapes[:, dims] = np.diff(cuts, axis=0)
    blocks = [
        torch.sparse_coo_tensor(where, entries, shape, is_coalesced=True, check_invariants=False)
        for where, entries, shape in zip(
            places[:, order].split(counts, 1), whole.values()[order].split(counts), shapes.tolist()
        )
    ]
    return blocks if value.is_sparse else [block.to_sparse(layout=value.layout) for block in blocks]


def separate(name: str, value: Any, slices: Tensor, incs: Any, batch: Any, storage: Any) -> list[Any]:
    """Each graph's share of `value`, by PyG's own rule."""
    return [pyg.separate_value(name, value, at, slices, incs, batch, storage) for at in range(len(slices) - 1)]
