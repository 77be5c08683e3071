"""What Accelerate is shown of a loader.

`accelerator.prepare` and `skip_first_batches` build a plain torch loader from the `dataset`, `batch_sampler` and
`collate_fn` of ours. For those calls alone, the three are stand-ins that carry the gather and the other options.
Taken out of that loader and used apart, the data set and the `collate_fn` do what their originals do.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tdgraph.internals.frameworks import Rebuild, accelerate_rebuild, receiving_collate_fn
from tdgraph.loading.budget import BudgetSampler, batches_of_all_ranks
from tdgraph.loading.fetch import Fetcher
from tdgraph.loading.finish import Finisher
from tdgraph.loading.served import Served
from tdgraph.loading.sources import fetch_samples


class ShownToAccelerate:
    """An ordinary attribute of a loader, but for Accelerate."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, loader: Any, value: Any) -> None:
        loader.__dict__[self.name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if self.name not in loader.__dict__:
            raise AttributeError(self.name)
        value, rebuild = loader.__dict__[self.name], accelerate_rebuild()
        if rebuild is None:
            return value
        is_batched = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        if self.name == "collate_fn":
            return _Collate(loader, loader._shown if is_batched else None)
        if not is_batched:
            return value
        if self.name == "dataset":
            loader._shown = _Dataset(loader)
            return loader._shown
        return _BatchSampler(value, loader._shown, rebuild)


class _StandIn:
    _real: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            self.__dict__[name] = value
        else:
            setattr(self._real, name, value)


def original(value: Any) -> Any:
    return value._real if isinstance(value, _StandIn) else value


class _Fetched(NamedTuple):
    batch: Any


class _Dataset(_StandIn, Dataset[Any]):
    """It fetches whole batches, by the path that it chooses at the first of each epoch."""

    def __init__(self, loader: Any) -> None:
        self._real, self._options = loader.dataset, (loader.collate_fn, loader._packed_source())
        self._fetcher: Fetcher | None = None

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, index: Any) -> Any:
        return self._real[index]

    def __getitems__(self, items: Any) -> Any:
        collate_fn = receiving_collate_fn()
        if not (isinstance(collate_fn, _Collate) and collate_fn._dataset is self):
            return fetch_samples(self._real, items)
        self._fetcher = self._fetcher or Fetcher(self._real, *self._options)
        return _Fetched(self._fetcher.fetch(items))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fetcher": None}


class _BatchSampler(_StandIn):
    """Accelerate deals the batches out in turn, so a `BudgetSampler` gives it those of all ranks."""

    def __init__(self, real: Any, dataset: _Dataset, rebuild: Rebuild) -> None:
        self._real, self._dataset = real, dataset
        self._ranks = rebuild.processes if isinstance(real, BudgetSampler) else 1
        if self._ranks > 1 and real.num_replicas != self._ranks:
            self._real = object.__new__(type(real))  # `copy.copy` would leave out the data set, as a pickle does
            vars(self._real).update(vars(real), _replicas=self._ranks)
        if self._ranks > 1 and rebuild.is_stateful and real.shuffle:
            warnings.warn(
                "With several processes, Accelerate's state leaves out the epoch of a BudgetSampler. Call "
                "set_epoch(epoch) on the prepared loader before each epoch, or a resumed one may repeat graphs.",
                stacklevel=3,
            )

    def __len__(self) -> int:
        return len(self._real) * self._ranks

    def __iter__(self) -> Iterator[Any]:
        self._dataset._fetcher = None
        return batches_of_all_ranks(self._real) if self._ranks > 1 else iter(self._real)


class _Collate(_StandIn):
    """It finishes what `dataset` has fetched. Without one, as for a stream, it finishes any samples."""

    def __init__(self, loader: Any, dataset: _Dataset | None) -> None:
        self._real, self._dataset, self._finish = loader.collate_fn, dataset, Finisher(loader)
        self._pack = loader._collater.pack if self._finish.is_packed else loader.collate_fn
        self._served = Served(loader, vars(loader)["dataset"], self._real)
        if loader.num_workers and (loader.device is not None or loader.batch_transform is not None):
            warnings.warn(
                "Under Accelerate and with workers, batch_transform runs in the workers, on the CPU, and only "
                "accelerator.prepare chooses the device. With num_workers=0, both hold as they are given.",
                stacklevel=3,
            )

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is not None:
            self._finish.device = None
        if type(samples) is _Fetched:
            return self._finish(samples.batch)
        return self._finish(self._pack(samples)) if self._dataset is None else self._real(samples)
