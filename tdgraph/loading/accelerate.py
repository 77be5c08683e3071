"""What Accelerate is shown of a loader.

`accelerator.prepare` builds a plain torch loader from the `dataset`, `batch_sampler` and `collate_fn` of ours.
For that call alone, those three are stand-ins that carry the gather and the other options.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from tdgraph.internals.frameworks import accelerate_processes
from tdgraph.loading.budget import BudgetSampler, batches_of_all_ranks
from tdgraph.loading.fetch import Fetcher
from tdgraph.loading.finish import Finisher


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
        value, processes = loader.__dict__[self.name], accelerate_processes()
        if processes is None:
            return value
        is_batched = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        if self.name == "collate_fn":
            return _Collate(loader, is_batched)
        if not is_batched:
            return value
        if self.name == "dataset":
            loader._shown = _Dataset(loader)
            return loader._shown
        return _BatchSampler(value, loader._shown, processes)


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


class _Dataset(_StandIn):
    """It fetches whole batches, by the path that it chooses at the first of each epoch."""

    def __init__(self, loader: Any) -> None:
        self._real, self._options = loader.dataset, (loader.collate_fn, loader._packed_source())
        self._fetcher: Fetcher | None = None

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, index: Any) -> Any:
        return self._real[index]

    def __getitems__(self, items: Any) -> Any:
        self._fetcher = self._fetcher or Fetcher(self._real, *self._options)
        return self._fetcher.fetch(items)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fetcher": None}


class _BatchSampler(_StandIn):
    """Accelerate deals the batches out in turn, so a `BudgetSampler` gives it those of all ranks."""

    def __init__(self, real: Any, dataset: _Dataset, processes: int) -> None:
        self._real, self._dataset = real, dataset
        self._ranks = processes if isinstance(real, BudgetSampler) else 1
        if self._ranks > 1 and real.num_replicas != processes:
            self._real = copy.copy(real)
            self._real._replicas = processes

    def __len__(self) -> int:
        return len(self._real) * self._ranks

    def __iter__(self) -> Iterator[Any]:
        self._dataset._fetcher = None
        return batches_of_all_ranks(self._real) if self._ranks > 1 else iter(self._real)


class _Collate:
    def __init__(self, loader: Any, is_fetched: bool) -> None:
        self.finish = Finisher(loader)
        self.pack = loader._collater.pack if self.finish.is_packed else loader.collate_fn
        self.is_fetched = is_fetched
        if loader.num_workers and (loader.device is not None or loader.batch_transform is not None):
            warnings.warn(
                "Under Accelerate and with workers, batch_transform runs in the workers, on the CPU, and Accelerate "
                "chooses the device. With num_workers=0, both hold as they are given.",
                stacklevel=3,
            )

    def __call__(self, fetched: Any) -> Any:
        if get_worker_info() is not None:
            self.finish.device = None
        return self.finish(fetched if self.is_fetched else self.pack(fetched))
