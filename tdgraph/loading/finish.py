"""The last steps of a batch, in the main process: the move to its device, and `batch_transform`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric import transforms

from tdgraph.loading.collater import map_leaves
from tdgraph.pyg.chains import PackedStep, steps_of, takes_batches

# PyG's transforms that never mix the graphs of a `Batch`, or that are meant for the whole of it. The others would
# take it for one graph.
_TAKE_A_BATCH = frozenset(
    {"Constant", "OneHotDegree", "LocalDegreeProfile", "LinearTransformation", "RandomJitter", "ToDevice"}
    | {"AddSelfLoops", "AddRemainingSelfLoops", "RemoveSelfLoops", "RemoveDuplicatedEdges", "ToUndirected", "GCNNorm"}
    | {"TwoHop", "FaceToEdge", "RadiusGraph", "KNNGraph", "ToSparseTensor", "IndexToMask"}
    | {"ToDense", "Pad", "RandomLinkSplit", "RandomNodeSplit"}
)


def needs_single_graphs(step: Any) -> bool:
    """Whether it is one of PyG's, or stands for one, that would be wrong on a whole batch."""
    if isinstance(step, PackedStep):
        return not takes_batches(step)
    forward = getattr(type(step), "forward", None)
    is_pyg = getattr(forward, "__module__", "").startswith(transforms.__name__)
    return is_pyg and forward.__qualname__.partition(".")[0] not in _TAKE_A_BATCH  # type: ignore[union-attr]


def batch_steps(transform: Any) -> list[tuple[Any, bool]]:
    """The steps of a `batch_transform`, each with whether it works on the graphs alone, without any padding."""
    return [(step, isinstance(step, PackedStep) or needs_single_graphs(step)) for step in steps_of(transform)]


class Finisher:
    """Makes the batch of what was fetched, with the options that `loader` has now."""

    def __init__(self, loader: Any) -> None:
        self.collater, self.is_packed = loader._collater, loader.collate_fn is loader._collater
        self.device = None if loader.device is None else torch.empty(0, device=loader.device).device
        self.collater.has_device = self.device is not None and self.device.type != "cpu"
        self.choose(loader.batch_transform)

    def choose(self, transform: Any) -> None:
        self.transform, steps = transform, batch_steps(transform)
        self.first: list[Any] = []  # they run before the batch is finished
        self.later: list[Callable[[Any], Any]] = []
        if not any(on_graphs for _, on_graphs in steps):
            steps, self.later = [], [] if transform is None else [transform]
        for on_graphs, run in itertools.groupby(steps, lambda step: step[1]):
            parts = [step for step, _ in run]
            if not on_graphs:
                self.later += parts
            elif self.is_packed and not self.later:
                self.first = parts
            else:
                self.later.append(
                    functools.partial(map_leaves, functools.partial(self.collater.transform_finished, parts))
                )
        self.collater.has_steps = bool(self.first)

    def __call__(self, fetched: Any) -> Any:
        is_open = not self.is_packed and self.device is None
        batch = fetched if is_open else self.collater.deliver(fetched, self.device, self.first)
        for step in self.later:
            if (batch := step(batch)) is None:
                raise TypeError("batch_transform returned None. It must return the batch.")
        return batch
