"""Split sparse matrices, and other collated values that are no plain tensors. This loops over the graphs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.internals import pyg
from tdgraph.packed.keys import Key, field_name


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
