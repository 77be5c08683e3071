"""See through a data set's wrappers to packed storage that the compiled gather can read."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import OnDiskDataset

from tdgraph.batch import GraphBatch
from tdgraph.internals import pyg
from tdgraph.internals.torch import version
from tdgraph.packed.field import Fields
from tdgraph.packed.indices import check_indices
from tdgraph.packed.join import reconcile
from tdgraph.packed.model import Packed
from tdgraph.packed.select import positions, wrapped
from tdgraph.pyg import read
from tdgraph.pyg.read_storage import Storage
from tdgraph.pyg.rules import Unsupported


class NotPacked(Exception):
    """The graphs must be fetched one by one. The message says why."""


class Stamp:
    """What a data set consisted of at one time: `things` compare by identity, and `values` by ==."""

    def __init__(self, things: Iterable[Any] = (), values: Iterable[Any] = ()) -> None:
        self.things, self.values = list(things), list(values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stamp) or len(self.things) != len(other.things):
            return False
        return all(map(operator.is_, self.things, other.things)) and self.values == other.values


class PackedDataset(NamedTuple):
    """Item i of the data set is graph `numbers[i]` of `parts`, counted through; or graph i, without `numbers`."""

    parts: list[Packed]
    numbers: np.ndarray | None
    stamp: Stamp


class Resolver:
    """Finds the `PackedDataset` of a data set as it is now. A storage is read again only if it has changed."""

    def __init__(self, fields: Fields | None = None, exclude: Collection[str] = ()) -> None:
        self.fields, self.exclude = fields, exclude
        self._storages: dict[int, Storage] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Resolver, (self.fields, self.exclude)

    def __call__(self, dataset: Any) -> PackedDataset:
        parts: dict[int, tuple[int, Packed]] = {}
        self._stamp = Stamp()
        numbers = self._visit(dataset, parts)
        self._storages = {key: storage for key, storage in self._storages.items() if key in parts}
        found = [part for _, part in parts.values()]
        if len({(part.schema.data_class, tuple(part.schema.roles)) for part in found if len(part)}) > 1:
            raise NotPacked("the joined data sets differ in their class of graphs or in their fields")
        try:
            found = list(reconcile(found))
        except ValueError as error:
            raise NotPacked(f"the joined data sets do not fit together: {error}") from error
        chosen = None if isinstance(numbers, range) and not numbers.start else positions(numbers)
        self._stamp.values.append(numbers if chosen is None else chosen.tobytes())
        return PackedDataset(found, chosen, self._stamp)

    def _visit(self, dataset: Any, parts: dict[int, tuple[int, Packed]]) -> range | np.ndarray:
        """The number of each of its graphs. `parts` gains what they lie in, each with its first number."""
        for wrapper in (Subset, ConcatDataset):
            if isinstance(dataset, wrapper) and (name := read.overrides(dataset, wrapper, *_ACCESS)):
                raise NotPacked(f"{type(dataset).__name__} has a {name}() of its own")
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([positions(self._visit(each, parts)) for each in dataset.datasets])
        if isinstance(dataset, Subset):
            return _take(self._visit(dataset.dataset, parts), dataset.indices)
        if not isinstance(dataset, GraphBatch) and (reason := read.why_not_packed(dataset)):
            raise NotPacked(reason)
        key = id(dataset if isinstance(dataset, GraphBatch) else pyg.storage(dataset))
        if key not in parts:
            parts[key] = sum(len(part) for _, part in parts.values()), self._read(key, dataset)
        first, part = parts[key]
        whole = range(first, first + len(part))
        return whole if isinstance(dataset, GraphBatch) else _take(whole, dataset.indices())

    def _read(self, key: int, dataset: Any) -> Packed:
        if isinstance(dataset, GraphBatch):
            packed = dataset._graphs("loading")
            self._stamp.things += [*packed.columns.values(), *packed.segments.values()]
            self._stamp.values += [*packed.columns, *map(version, packed.tensors().values())]
            packed = read.redeclare(packed, self.fields).with_unseen(())
            return packed.updated(without=[each for each in packed.schema.roles if each[1] in self.exclude])
        if key not in self._storages or not self._storages[key].is_current(dataset):
            try:
                storage = Storage(dataset, self.fields, self.exclude)
            except Unsupported as error:
                raise NotPacked(str(error)) from error
            if storage.packed.device.type != "cpu":  # there, a check in each batch would wait for the device
                check_indices(storage.packed)
            self._storages[key] = storage
        self._stamp.things.append(self._storages[key])
        return self._storages[key].packed


_ACCESS = ("__getitem__", "__getitems__")


def _take(numbers: range | np.ndarray, indices: Any) -> range | np.ndarray:
    if isinstance(indices, range) and indices == range(len(numbers)):
        return numbers
    chosen = wrapped(positions(indices), len(numbers))
    return chosen + numbers.start if isinstance(numbers, range) else numbers[chosen]


def stamp_of(dataset: Any, resolver: Resolver | None) -> Stamp:
    """Of a data set that is not packed, it covers the length, the transform and the members of a list."""
    if resolver is not None:
        with contextlib.suppress(NotPacked):
            return resolver(dataset).stamp
    things = dataset if type(dataset) is list else [getattr(dataset, "__dict__", {}).get("transform")]
    return Stamp(things, [len(dataset) if hasattr(dataset, "__len__") else None])


def fetch_samples(dataset: Any, items: Any) -> Any:
    """As torch fetches them, but that a slice of PyG's `OnDiskDataset` gives its own graphs."""
    if isinstance(dataset, Subset) and not read.overrides(dataset, Subset, *_ACCESS):
        return fetch_samples(dataset.dataset, [dataset.indices[item] for item in items])
    if isinstance(dataset, OnDiskDataset) and not read.overrides(dataset, OnDiskDataset, "__getitems__"):
        rows = dataset.indices()
        items = [int(rows[item]) for item in items]
    several = getattr(dataset, "__getitems__", None)
    # Not by `map`, which would take a transform's StopIteration for the end of the batch.
    return several(items) if several else [dataset[item] for item in items]
