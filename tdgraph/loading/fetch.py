"""What torch's loader takes for the data set: it turns the numbers of a batch's graphs into a parcel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import get_worker_info

from tdgraph.loading.collater import Collater, map_leaves
from tdgraph.loading.parcel import Parcel
from tdgraph.loading.sources import NotPacked, Source
from tdgraph.packed.select import Selector, positions, wrapped

Ticket = tuple[int, Sequence[Any]]  # a batch's place in the epoch, and its items


def for_transport(fetched: Any) -> Any:
    """In a worker, put each parcel in one block of shared memory. torch would take one for each tensor."""
    if get_worker_info() is None:
        return fetched
    return map_leaves(lambda value: value.bundle(shared=True) if isinstance(value, Parcel) else value, fetched)


class Gather:
    """Copies graphs straight out of packed storage."""

    def __init__(self, source: Source, collater: Collater) -> None:
        self.numbers, self.padding = source.numbers, collater.padding
        self.count = sum(map(len, source.parts)) if source.numbers is None else len(source.numbers)
        self.selector = Selector(source.parts, collater.flat, collater.warned)
        self.numbered = collater.numbered(source.parts[0])
        if len(source.parts) > 1 and not self.selector.is_compiled:
            raise NotPacked("the joined data sets differ in the type, shape or device of a field")

    def __call__(self, items: Sequence[Any]) -> Parcel:
        index = wrapped(positions(items), self.count)
        chosen = index if self.numbers is None else self.numbers[index]
        return Parcel(self.selector(chosen, index, self.padding), self.numbered)


class Fetcher:
    """Stands in for `dataset`, also in `get_worker_info()`, so other attributes are the data set's.

    Args:
        gather: serves a batch's items. Without it, they are read one by one and given to `collate`.
    """

    def __init__(self, dataset: Any, gather: Gather | None, collate: Callable[..., Any]) -> None:
        self.__dict__["_parts"] = dataset, gather, collate

    def __getitems__(self, ticket: Ticket) -> tuple[int, Any]:
        (dataset, gather, collate), (place, items) = self._parts, ticket
        if gather is not None:
            return place, for_transport(gather(items))
        several = getattr(dataset, "__getitems__", None)
        samples = several(items) if several else [dataset[item] for item in items]
        if isinstance(collate, Collater):
            return place, for_transport(collate.pack(samples, list(items)))
        return place, collate(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, self._parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)
        if name == "transform" and value is not None and self._parts[1] is not None:  # from a worker_init_fn
            self.__dict__["_parts"] = self._parts[0], None, self._parts[2]

    def __getitem__(self, item: Any) -> Any:
        return self._parts[0][item]

    def __len__(self) -> int:
        return len(self._parts[0])


class StreamPacker:
    """The `collate_fn` for samples that have no numbers, such as those of an iterable data set."""

    def __init__(self, collate: Callable[..., Any]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> tuple[None, Any]:
        if isinstance(self.collate, Collater):
            return None, for_transport(self.collate.pack(samples))
        return None, self.collate(samples)


def unchanged(fetched: Any) -> Any:
    return fetched
