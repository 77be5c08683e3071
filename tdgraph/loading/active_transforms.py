"""What `put` must know of a loader: the transforms that its batches go through."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch_geometric.data import Batch

from tdgraph.batch import GraphBatch, collate
from tdgraph.datasets.graph_dataset import changes_of, stored_parts
from tdgraph.loading.collater import leaves
from tdgraph.loading.ids import KEY
from tdgraph.loading.sources import unwrapped
from tdgraph.packed import put
from tdgraph.pyg.chains import steps_of


class ActiveTransforms:
    """Tells `put` of the transforms of a loader's pass, which counts as running while this object lives."""

    def __init__(self, loader: Any) -> None:
        dataset, collate_fn = loader.dataset, loader.collate_fn
        steps = steps_of(loader.batch_transform) + [collate_fn] * (collate_fn not in (loader._collater, collate))
        last, self.changes = list(map(put.Change.of, steps)), list[put.Change]()
        for part in unwrapped(dataset):
            changes = changes_of(part) + last
            self.changes += changes
            if (changes or put.passes) and (stored := stored_parts(part)):
                storages = [tensor.untyped_storage() for packed in stored for tensor in packed.tensors().values()]
                running = [earlier for earlier in put.passes.get(part, ()) if earlier.running() is not None]
                put.passes[part] = running + [put.Pass(weakref.ref(self), changes, storages)] * bool(changes)
        self.marks = loader.with_ids and bool(self.changes or put.passes)

    def mark(self, batch: Any) -> None:
        """So that `put` knows this batch by its ids, whatever other passes come between."""
        for graphs in leaves(batch):
            if isinstance(graphs, (Batch, GraphBatch)) and isinstance(ids := getattr(graphs, KEY[1], 0), torch.Tensor):
                put.changes_by_ids[ids.untyped_storage()] = self.changes
