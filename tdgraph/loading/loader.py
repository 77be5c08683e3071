"""`DataLoader`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

from tdgraph.loading.budget import BudgetSampler, advance, count_use
from tdgraph.loading.collater import Collater, PygCollater
from tdgraph.loading.fetch import Fetcher, Gather, StreamPacker, start_worker, unchanged
from tdgraph.loading.prefetch import Prefetch, send
from tdgraph.loading.progress import Tickets, epoch_keeper, generators, identity, side_generator
from tdgraph.loading.sources import NotPacked, Resolver
from tdgraph.packed.field import Fields
from tdgraph.packed.pad import Padding

STATE_VERSION = 1


class DataLoader(TorchLoader):  # type: ignore[type-arg]
    """Takes the arguments of PyG's `DataLoader`, and from the same seed yields the same batches.

    Args:
        output: "pyg" yields a PyG `Batch`, and "graph_batch" a `GraphBatch`.
        fields: declared roles, by field name.
        device: where batches arrive. For a GPU, each is copied in one piece while the one before is in use.
        pad_to: the arguments of `GraphBatch.pad_to`, such as {"nodes": 512, "edges": 1024, "graphs": 33}.
        batch_transform: a function of each whole batch. It runs in the main process, after the move to `device`.
        kwargs: those of `torch.utils.data.DataLoader`. A `collate_fn` is honoured.
    """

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
        # Lightning builds a loader again from the attributes that are named like its arguments.
        self.follow_batch, self.exclude_keys, self.output, self.fields = follow_batch, exclude_keys, output, fields
        self.device, self.pad_to, self.batch_transform = device, pad_to, batch_transform
        padding, exclude = None if pad_to is None else Padding(**pad_to), tuple(exclude_keys or ())
        self._collater = Collater(tuple(follow_batch or ()), exclude, output == "pyg", fields, padding)
        collate_fn = kwargs.pop("collate_fn", None)
        if collate_fn is None or type(collate_fn) in (Collater, PygCollater):
            collate_fn = self._collater
        elif output != "pyg" or fields or pad_to is not None or follow_batch or exclude_keys:
            raise ValueError("With a collate_fn, follow_batch, exclude_keys, output, fields and pad_to have no effect")
        super().__init__(dataset, batch_size, shuffle, collate_fn=collate_fn, **kwargs)
        self._resolver = Resolver(fields, exclude)
        self._inner: Any = None  # torch's loader of the latest epoch
        self._running = False  # the latest epoch has begun, and has not run out
        self._delivered = 0
        self._loaded: dict[str, Any] | None = None

    def _gather(self) -> Gather:
        if self.collate_fn is not self._collater:
            raise NotPacked("a collate_fn was given")
        if self.batch_sampler is None:
            raise NotPacked("batch_size is None")
        return Gather(self._resolver(self.dataset), self._collater)

    def explain(self) -> str:
        """How the next epoch will make its batches, why, and what would be faster."""
        try:
            selector = self._gather().selector
        except NotPacked as reason:
            return (
                f"collate: graphs are fetched one by one, because {reason}. For the compiled gather, load from "
                f"GraphBatch.from_pyg(dataset), which applies a deterministic transform once, and give a random "
                f"one as batch_transform=, which runs on whole batches."
            )
        return f"gather: {selector.describe()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("output", "fields", "pad_to") and "_collater" in self.__dict__:
            raise ValueError(f"{name} cannot be changed once the loader is built")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state, self._loaded = self._loaded or {}, None
        keeper = epoch_keeper(self.batch_sampler)
        if state.get("remainder") is None:
            if isinstance(keeper, BudgetSampler):
                advance(keeper)
        elif isinstance(keeper, BudgetSampler):
            keeper.epoch = state["epoch"]
        elif keeper is not None:
            keeper.set_epoch(state["epoch"])
        return _Epoch(self, state)

    def _start(self, state: Mapping[str, Any]) -> tuple[Iterator[Any], dict[int, Any]]:
        """The fetched batches of a new epoch, each with its place; and those that are outstanding."""
        remainder = state.get("remainder")
        if self._inner is None or not self.persistent_workers:
            self._inner = self._make_inner()
        inner = self._inner
        self._running, self._delivered = True, 0 if remainder is None else state["delivered"]
        # torch draws its workers' seed as it starts them. The run that saved `state` may have had that draw.
        drawn = remainder is not None or (self.persistent_workers and state.get("started"))
        inner.generator = side_generator(self.generator, self._delivered) if drawn else self.generator
        if not isinstance(inner.batch_sampler, Tickets):
            return iter(inner), {}
        inner.batch_sampler.start(remainder)
        if inner.num_workers or inner.pin_memory:
            return iter(inner), inner.batch_sampler.outstanding
        # torch's iterator would cost a fifth of a small batch. This is all that it does here.
        tickets = iter(inner.batch_sampler)
        torch.empty((), dtype=torch.int64).random_(generator=inner.generator)
        return map(inner.dataset.__getitems__, tickets), inner.batch_sampler.outstanding

    def _make_inner(self) -> Any:
        """A plain torch loader with the same settings, so that it draws the same random numbers as PyG's."""
        inner = object.__new__(TorchLoader)
        settings = inner.__dict__
        settings.update(self.__dict__, _inner=None, _resolver=None)
        if self.collate_fn is self._collater and self.device is not None:
            settings["pin_memory"] = False  # `Parcel.send` pins what goes to a GPU
        if isinstance(self.dataset, IterableDataset) or self.batch_sampler is None:
            settings["collate_fn"] = StreamPacker(self.collate_fn)
            return inner
        settings.update(
            dataset=Fetcher(
                self.dataset, self.collate_fn, self._resolver if self.collate_fn is self._collater else None
            ),
            batch_sampler=Tickets(self.batch_sampler, len(self.dataset) if isinstance(self.dataset, Sized) else 0),
            collate_fn=unchanged,
            worker_init_fn=functools.partial(start_worker, self.worker_init_fn),
        )
        return inner

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_inner": None, "_running": False}

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as tensors and plain values. `load_state_dict` goes on from there."""
        if self._loaded is not None:
            return dict(self._loaded)
        state = {"version": STATE_VERSION, "order": identity(self), "started": self._inner is not None}
        if self._running:
            tickets = self._inner.batch_sampler
            remainder = tickets.remainder() if isinstance(tickets, Tickets) else None
            if remainder is None or self._delivered < len(self):  # trainers stop at the last batch, and move on
                state.update(delivered=self._delivered, remainder=remainder)
        if (keeper := epoch_keeper(self.batch_sampler)) is not None:
            state["epoch"] = keeper.epoch
        if isinstance(keeper, BudgetSampler):
            state["epoch_used"] = keeper._used
        state["generators"] = {name: generator.get_state() for name, generator in generators(self).items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next epoch the rest of the one in which `state` was taken; after its last batch, the next one."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"This is no state of tdgraph's DataLoader of version {STATE_VERSION}")
        if state.get("remainder") is not None:
            then, now = state["order"], identity(self)
            # A remainder that lists its graphs does not depend on the sampler.
            for name in ("graphs", "batch_size") if "items" in state["remainder"] else {**then, **now}:
                if then.get(name) != now.get(name):
                    raise ValueError(
                        f"The state was saved with {name}={then.get(name)}, but now {name}={now.get(name)}"
                    )
        elif state.get("delivered"):
            warnings.warn("This loader cannot resume within an epoch, so it starts a whole one", stacklevel=2)
        keeper = epoch_keeper(self.batch_sampler)
        if isinstance(keeper, BudgetSampler) and "epoch_used" in state:
            keeper.epoch, keeper._used = state["epoch"], state["epoch_used"]
        for name, generator in generators(self).items():
            if name in state["generators"]:
                generator.set_state(state["generators"][name].cpu())
        self._loaded = dict(state)


class _Epoch:
    """One pass of a loader, from `state`."""

    def __init__(self, loader: DataLoader, state: Mapping[str, Any]) -> None:
        self.loader, self.state = loader, state
        self.device = None if loader.device is None else torch.empty(0, device=loader.device).device
        self.ahead = self.device is not None and self.device.type == "cuda"
        self.budget = loader.batch_sampler if isinstance(loader.batch_sampler, BudgetSampler) else None
        self._start()

    def _start(self) -> None:
        items, self.outstanding = self.loader._start(self.state)
        self.items = Prefetch(items, self.device) if self.device is not None and self.ahead else items
        self.inner = self.loader._inner
        # The epoch of a BudgetSampler, until a batch of it has been asked for.
        self.planned = None if self.budget is None or self.state.get("remainder") else self.budget.epoch

    def __iter__(self) -> _Epoch:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        loader, budget = self.loader, self.budget
        if budget is not None and self.planned is not None:
            if budget.epoch != self.planned and loader._inner is self.inner:  # Lightning calls set_epoch after iter
                self._start()
            self.planned = None
        try:
            place, fetched = next(self.items)
        except StopIteration:
            if loader._inner is self.inner:
                loader._running = False
            raise
        if self.device is not None and not self.ahead:
            send(fetched, self.device)
        own = loader.collate_fn is loader._collater
        batch = loader._collater.deliver(fetched, self.device) if own or self.device is not None else fetched
        if loader.batch_transform is not None:
            batch = loader.batch_transform(batch)
            if batch is None:
                raise TypeError("batch_transform returned None. It must return the batch.")
        self.outstanding.pop(place, None)
        if loader._inner is self.inner:
            loader.__dict__["_delivered"] += 1  # past torch's slow __setattr__
            if budget is not None:
                count_use(budget, loader._delivered)
        return batch
