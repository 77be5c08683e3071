"""The last steps of a batch, in the main process: the move to its device, and `batch_transform`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_geometric import transforms
from torch_geometric.data import Batch

from tdgraph.batch import GraphBatch, collate
from tdgraph.loading.collater import Collater, map_leaves

# PyG's transforms that never mix the graphs of a `Batch`. The others take it for one graph.
_RIGHT_ON_A_BATCH = frozenset(
    {"Constant", "OneHotDegree", "LocalDegreeProfile", "LinearTransformation", "RandomJitter", "ToDevice"}
    | {"AddSelfLoops", "AddRemainingSelfLoops", "RemoveSelfLoops", "RemoveDuplicatedEdges", "ToUndirected", "GCNNorm"}
    | {"TwoHop", "FaceToEdge", "RadiusGraph", "KNNGraph", "ToSparseTensor", "IndexToMask"}
)


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform) is transforms.Compose:
        for each in transform.transforms:
            yield from _steps(each)
    else:
        yield transform


def needs_single_graphs(transform: Any) -> bool:
    """Whether it is one of PyG's, or has one in it, that would be wrong on a whole batch."""

    def is_wrong(step: Any) -> bool:
        forward = getattr(type(step), "forward", None)
        is_pyg = getattr(forward, "__module__", "").startswith(transforms.__name__)
        return is_pyg and forward.__qualname__.partition(".")[0] not in _RIGHT_ON_A_BATCH  # type: ignore[union-attr]

    return any(map(is_wrong, _steps(transform)))


def _on_each_graph(transform: Callable[[Any], Any], collater: Collater, batch: Any) -> Any:
    if not isinstance(batch, (Batch, GraphBatch)):
        return batch
    graphs = GraphBatch.from_pyg(batch)
    if collater.padding is not None:
        real = graphs[: int(graphs.graph_mask.sum())]._current()
        graphs = GraphBatch._of(real.updated(without=collater.padding.masks(real)))
    samples = [transform(graph) for graph in graphs.to_data_list()]
    return collate(samples) if isinstance(batch, GraphBatch) and collater.flat else collater(samples)


class Finisher:
    """Makes the batch of what was fetched, with the options that `loader` has now."""

    def __init__(self, loader: Any) -> None:
        self.collater, self.is_packed = loader._collater, loader.collate_fn is loader._collater
        self.device = None if loader.device is None else torch.empty(0, device=loader.device).device
        self.choose(loader.batch_transform)

    def choose(self, transform: Any) -> None:
        self.transform, self.steps = transform, [] if transform is None else [transform]
        if needs_single_graphs(transform):
            self.steps = [
                functools.partial(map_leaves, functools.partial(_on_each_graph, step, self.collater))
                if needs_single_graphs(step)
                else step
                for step in _steps(transform)
            ]

    def __call__(self, fetched: Any) -> Any:
        batch = self.collater.deliver(fetched, self.device) if self.is_packed or self.device is not None else fetched
        for step in self.steps:
            if (batch := step(batch)) is None:
                raise TypeError("batch_transform returned None. It must return the batch.")
        return batch
