"""`Field(fill=...)` for a batch in which no graph has the field, so that its shape must come from another graph."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torch_geometric.data.data import BaseData

from tdgraph.batch import GraphBatch
from tdgraph.batch.convert import read_any
from tdgraph.internals import pyg
from tdgraph.packed.field import Fields, IfPresent, unfilled
from tdgraph.packed.fill import fill_of, filled
from tdgraph.packed.keys import Key
from tdgraph.packed.model import Packed
from tdgraph.packed.select import select
from tdgraph.pyg.read import is_one_graph


class Filler:
    """Completes the batches of `dataset`. A new one is made whenever the loader looks at its data set anew.

    Attributes:
        models: for each field with a `fill`, no graphs of a batch that had it.
    """

    def __init__(self, fields: Fields, dataset: Any = None) -> None:
        self.fields, self.dataset = IfPresent(fields), dataset
        self.models: dict[Key, Packed] = {}

    def __call__(self, packed: Packed) -> Packed:
        self._learn(packed)
        if self._unknown():
            self._search()
        return filled(packed, self.models.values(), self.fields)

    def _unknown(self) -> list[Any]:
        return unfilled(self.fields, self.models)

    def _learn(self, packed: Packed) -> None:
        new = [key for key in packed.columns if key not in self.models and fill_of(self.fields, key) is not None]
        if new:
            self.models.update(dict.fromkeys(new, select(packed, np.zeros(0, np.int64))))

    def _search(self) -> None:
        if not isinstance(self.dataset, Sized) or isinstance(self.dataset, IterableDataset):
            raise ValueError(
                f"No graph so far has {self._unknown()[0]!r}, so the shape to fill in is unknown, and the loader "
                f"cannot look ahead in a stream. Give it to the first graph, or save the graphs with a DatasetWriter."
            )
        with _same_random_state():
            for at in range(len(self.dataset)):
                for graph in _graphs_in(self.dataset[at]):  # type: ignore[index]
                    if self._may_have_new_field(graph):
                        self._learn(read_any(graph, self.fields)[0])
                if not self._unknown():
                    return
        raise ValueError(f"fields= names {self._unknown()[0]!r}, but no graph of the data set has it")

    def _may_have_new_field(self, graph: Any) -> bool:
        """This costs far less than packing it."""
        if not isinstance(graph, BaseData):
            return True
        keys = [(store, name) for store, mapping in pyg.mappings(graph).items() for name in mapping]
        return any(key not in self.models and fill_of(self.fields, key) is not None for key in keys)


def _graphs_in(sample: Any) -> list[Any]:
    if isinstance(sample, (BaseData, GraphBatch)):
        return [sample]
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, (list, tuple)) else ()
    return [graph for part in parts for graph in _graphs_in(part)] or [sample] * is_one_graph(sample)


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """Which batch needs the search depends on where a run was resumed, so a transform's draws must not count."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
