"""`DataLoader`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, IterDataPipe

from tdgraph.datasets import GraphDataset
from tdgraph.disk.pickling import keep_molecules_whole
from tdgraph.integrations import lightning
from tdgraph.integrations.accelerate import ProxiedAttribute, unwrap_proxy
from tdgraph.internals.torch import set_workers_of, workers_of
from tdgraph.loading import checkpoint
from tdgraph.loading.active_transforms import ActiveTransforms
from tdgraph.loading.budget import BudgetSampler, advance_epoch, check_batch, mark_epoch_used, set_dataset
from tdgraph.loading.checkpoint import derived_generator
from tdgraph.loading.collater import Collater, PygCollater
from tdgraph.loading.fetch import Fetcher, Gather, LazyFetcher, StreamPacker, start_worker, unchanged
from tdgraph.loading.finish import Finisher, batch_steps
from tdgraph.loading.progress import Progress, ProgressTracker
from tdgraph.loading.sampling import ResumableSampler, SamplerSwitch, draw_seed, epoch_owner, length
from tdgraph.loading.sources import NotPacked, Resolver, unwrapped, writable
from tdgraph.loading.stream import Stream, start_stream_worker
from tdgraph.loading.transformed import chain_of
from tdgraph.packed import put
from tdgraph.packed.field import Fields, with_defaults
from tdgraph.packed.pad import Padding
from tdgraph.pyg.chains import takes_batches


def _idle_state() -> dict[str, Any]:
    """The attributes of a loader that has not run, in place of those that cannot be copied or pickled."""
    return {"_inner": None, "_tracker": ProgressTracker(), "_dataset_proxy": None}


class DataLoader(TorchLoader):  # type: ignore[type-arg]
    """A fast replacement for PyG's `DataLoader`: the same arguments, and from the same seed the same batches.

    It is a `torch.utils.data.DataLoader`, with that class's attributes, such as `dataset`, `batch_sampler` and
    `collate_fn`.

    Args:
        dataset: a PyG or torch data set, a list of graphs, or a `GraphBatch`.
        batch_size: the number of graphs in a batch.
        shuffle: draw a new order for each epoch.
        follow_batch: fields that get a `<name>_batch` and a `<name>_ptr` vector. It needs `output="pyg"`.
        exclude_keys: fields to leave out.
        output: "pyg" yields a PyG `Batch`, and "graph_batch" a `GraphBatch`.
        fields: a `Field` for each field whose role should not be inferred, by name.
        device: the device that batches are moved to. For a GPU, each is copied in one piece while the one before is
            in use.
        pad_to: the arguments of `GraphBatch.pad_to`, such as {"nodes": 512, "edges": 1024, "graphs": 33}.
        batch_transform: a transform, or a function that takes and returns a batch. It runs in the main process, after
            the move to `device`. A transform runs before padding, and a function after it. A PyG transform that would
            take the batch for one graph runs on each graph instead.
        with_ids: each batch has `graph_id`, [B]: the position of each graph in `dataset`, and -1 for padding.
        **kwargs: those of `torch.utils.data.DataLoader`. A `collate_fn` is honoured.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import DataLoader
        >>> graphs = [Data(x=torch.ones(size, 4)) for size in (2, 3, 1)]
        >>> [batch.ptr.tolist() for batch in DataLoader(graphs, batch_size=2)]
        [[0, 2, 5], [0, 1]]
    """

    dataset, batch_sampler, collate_fn = ProxiedAttribute(), ProxiedAttribute(), ProxiedAttribute()  # type: ignore
    _collater_class = Collater
    _inner: Any  # torch's loader of the latest epoch
    _tracker: ProgressTracker

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        follow_batch: Collection[str] | None = None,
        exclude_keys: Collection[str] | None = None,
        *,
        output: Literal["pyg", "graph_batch"] = "pyg",
        fields: Fields | None = None,
        device: torch.device | str | int | None = None,
        pad_to: Mapping[str, Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        with_ids: bool = False,
        **kwargs: Any,
    ) -> None:
        if output not in ("pyg", "graph_batch"):
            raise ValueError(f"output is {output!r}; it must be 'pyg' or 'graph_batch'")
        if output == "graph_batch" and follow_batch:
            raise ValueError("follow_batch needs output='pyg'. A GraphBatch has segments(level).index instead.")
        if isinstance(follow_batch, str) or isinstance(exclude_keys, str):
            raise TypeError("follow_batch and exclude_keys take lists of names, not a string")
        if pad_to is not None and not (
            isinstance(pad_to, Mapping) and {"nodes", "edges", "graphs", "sets"} >= set(pad_to)
        ):
            raise ValueError(f"pad_to must be a dict of 'nodes', 'edges', 'graphs' and 'sets', not {pad_to!r}")
        # Trainers build a loader again from the attributes that are named like its arguments.
        self.follow_batch, self.exclude_keys, self.output, self.fields = follow_batch, exclude_keys, output, fields
        self.device, self.pad_to, self.batch_transform, self.with_ids = device, pad_to, batch_transform, with_ids
        padding, exclude = None if pad_to is None else Padding(**pad_to), tuple(exclude_keys or ())
        stored = [part._declarations() for part in unwrapped(unwrap_proxy(dataset)) if isinstance(part, GraphDataset)]
        roles = with_defaults(fields, {key: field for declared in stored for key, field in declared.items()})
        self._collater = self._collater_class(tuple(follow_batch or ()), exclude, output == "pyg", roles, padding)
        self._collater.with_ids = with_ids
        dataset, collate_fn = unwrap_proxy(dataset), unwrap_proxy(kwargs.pop("collate_fn", None))
        if collate_fn is None or type(collate_fn) in (Collater, PygCollater):
            collate_fn = self._collater
            collate_fn.set_dataset(dataset)
        elif output != "pyg" or fields or pad_to is not None or follow_batch or exclude_keys:
            raise ValueError("With a collate_fn, follow_batch, exclude_keys, output, fields and pad_to have no effect")
        super().__init__(dataset, batch_size, shuffle, collate_fn=collate_fn, **kwargs)
        if with_ids and (
            collate_fn is not self._collater or self.batch_sampler is None or isinstance(dataset, IterableDataset)
        ):
            raise ValueError("with_ids needs a data set with positions, a batch size, and no collate_fn")
        set_dataset(self.batch_sampler, dataset)
        self._resolver = Resolver(fields, exclude)
        self.__dict__.update(_idle_state())
        self._loaded: dict[str, Any] | None = None

    def _packed_source(self) -> Resolver | None:
        return self._resolver if self.collate_fn is self._collater else None

    # The steps of a batch, apart. With these, an integration runs the loader's work in a torch loader of its own.

    def _lazy_fetcher(self) -> LazyFetcher:
        return LazyFetcher(self.dataset, self.collate_fn, self._packed_source())

    def _finisher(self) -> Finisher:
        return Finisher(self)

    def _active_transforms(self) -> ActiveTransforms:
        return ActiveTransforms(self)

    def _gather(self) -> Gather:
        if self.collate_fn is not self._collater:
            raise NotPacked("a collate_fn was given")
        if self.batch_sampler is None:
            raise NotPacked("batch_size is None")
        return Gather(self._resolver(self.dataset), self._collater)

    def explain(self) -> str:
        """Say which path the next epoch takes to make its batches, why, and what would be faster."""
        note = self._explain_transforms()
        try:
            selector = self._gather().selector
        except NotPacked as reason:
            return (
                f"collate: graphs are fetched one by one, because {reason}.{note} For the compiled gather, take "
                f"transforms from tdgraph.transforms, or load from GraphBatch.from_pyg(dataset), which applies a "
                f"deterministic transform once."
            )
        return f"gather: {selector.describe()}{note}"

    def _explain_transforms(self) -> str:
        notes, batches = [], self.collate_fn is self._collater and self.batch_sampler is not None
        for head, tail in map(chain_of, unwrapped(self.dataset)):
            notes += [("On each graph", head + tail * (not batches)), ("Once for each batch", tail * batches)]
        steps = batch_steps(self.batch_transform)
        single = [step for step, on_graphs in steps if on_graphs and not takes_batches(step)]
        notes.append(("Of batch_transform, on each graph", single))
        texts = (f" {when}: {', '.join(map(_name, steps))}." for when, steps in notes if steps)
        return "".join(dict.fromkeys(texts))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("output", "fields", "pad_to", "with_ids") and "_collater" in self.__dict__:
            raise ValueError(f"{name} cannot be changed once the loader is built")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state, self._loaded = self._loaded or {}, None
        return _LoaderIterator(self, state)

    def _torch_loader(self, state: Mapping[str, Any]) -> Any:
        """That of a new pass. Persistent workers serve it, unless they were stopped or hold other graphs."""
        inner, has_run = self._inner, self._inner is not None or state.get("started")
        keeps = inner is not None and self.persistent_workers and workers_of(self) is not None
        if not keeps or (isinstance(inner.dataset, Fetcher) and not inner.dataset.is_current()):
            inner = self._inner = self._make_inner()
        # torch draws its workers' seed as it starts them. An earlier pass, or the run that was saved, had that draw.
        drawn = state.get("remainder") is not None or (self.persistent_workers and has_run)
        inner.generator = derived_generator(self.generator, state.get("delivered", 0)) if drawn else self.generator
        return inner

    def _make_inner(self) -> Any:
        """A plain torch loader with the same settings, so that it draws the same random numbers as PyG's."""
        inner = object.__new__(TorchLoader)
        settings = inner.__dict__
        settings.update(self.__dict__, **_idle_state(), _resolver=None)
        set_workers_of(inner, None)
        if self.collate_fn is self._collater and self.device is not None:
            settings["pin_memory"] = False  # `PackedBatch.open` pins what goes to a GPU
        if isinstance(self.dataset, IterableDataset) or self.batch_sampler is None:
            settings["collate_fn"] = StreamPacker(self.collate_fn)
            is_plain_stream = isinstance(self.dataset, IterableDataset) and not isinstance(self.dataset, IterDataPipe)
            if is_plain_stream and self.batch_size and self.collate_fn is self._collater:
                settings["dataset"] = Stream(self.dataset, self.batch_size)
                settings["worker_init_fn"] = functools.partial(start_stream_worker, self.worker_init_fn)
            return inner
        settings.update(
            dataset=Fetcher(self.dataset, self.collate_fn, self._packed_source()),
            batch_sampler=SamplerSwitch(),
            collate_fn=unchanged,
            worker_init_fn=functools.partial(start_worker, self.worker_init_fn),
        )
        return inner

    def __getstate__(self) -> dict[str, Any]:
        idle = object.__new__(TorchLoader)
        idle.__dict__.update(self.__dict__, **_idle_state())
        set_workers_of(idle, None)
        return idle.__dict__

    def state_dict(self) -> dict[str, Any]:
        """The loader's position within its epoch, as tensors and plain values, for `load_state_dict`."""
        return checkpoint.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict`.

        The next loop over the loader gives the rest of the epoch in which `state` was saved. If that was after the
        last batch, it gives the next epoch.
        """
        self._loaded = checkpoint.load(self, state)


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


class _LoaderIterator:
    """One pass of a loader, from `state`."""

    def __init__(self, loader: DataLoader, state: Mapping[str, Any]) -> None:
        self.loader, self.finish, self.tracker = loader, Finisher(loader), loader._tracker
        self.budget = loader.batch_sampler if isinstance(loader.batch_sampler, BudgetSampler) else None
        self.trains = lightning.is_fetching_to_train()
        set_dataset(self.budget, loader.dataset)
        self._start(state)

    def _start(self, state: Mapping[str, Any]) -> None:
        loader, remainder, owner = self.loader, state.get("remainder"), epoch_owner(self.loader.batch_sampler)
        if isinstance(owner, BudgetSampler):
            if remainder is None:
                advance_epoch(owner)
            else:
                owner.epoch = state["epoch"]
        elif owner is not None and remainder is not None:
            owner.set_epoch(remainder.get("epoch", state["epoch"]))
        self.state, self.is_fresh, self.inner = state, True, loader._torch_loader(state)
        self.transforms = ActiveTransforms(loader)
        self.resumable, self.planned = None, owner.epoch if owner is not None else None
        if isinstance(self.inner.batch_sampler, SamplerSwitch):
            self.resumable = ResumableSampler(loader.batch_sampler, length(loader.dataset) or 0, remainder or {})
        self._connect()
        self.progress = Progress(self, self.resumable, 0 if remainder is None else state["delivered"])
        self.tracker.activate(self.progress)
        if self.trains:
            self.tracker.training = self.progress

    def _connect(self) -> None:
        inner = self.inner
        if self.resumable is not None:
            inner.batch_sampler.resumable = self.resumable
        if self.resumable is None or inner.num_workers or inner.pin_memory:
            if inner.num_workers:
                keep_molecules_whole()
                put.copied[self] = put.private_storages(writable(self.loader.dataset))
            self.items = iter(inner)
            if inner is self.loader._inner:
                set_workers_of(self.loader, workers_of(inner))
        else:  # torch's iterator would cost a fifth of a small batch. This is all that it does here.
            self.items = map(inner.dataset.__getitems__, self.resumable)
            draw_seed(inner.generator)

    def __iter__(self) -> _LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def _reactivate(self) -> None:
        """Another pass has run since this one's last batch, perhaps on the same workers."""
        self.tracker.activate(self.progress)
        if self.resumable is not None and self.inner.batch_sampler.resumable is not self.resumable:
            self._connect()

    def __next__(self) -> Any:
        loader, budget, is_resumed = self.loader, self.budget, self.state.get("remainder") is not None
        if self.progress.has_ended:
            raise StopIteration
        if self.tracker.latest is not self.progress:
            self._reactivate()
        elif self.is_fresh and not is_resumed and budget is not None and budget.epoch != self.planned:
            self._start(self.state)  # set_epoch was called after iter
        progress, resumable, was_fresh, self.is_fresh = self.progress, self.resumable, self.is_fresh, False
        try:
            position, fetched = next(self.items)
        except StopIteration:
            progress.has_ended = True
            put.copied.pop(self, None)
            del self.transforms
            if not (was_fresh and is_resumed):
                raise
            self._start({})  # saved after the last batch, which a sampler without a length could not tell
            return next(self)
        if loader.batch_transform is not self.finish.transform:
            self.finish.choose(loader.batch_transform)
            self.transforms = ActiveTransforms(loader)
        batch = self.finish(fetched)
        if self.transforms.marks:
            self.transforms.mark(batch)
        if budget is not None and loader.pad_to is None:
            fetcher = self.inner.dataset
            if fetcher.gather is None or fetcher.has_batch_steps:
                check_batch(budget, fetched)
        progress.delivered += 1
        if self.inner.num_workers and progress.delivered == length(loader):
            put.copied.pop(self, None)
        if resumable is not None:
            resumable.deliver(position)
            if budget is not None and budget.epoch == resumable.epoch:
                mark_epoch_used(budget, progress.delivered)
        return batch
