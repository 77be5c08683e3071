"""`DenseDataLoader`: the gather's result, seen with a dimension for the graphs."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch_geometric.data import Data

from tdgraph.batch import GraphBatch
from tdgraph.internals import pyg
from tdgraph.loading.collater import Collater
from tdgraph.loading.ids import KEY
from tdgraph.loading.loader import DataLoader
from tdgraph.packed.keys import Key, field_name
from tdgraph.packed.kinds import FIELD_NOTES, ROWS, STACKED
from tdgraph.packed.model import Packed
from tdgraph.pyg import write


@functools.lru_cache(maxsize=64)
def _even_offsets(graphs: int, rows: int) -> bytes:
    return (np.arange(graphs + 1) * rows).tobytes()


def _stacked(packed: Packed, key: Key) -> Any:
    role = packed.schema.roles[key]
    if role.kind is STACKED:
        return packed.columns[key]
    if role.kind is not ROWS:
        return default_collate(list(write.split(packed, key)))
    column, offsets = packed.columns[key], packed.offsets(role.set)
    graphs = len(offsets) - 1
    if offsets.tobytes() != _even_offsets(graphs, rows := offsets.item(-1) // max(graphs, 1)):
        lengths = packed.lengths(role.set)
        graph = int((lengths != lengths[0]).argmax())
        raise ValueError(
            f"{field_name(key)} has {lengths[graph]} rows in graph {graph} of the batch, and {lengths[0]} in its "
            "first. A dense batch needs graphs of one size, as ToDense(num_nodes) makes them."
        )
    if role.dim:
        return column.unflatten(role.dim, (graphs, rows)).movedim(role.dim, 0).contiguous()
    return column.view(graphs, rows, *column.shape[1:])


class DenseCollater(Collater):
    def _open(self, value: Any, device: torch.device | None) -> Any:
        if not isinstance(batch := super()._open(value, device), GraphBatch):
            return batch
        packed, fields = batch._current(), {}  # type: ignore[var-annotated]
        if packed.schema.heterogeneous:
            raise TypeError("A DenseDataLoader takes homogeneous graphs")
        for key, role in packed.schema.roles.items():
            if role.kind is not FIELD_NOTES:
                write.put(
                    fields, key[1:], packed.columns[key] if self.with_ids and key == KEY else _stacked(packed, key)
                )
        model = pyg.template(Data)
        return pyg.build(type(model), model, {None: fields})


class DenseDataLoader(DataLoader):
    """PyG's `DenseDataLoader`: for graphs of one size, it stacks each field from [n, ...] to [B, n, ...].

    Args:
        dataset: homogeneous graphs of one size, as `ToDense(num_nodes)` makes them.
        batch_size: the number of graphs in a batch.
        shuffle: draw a new order for each epoch.
        **kwargs: those of `DataLoader`, except `output`, `follow_batch`, `pad_to` and `collate_fn`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import DenseDataLoader
        >>> next(iter(DenseDataLoader([Data(x=torch.ones(5, 4), adj=torch.eye(5))] * 3, batch_size=2)))
        DataBatch(x=[2, 5, 4], adj=[2, 5, 5])
    """

    _collater_class = DenseCollater

    def __init__(self, dataset: Any, batch_size: int | None = 1, shuffle: bool | None = False, **kwargs: Any) -> None:
        if kwargs.get("pad_to") is not None or kwargs.get("follow_batch"):
            raise ValueError("A dense batch has no pad_to and no follow_batch")
        kwargs.update(output="graph_batch", collate_fn=None)
        super().__init__(dataset, batch_size, shuffle, **kwargs)
