"""Accelerate's `accelerator.prepare` and `skip_first_batches`.

They build a plain torch loader from the `dataset`, `batch_sampler` and `collate_fn` of ours, and offer no hook to keep
its other options. For those two callers alone, the three attributes are proxies that carry the gather and the options.
Taken out of that loader and used apart, the data set and the `collate_fn` do what their originals do.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tdgraph.integrations.callers import is_in


class _Rebuild(NamedTuple):
    """The loader that Accelerate is building."""

    processes: int  # that it shards for
    is_stateful: bool


def _rebuild() -> _Rebuild | None:
    """None unless the function that asks was called by `accelerator.prepare` or by `skip_first_batches`."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:  # a frame of its own until Python 3.12
        frame = frame.f_back
    if is_in(frame, "accelerate.data_loader", "prepare_data_loader"):
        return _Rebuild(frame.f_locals["num_processes"] or 1, bool(frame.f_locals.get("use_stateful_dataloader")))
    return _Rebuild(1, False) if is_in(frame, "accelerate.data_loader", "skip_first_batches") else None


def _receiving_collate_fn() -> Any:
    """If the function that asks was called by a torch loader, the `collate_fn` that will be given its result."""
    frame = sys._getframe(2)
    return frame.f_locals["self"].collate_fn if is_in(frame, "data._utils.fetch", "fetch") else None


class ProxiedAttribute:
    """An attribute of tdgraph's loader. Accelerate reads a proxy of its value, and everyone else the value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, loader: Any, value: Any) -> None:
        loader.__dict__[self.name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if self.name not in loader.__dict__:
            raise AttributeError(self.name)
        value, rebuild = loader.__dict__[self.name], _rebuild()
        if rebuild is None:
            return value
        is_batched = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        if self.name == "collate_fn":
            return _CollateProxy(loader, loader._dataset_proxy if is_batched else None)
        if not is_batched:
            return value
        if self.name == "dataset":  # Accelerate reads it before the other two, which need this proxy
            loader._dataset_proxy = _DatasetProxy(loader)
            return loader._dataset_proxy
        return _BatchSamplerProxy(value, loader._dataset_proxy, rebuild)


class _Proxy:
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


def unwrap_proxy(value: Any) -> Any:
    return value._real if isinstance(value, _Proxy) else value


class _Fetched(NamedTuple):
    batch: Any


class _DatasetProxy(_Proxy, Dataset[Any]):
    """It fetches whole batches for its own `_CollateProxy`, and separate samples for any other `collate_fn`."""

    def __init__(self, loader: Any) -> None:
        self._real, self._fetcher = loader.dataset, loader._lazy_fetcher()

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, index: Any) -> Any:
        return self._real[index]

    def __getitems__(self, items: Any) -> Any:
        collate_fn = _receiving_collate_fn()
        if isinstance(collate_fn, _CollateProxy) and collate_fn._dataset is self:
            return _Fetched(self._fetcher.batch(items))
        return self._fetcher.samples(items)


class _BatchSamplerProxy(_Proxy):
    """Accelerate deals the batches out in turn, so a `BudgetSampler` gives it those of all ranks."""

    def __init__(self, real: Any, dataset: _DatasetProxy, rebuild: _Rebuild) -> None:
        self._dataset = dataset
        self._ranks = rebuild.processes if hasattr(real, "_batches_of_all_ranks") else 1
        self._real = real._with_replicas(self._ranks) if self._ranks > 1 else real
        if self._ranks > 1 and rebuild.is_stateful and real.shuffle:
            warnings.warn(
                "With several processes, Accelerate's state leaves out the epoch of a BudgetSampler. Call "
                "set_epoch(epoch) on the prepared loader before each epoch, or a resumed one may repeat graphs.",
                stacklevel=3,
            )

    def __len__(self) -> int:
        return len(self._real) * self._ranks

    def __iter__(self) -> Iterator[Any]:
        self._dataset._fetcher.reset()
        return self._real._batches_of_all_ranks() if self._ranks > 1 else iter(self._real)


class _CollateProxy(_Proxy):
    """It finishes what `dataset` has fetched. Without one, as for a stream, it finishes any samples."""

    def __init__(self, loader: Any, dataset: _DatasetProxy | None) -> None:
        self._real, self._dataset, self._finish = loader.collate_fn, dataset, loader._finisher()
        self._pack = loader._collater.pack if self._finish.is_packed else loader.collate_fn
        self._transforms = loader._active_transforms()  # `put` knows of them while this lives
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
