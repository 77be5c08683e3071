"""Protect a batch from an iterable data set that writes each of its graphs into the same memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info
from torch_geometric.data.data import BaseData

from tdgraph.internals import pyg
from tdgraph.internals.torch import set_worker_dataset
from tdgraph.pyg.snapshot import snapshot

_WATCHED = 32  # samples, at the least


class Stream(IterableDataset[Any]):
    """The samples of `dataset`, as they were when it gave them.

    Copies are slow, so they end after the first batch if the data set has left those samples as they were.
    """

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset, self.watched = dataset, max(batch_size, _WATCHED)

    def __iter__(self) -> Iterator[Any]:
        return self._protected(iter(self.dataset))

    def _protected(self, samples: Iterator[Any]) -> Iterator[Any]:
        previous: list[tuple[Any, Any]] = []
        for sample in itertools.islice(samples, self.watched):
            previous.append((sample, snapshot(sample)))
            yield previous[-1][1]
        reuses_memory = not all(itertools.starmap(_is_unchanged, previous))
        previous.clear()
        yield from map(snapshot, samples) if reuses_memory else samples


def _is_unchanged(value: Any, copy: Any) -> bool:
    if isinstance(value, BaseData):
        return _is_unchanged(pyg.mappings(value), pyg.mappings(copy))
    if isinstance(value, Mapping):
        return value.keys() == copy.keys() and all(_is_unchanged(value[name], copy[name]) for name in value)
    if isinstance(value, (list, tuple)):
        return len(value) == len(copy) and all(map(_is_unchanged, value, copy))
    if isinstance(value, Tensor) and isinstance(copy, Tensor) and value.layout is torch.strided and not value.is_nested:
        return value.shape == copy.shape and bool(value.isclose(copy.to(value), 0, 0, equal_nan=True).all())
    return np.array_equal(value, copy) if isinstance(value, np.ndarray) else value is copy


def start_stream_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Show the user's code the real data set."""
    set_worker_dataset(get_worker_info().dataset.dataset)  # type: ignore[union-attr]
    if worker_init_fn is not None:
        worker_init_fn(worker)
