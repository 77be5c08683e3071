"""Run a data set's transform once for each batch, with the result that it would have on each graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Dataset, OnDiskDataset
from torch_geometric.transforms import Compose

from tdgraph.internals import pyg
from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.sources import fetch_samples, locate, transform_of, with_options
from tdgraph.packed.field import Fields, IfPresent
from tdgraph.packed.fill import filled_alike
from tdgraph.packed.indices import check_indices
from tdgraph.packed.join import cat
from tdgraph.packed.keys import SetKey
from tdgraph.packed.model import Packed
from tdgraph.packed.select import select
from tdgraph.pyg.chains import PackedStep, split_chain, steps_of, takes_batches
from tdgraph.pyg.levels import Levels, learn
from tdgraph.pyg.read import is_one_graph, overrides
from tdgraph.pyg.read_graphs import read_graphs
from tdgraph.transforms.base import run_steps
from tdgraph.transforms.convert import is_single_data, pack_one, unpack_one
from tdgraph.transforms.errors import numbered


class Group(NamedTuple):
    """The graphs of a batch that have one transform, and their places in that batch."""

    graphs: PackedBatch
    steps: Sequence[Any]
    places: Sequence[int] | np.ndarray


class Untransformed:
    """A batch whose transforms are still to run. Its indices count within their graphs, and it has no padding.

    Args:
        numbers: what messages call its graphs.
    """

    def __init__(self, groups: list[Group], numbers: Any) -> None:
        self.groups, self.numbers = groups, numbers
        self.totals: dict[SetKey, int] = {}  # of the rows of each set, once it is transformed
        self.is_pinned = False
        self.ids: np.ndarray | None = None  # see ids.py

    def bundle(self, shared: bool) -> Untransformed:
        for group in self.groups:
            group.graphs.bundle(shared)
        return self

    def pin_memory(self) -> Untransformed:
        """torch's loader calls this for `pin_memory=True`. Only the result is worth pinning."""
        self.is_pinned = True
        return self

    def transform(self, device: torch.device | None, fields: Fields | None, exclude: Collection[str]) -> Packed:
        parts = []
        for graphs, steps, places in self.groups:
            with numbered(self.numbers if len(self.groups) == 1 else [self.numbers[at] for at in places]):
                packed = run_steps(graphs.open(device), steps)
            parts.append(with_options(packed, fields, exclude) if fields or exclude else packed.with_unseen(()))
        packed = parts[0]
        if len(parts) > 1:
            joined = cat(filled_alike(parts, fields), [int(self.numbers[group.places[0]]) for group in self.groups])
            packed = select(joined, np.concatenate([group.places for group in self.groups]).argsort())
        self.totals = {key: rows.total for key, rows in packed.segments.items()}
        return packed


def _has_standard_getitem(dataset: Any) -> bool:
    """Whether a sample is just `get`, followed by the transform."""
    base = OnDiskDataset if isinstance(dataset, OnDiskDataset) else Dataset
    return isinstance(dataset, Dataset) and not overrides(dataset, base, "__getitem__", "__getitems__")


def chain_of(dataset: Any) -> tuple[list[Any], list[Any]]:
    """The steps of a data set's transform that need single graphs, and those that the loader runs on a batch."""
    head, tail = split_chain(transform_of(dataset))
    return (head, tail) if _has_standard_getitem(dataset) else (head + tail, [])


def _on_one(sample: Any, steps: Sequence[Any], fields: Fields | None) -> Any:
    """One graph's sizes say little of its fields' levels, so tdgraph's steps are given the loader's declarations."""
    for step in steps:
        if fields and takes_batches(step) and is_single_data(sample):
            sample = unpack_one(step._run(pack_one(sample, IfPresent(fields))), sample)
        else:
            sample = Compose([step])(sample)
    return sample


def has_batch_steps(dataset: Any) -> bool:
    return any(isinstance(step, PackedStep) for step in steps_of(transform_of(dataset)))


def fetch_untransformed(
    dataset: Any, items: Sequence[int], fields: Fields | None, levels: Levels
) -> Untransformed | list[Any]:
    """Samples one by one, each with the start of its transform. Those that cannot be packed yet get the rest too."""
    samples, chains = [], {}
    groups: dict[int, tuple[list[Any], list[int]]] = {}
    for at, item in enumerate(items):
        part, local_index = locate(dataset, item)
        if id(part) not in chains:
            chains[id(part)] = *chain_of(part), _has_standard_getitem(part)
        head, tail, is_standard = chains[id(part)]
        with numbered([item]):
            samples.append(
                _on_one(part.get(part.indices()[local_index]), head, fields)
                if is_standard
                else fetch_samples(part, [local_index])[0]
            )
        groups.setdefault(id(transform_of(part)) if tail else 0, (tail, []))[1].append(at)
    if groups.keys() == {0}:
        return samples
    try:
        packed = [learn(_pack([samples[at] for at in places], fields), levels) for _, places in groups.values()]
    except ValueError:
        for steps, places in groups.values():
            for at in places:
                with numbered([items[at]]):
                    samples[at] = Compose(steps)(samples[at]) if steps else samples[at]
        return samples
    for graphs, (_, places) in zip(packed, groups.values()):
        check_indices(graphs, _bounded(graphs), numbers=[items[at] for at in places])
    return Untransformed(
        [Group(PackedBatch(graphs, None), *group) for graphs, group in zip(packed, groups.values())], items
    )


def _bounded(packed: Packed) -> list[Any]:
    return [key for key, role in packed.schema.roles.items() if role.is_bounded]


def _pack(samples: list[Any], fields: Fields | None) -> Packed:
    if not all(isinstance(sample, pyg.GRAPH_CLASSES) and is_one_graph(sample) for sample in samples):
        raise ValueError("these samples are no single graphs")
    return read_graphs(samples, IfPresent(fields or {}))
