"""What torch's loader takes for the data set: it turns the numbers of a batch's graphs into a `PackedBatch`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
from torch.utils.data import get_worker_info

from tdgraph.internals.torch import set_worker_dataset
from tdgraph.loading.collater import Collater, map_leaves
from tdgraph.loading.ids import with_graph_ids
from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.sources import NotPacked, PackedDataset, Resolver, fetch_samples, fingerprint_of, unwrapped
from tdgraph.loading.transformed import Group, Untransformed, fetch_untransformed, has_batch_steps
from tdgraph.loading.transport import for_transport
from tdgraph.packed.select import Selector, positions, wrapped

NumberedBatch = tuple[int, Iterable[Any]]  # a batch's position in the epoch, and its items


class IndexArray:
    """Items as an int64 array. If `checked`, they are known to lie within the data set."""

    __slots__ = ("checked", "numbers")

    def __init__(self, numbers: np.ndarray, checked: bool = True) -> None:
        self.numbers, self.checked = numbers, checked

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers.tolist())


class Gather:
    """Copies graphs straight out of packed storage."""

    def __init__(self, source: PackedDataset, collater: Collater) -> None:
        self.numbers, self.padding, self.collater = source.numbers, collater.padding, collater
        self.chains, self.chain_of = source.chains or [[]] * collater.has_steps, source.chain_of
        self.count = sum(map(len, source.parts)) if source.numbers is None else len(source.numbers)
        self.selector = Selector(source.parts, collater.flat and not self.chains)
        self.numbered = collater.numbered(source.parts[0])
        if self.padding is not None and not self.chains:
            self.padding.check_unambiguous(max(source.parts, key=len))
        if len(source.parts) > 1 and not self.selector.is_compiled:
            raise NotPacked("the joined data sets differ in the type, shape or device of a field")

    def __call__(self, items: Iterable[Any]) -> PackedBatch | Untransformed:
        index = items.numbers if type(items) is IndexArray else positions(items)
        if not (type(items) is IndexArray and items.checked):
            index = wrapped(index, self.count)
        chosen = index if self.numbers is None else self.numbers[index]
        if not self.chains:
            return PackedBatch(self.selector(chosen, index, self.padding), self.numbered)
        if self.chain_of is None or not len(index):
            groups = [Group(PackedBatch(self.selector(chosen, index), None), self.chains[0], range(len(index)))]
        else:
            groups, which = [], self.chain_of[index]
            for chain in np.unique(which).tolist():
                places = np.flatnonzero(which == chain)
                graphs = PackedBatch(self.selector(chosen[places], index[places]), None)
                groups.append(Group(graphs, self.chains[chain], places))
        return self.collater.transform(Untransformed(groups, index))


class Fetcher:
    """Serves the batches of `dataset`: by a `Gather` if `resolver` finds one, else one by one and by `collate`."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], resolver: Resolver | None) -> None:
        self.dataset, self.collate, self.resolver = dataset, collate, resolver
        self.choose_path()

    def is_current(self) -> bool:
        """Whether the data set is as it was, so that the copies which persistent workers hold still serve."""
        return self.fingerprint == fingerprint_of(self.dataset, self.resolver)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "fingerprint": None}

    def choose_path(self) -> None:
        self.gather, self.has_batch_steps = None, False
        if isinstance(self.collate, Collater):
            self.collate.set_dataset(self.dataset)
        if self.resolver is not None and isinstance(self.collate, Collater):
            self.has_batch_steps = any(map(has_batch_steps, unwrapped(self.dataset)))
            with contextlib.suppress(NotPacked):
                source = self.resolver(self.dataset)
                self.gather, self.fingerprint = Gather(source, self.collate), source.fingerprint
                return
        self.fingerprint = fingerprint_of(self.dataset, self.resolver)

    def fetch(self, items: Iterable[Any]) -> Any:
        if not (isinstance(self.collate, Collater) and self.collate.with_ids):
            return self._fetch(items)
        ids = wrapped(items.numbers if type(items) is IndexArray else positions(items), len(self.dataset))
        is_padded = self.collate.padding is not None
        return map_leaves(lambda part: with_graph_ids(part, ids, is_padded), self._fetch(IndexArray(ids)))

    def _fetch(self, items: Iterable[Any]) -> Any:
        if self.gather is not None:
            return self.gather(items)
        items, collater = list(items) if type(items) is IndexArray else items, cast(Collater, self.collate)
        if not self.has_batch_steps:
            samples = fetch_samples(self.dataset, items)
        elif isinstance(
            samples := fetch_untransformed(self.dataset, list(items), collater.fields, collater.levels), Untransformed
        ):
            return collater.transform(samples)
        return self.collate.pack(samples, list(items)) if isinstance(self.collate, Collater) else self.collate(samples)

    def __getitems__(self, numbered_batch: NumberedBatch) -> tuple[int, Any]:
        return numbered_batch[0], for_transport(self.fetch(numbered_batch[1]))


class LazyFetcher:
    """A `Fetcher` for a torch loader that another library builds. It chooses its path anew after each `reset`."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], resolver: Resolver | None) -> None:
        self.dataset, self.collate, self.resolver = dataset, collate, resolver
        self._fetcher: Fetcher | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fetcher": None}

    def reset(self) -> None:
        self._fetcher = None

    def batch(self, items: Iterable[Any]) -> Any:
        self._fetcher = self._fetcher or Fetcher(self.dataset, self.collate, self.resolver)
        return self._fetcher.fetch(items)

    def samples(self, items: Iterable[Any]) -> Any:
        return fetch_samples(self.dataset, items)


def start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Show the user's code the real data set, and follow what `worker_init_fn` does to it."""
    fetcher: Any = get_worker_info().dataset  # type: ignore[union-attr]
    set_worker_dataset(fetcher.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)
        fetcher.choose_path()


class StreamPacker:
    """The `collate_fn` for samples that have no numbers, such as those of an iterable data set."""

    def __init__(self, collate: Callable[..., Any]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> tuple[None, Any]:
        if isinstance(self.collate, Collater):
            return None, for_transport(self.collate.pack(samples))
        return None, for_transport(self.collate(samples))


def unchanged(fetched: Any) -> Any:
    return fetched
