"""See through a data set's wrappers to packed storage that the compiled gather can read."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import OnDiskDataset

from tdgraph.batch import GraphBatch
from tdgraph.datasets.graph_dataset import GraphDataset, stored_parts
from tdgraph.internals import pyg
from tdgraph.packed.field import Fields, IfPresent, check_declarations, has_fills
from tdgraph.packed.fill import filled_alike
from tdgraph.packed.indices import check_indices
from tdgraph.packed.join import reconcile
from tdgraph.packed.model import Packed
from tdgraph.packed.put import versions
from tdgraph.packed.select import positions, wrapped
from tdgraph.pyg import read
from tdgraph.pyg.chains import steps_of
from tdgraph.pyg.read_storage import Storage
from tdgraph.pyg.rules import Unsupported

Numbers = range | np.ndarray


class NotPacked(Exception):
    """The graphs must be fetched one by one. The message says why."""


class Fingerprint:
    """What a data set consisted of at one time: `things` compare by identity, and `values` by ==."""

    def __init__(self, things: Iterable[Any] = (), values: Iterable[Any] = ()) -> None:
        self.things, self.values = list(things), list(values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint) or len(self.things) != len(other.things):
            return False
        return all(map(operator.is_, self.things, other.things)) and self.values == other.values


class PackedDataset(NamedTuple):
    """Item i of the data set is graph `numbers[i]` of `parts`, counted through; or graph i, without `numbers`.

    Attributes:
        chains: the steps of each transform that is still to run; none if no item has one.
        chain_of: if there are several, which of them each item has.
    """

    parts: list[Packed]
    numbers: np.ndarray | None
    fingerprint: Fingerprint
    chains: list[list[Any]]
    chain_of: np.ndarray | None


class _Base(NamedTuple):
    """A data set that holds graphs itself: the number of its first graph, its size, and the graphs that are used."""

    dataset: Any
    first: int
    size: int
    used: list[Numbers]


class _Walk(NamedTuple):
    """What a walk through the wrappers has found. A graph's number has its transform's above `_CHAIN_BITS`."""

    bases: dict[int, _Base]
    transforms: list[Any]


_CHAIN_BITS = 44

# Loaders over parts of one data set, as in cross-validation, share its reading.
_storages: weakref.WeakValueDictionary[Any, Storage] = weakref.WeakValueDictionary()


class Resolver:
    """Finds the `PackedDataset` of a data set as it is now. Unless its storage has changed, the work grows only
    with the graphs that the data set uses."""

    def __init__(self, fields: Fields | None = None, exclude: Collection[str] = ()) -> None:
        self.fields, self.exclude = fields, exclude
        self._latest: tuple[Fingerprint, list[Packed]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resolver, (self.fields, self.exclude)

    def __call__(self, dataset: Any) -> PackedDataset:
        walk = _Walk({}, [])
        numbers, chains = _visit(dataset, None, walk), list(map(steps_of, walk.transforms))
        chains, chain_of = chains if any(chains) else [], None
        if len(walk.transforms) > 1:
            which, numbers = np.divmod(positions(numbers), 1 << _CHAIN_BITS)
            chain_of = which if chains else None
        # The options refer to the transformed graphs. A declaration holds for what is already there.
        options = (IfPresent(self.fields or {}), ()) if chains else (self.fields, self.exclude)
        fingerprint = Fingerprint(values=[bool(chains)])
        try:
            found = [_read_base(base, fingerprint, id(self), *options) for base in walk.bases.values()]
        except ValueError as error:
            if not chains:
                raise
            raise NotPacked(f"before its transform, {error}") from error
        if self._latest is None or self._latest[0] != fingerprint:
            self._latest = fingerprint, _parts(found, *options)
        is_whole = isinstance(numbers, range) and numbers == range(sum(base.size for base in walk.bases.values()))
        chosen = None if is_whole else positions(numbers)
        order = [numbers if chosen is None else chosen.tobytes(), chain_of is None or chain_of.tobytes()]
        fingerprint = Fingerprint([*fingerprint.things, *itertools.chain(*chains)], [*fingerprint.values, *order])
        return PackedDataset(self._latest[1], chosen, fingerprint, chains, chain_of)


def _read_base(
    base: _Base, fingerprint: Fingerprint, reader: int, fields: Fields | None, exclude: Collection[str]
) -> Packed | Storage:
    dataset = base.dataset
    if isinstance(dataset, GraphBatch):
        packed = dataset._current()
        fingerprint.things += [*packed.columns.values(), *map(packed.offsets, packed.segments)]
        fingerprint.values += [*packed.schema.roles.items(), *versions(packed)]
        return packed
    key = id(pyg.storage(dataset)), repr(fields), type(fields), *exclude
    storage = _storages.get(key) or _storages.get((*key, reader))
    if storage is None or not all(storage.is_current(dataset, used) for used in base.used):
        try:
            storage = Storage(dataset, fields, exclude)
        except Unsupported as error:
            raise NotPacked(str(error)) from error
        if storage.packed.device.type != "cpu":  # there, a check in each batch would wait for the device
            check_indices(storage.packed)
        _storages.pop(key, None)
        _storages[(*key, reader) if storage.has_copies() else key] = storage
    fingerprint.things.append(storage)
    return storage


def _parts(found: list[Packed | Storage], fields: Fields | None, exclude: Collection[str]) -> list[Packed]:
    parts = [
        source.packed if isinstance(source, Storage) else with_options(source, fields, exclude) for source in found
    ]
    parts = filled_alike(parts, fields)
    if has_fills(fields) and any(map(len, parts)):
        check_declarations(fields, {key for part in parts for key in part.schema.roles}, are_all=True)
    if len({(part.schema.data_class, tuple(part.schema.roles)) for part in parts if len(part)}) > 1:
        raise NotPacked("the joined data sets differ in their class of graphs or in their fields")
    try:
        return list(reconcile(parts))
    except ValueError as error:
        raise NotPacked(f"the joined data sets do not fit together: {error}") from error


def with_options(packed: Packed, fields: Fields | None, exclude: Collection[str]) -> Packed:
    """With the loader's declarations, and without the fields that it excludes. A batch has no `info` to carry."""
    packed = read.redeclare(packed, fields).with_unseen(()).with_infos(())
    return packed.updated(without=[key for key in packed.schema.roles if key[1] in exclude])


_ACCESS = ("__getitem__", "__getitems__")


def _visit(dataset: Any, items: Numbers | None, walk: _Walk) -> Numbers:
    """The numbers of the graphs that are its `items`, or all its items. `walk` gains what they lie in."""
    for wrapper in (Subset, ConcatDataset):
        if isinstance(dataset, wrapper) and (name := read.overrides(dataset, wrapper, *_ACCESS)):
            raise NotPacked(f"{type(dataset).__name__} has a {name}() of its own")
    if isinstance(dataset, ConcatDataset):
        return _visit_joined(dataset, items, walk)
    if isinstance(dataset, Subset):
        return _visit(dataset.dataset, _take(dataset.indices, items), walk)
    if isinstance(dataset, GraphBatch):
        size = len(dataset._graphs("loading"))
        used, holders = _take(range(size), items), [(id(dataset), dataset, size)]
    elif (
        reason := dataset._why_not_packed() if isinstance(dataset, GraphDataset) else read.why_not_packed(dataset, True)
    ):
        raise NotPacked(reason)
    else:
        size, used = dataset.len(), _take(dataset.indices(), items)
        holders = (
            [(id(shard), shard, len(shard)) for shard in dataset._parts]
            if isinstance(dataset, GraphDataset)
            else [(id(pyg.storage(dataset)), dataset, size)]
        )
    start = sum(known.size for known in walk.bases.values())
    for key, holder, count in holders:  # the shards of one data set always come together, so their numbers run on
        walk.bases.setdefault(key, _Base(holder, start, count, []))
        start += count
    base = walk.bases[holders[0][0]]
    base.used.append(used := _within(used, size))
    transform = None if isinstance(dataset, GraphBatch) else dataset.transform
    chain = next(
        (at for at, known_transform in enumerate(walk.transforms) if known_transform is transform), len(walk.transforms)
    )
    walk.transforms[chain : chain + 1] = [transform]
    first = base.first + (chain << _CHAIN_BITS)
    return range(first, first + len(used)) if isinstance(used, range) else used + first


def _visit_joined(dataset: ConcatDataset[Any], items: Numbers | None, walk: _Walk) -> np.ndarray:
    if items is None:
        return np.concatenate([positions(_visit(member, None, walk)) for member in dataset.datasets])
    starts, numbers = np.array([0, *dataset.cumulative_sizes]), positions(_within(items, len(dataset))).copy()
    order = numbers.argsort(kind="stable")
    cuts = np.searchsorted(numbers[order], starts)
    for member, start, picked in zip(dataset.datasets, starts, np.split(order, cuts[1:-1])):
        numbers[picked] = positions(_visit(member, numbers[picked] - start, walk))
    return numbers


def _within(numbers: Numbers, size: int) -> Numbers:
    """With no negative values. It stays a range only if that starts at 0 and has no gaps."""
    if isinstance(numbers, range) and numbers == range(min(len(numbers), size)):
        return numbers
    return wrapped(positions(numbers), size)


def _take(indices: Any, items: Numbers | None) -> Numbers:
    """`indices[items]`, without reading the rest of them."""
    if items is None:
        return indices if isinstance(indices, range) else positions(indices)
    items = _within(items, len(indices))
    if isinstance(indices, range):
        return indices[: len(items)] if isinstance(items, range) else indices.start + indices.step * items
    items = positions(items)
    return positions(indices[items] if hasattr(indices, "shape") else list(map(indices.__getitem__, items.tolist())))


def _is_plain(dataset: Any, wrapper: type) -> bool:
    return isinstance(dataset, wrapper) and not read.overrides(dataset, wrapper, *_ACCESS)


def unwrapped(dataset: Any) -> list[Any]:
    """The data sets within `Subset` and `ConcatDataset`."""
    if _is_plain(dataset, Subset):
        return unwrapped(dataset.dataset)
    return (
        [inner for part in dataset.datasets for inner in unwrapped(part)]
        if _is_plain(dataset, ConcatDataset)
        else [dataset]
    )


def locate(dataset: Any, item: int) -> tuple[Any, int]:
    """The one of `unwrapped(dataset)` that has this item, and its number there."""
    if _is_plain(dataset, Subset):
        return locate(dataset.dataset, dataset.indices[item])
    if not _is_plain(dataset, ConcatDataset):
        return dataset, item
    item = range(len(dataset))[item]
    part = bisect.bisect_right(dataset.cumulative_sizes, item)
    return locate(dataset.datasets[part], item - (part and dataset.cumulative_sizes[part - 1]))


def transform_of(dataset: Any) -> Any:
    return getattr(dataset, "__dict__", {}).get("transform")


def fingerprint_of(dataset: Any, resolver: Resolver | None) -> Fingerprint:
    """Of a data set that is not packed, it covers the length, the transform, writes and the members of a list."""
    if resolver is not None:
        with contextlib.suppress(NotPacked):
            return resolver(dataset).fingerprint
    things = dataset if type(dataset) is list else [transform_of(part) for part in unwrapped(dataset)]
    edits = [part._writes.local for part in unwrapped(dataset) if isinstance(part, GraphDataset)]
    size = len(dataset) if hasattr(dataset, "__len__") else None
    return Fingerprint(things, [size, edits, *map(versions, writable(dataset))])


def writable(dataset: Any) -> list[Packed]:
    """The graphs within it that `put` may write to."""
    return [part for inner in unwrapped(dataset) for part in stored_parts(inner)]


def fetch_samples(dataset: Any, items: Any) -> Any:
    """As torch fetches them, but that a slice of PyG's `OnDiskDataset` gives its own graphs."""
    if _is_plain(dataset, Subset):
        return fetch_samples(dataset.dataset, [dataset.indices[item] for item in items])
    if isinstance(dataset, OnDiskDataset) and not read.overrides(dataset, OnDiskDataset, "__getitems__"):
        rows = dataset.indices()
        items = [int(rows[item]) for item in items]
    several = getattr(dataset, "__getitems__", None)
    # Not by `map`, which would take a transform's StopIteration for the end of the batch.
    return several(items) if several else [dataset[item] for item in items]
