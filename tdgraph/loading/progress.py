"""Which batches of an epoch have been delivered, and going on from there."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from tdgraph.loading.budget import BudgetSampler
from tdgraph.loading.fetch import Run, Ticket


def epoch_keeper(batch_sampler: Any) -> Any:
    """The sampler whose `epoch` decides the order, if there is one."""
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int):
            return sampler
    return None


def identity(loader: Any) -> dict[str, Any]:
    """What a position within an epoch depends on."""
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        return {}
    batch_sampler, found = loader.batch_sampler, {"graphs": len(loader.dataset)}
    sampler = getattr(batch_sampler, "sampler", batch_sampler)
    for name in ("batch_size", "drop_last", "seed", "num_replicas", "shuffle", "max_nodes", "max_edges", "max_graphs"):
        value = getattr(batch_sampler, name, getattr(sampler, name, None))
        if hasattr(value, "__index__"):
            found[name] = int(value)  # type: ignore[arg-type]
    return {"sampler": type(sampler).__name__, **found}


def generators(loader: Any) -> dict[str, torch.Generator]:
    """Those that decide the order, other than torch's global one."""
    owners = {"loader": loader, "sampler": getattr(loader.batch_sampler, "sampler", loader.sampler)}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


def side_generator(generator: torch.Generator | None, step: int) -> torch.Generator:
    """A generator that depends on the state of another, or of the global one, and leaves that as it is."""
    side = torch.Generator().set_state((generator or torch.default_generator).get_state())
    return side.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=side)) ^ step)


def _can_replay(batch_sampler: Any) -> bool:
    """Whether it gives the same batches each time in one epoch. Its position then holds for every rank."""
    if type(batch_sampler) is BatchSampler:
        return isinstance(batch_sampler.sampler, (SequentialSampler, DistributedSampler))
    return isinstance(batch_sampler, BudgetSampler)


def _batches(batch_sampler: Any, count: int) -> Iterable[Any]:
    """What `batch_sampler` yields for `count` items. torch's own take a step in Python for each item."""
    if type(batch_sampler) is BatchSampler:
        sampler = batch_sampler.sampler
        shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler.num_samples == count
        if (shuffles or type(sampler) is SequentialSampler) and len(sampler.data_source) == count > 0:  # type: ignore
            return _runs(batch_sampler, count, shuffles)
    return batch_sampler


def _runs(batch_sampler: Any, count: int, shuffles: bool) -> Iterator[Run]:
    """It draws the same random numbers as `RandomSampler`, at the same moments."""
    size, given = batch_sampler.batch_size, getattr(batch_sampler.sampler, "generator", None)
    if shuffles:
        generator = given or torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(count, generator=generator, device=generator.device).numpy(force=True)
    else:
        order = np.arange(count, dtype=np.int64)
    full = count - count % size
    for start in range(0, full, size):
        yield Run(order[start : start + size])
    if shuffles and given is not None:
        torch.randperm(count, generator=given, device=given.device)  # it draws a second order, and takes none of it
    if full < count and not batch_sampler.drop_last:
        yield Run(order[full:])


class Tickets:
    """The batch sampler that torch's loader sees. It numbers the batches and knows which are outstanding."""

    def __init__(self, batch_sampler: Iterable[Sequence[Any]], count: int) -> None:
        self.batch_sampler, self.count = batch_sampler, count  # the length of the data set, or 0 if it has none
        self.resume: dict[str, Any] | None = None
        self.start()

    def start(self, resume: dict[str, Any] | None = None) -> None:
        """Begin an epoch; with `resume`, a result of `remainder`, the rest of one."""
        self.resume = resume
        self._source: Iterator[Ticket] = iter(())
        self._ahead: deque[Ticket] = deque()  # taken from the source by `remainder`, and not yet handed out
        self.outstanding: dict[int, Iterable[Any]] = {}
        self._next = 0

    def __len__(self) -> int:
        return len(self.batch_sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Ticket]:
        resume = self.resume
        self.start(resume)
        if resume is None:
            self._source = enumerate(_batches(self.batch_sampler, self.count))
        elif "items" in resume:
            self._source = enumerate(each.tolist() for each in resume["items"].split(resume["sizes"].tolist()))
        else:
            first, again = resume["next"], set(resume["outstanding"])
            self._source = (each for each in enumerate(self.batch_sampler) if each[0] >= first or each[0] in again)
        return self._hand_out(self._source, self._ahead, self.outstanding)

    def _hand_out(
        self, source: Iterator[Ticket], ahead: deque[Ticket], outstanding: dict[int, Iterable[Any]]
    ) -> Iterator[Ticket]:
        while (ticket := ahead.popleft() if ahead else next(source, None)) is not None:
            outstanding[ticket[0]] = ticket[1]
            if outstanding is self.outstanding:  # else it serves an earlier iterator that is still in use
                self._next = ticket[0] + 1
            yield ticket

    def remainder(self) -> dict[str, Any] | None:
        """What is left of the epoch, or None if that cannot be said."""
        resume = self.resume or {}
        if _can_replay(self.batch_sampler):
            waiting = [place for place in resume.get("outstanding", ()) if place >= self._next]
            return {"next": max(self._next, resume.get("next", 0)), "outstanding": [*self.outstanding, *waiting]}
        try:
            len(self.batch_sampler if isinstance(self.batch_sampler, Sized) else None)  # type: ignore[arg-type]
        except TypeError:
            return None  # it may never end
        self._ahead.extend(self._source)
        batches = list(map(list, [*self.outstanding.values(), *(items for _, items in self._ahead)]))
        items = list(itertools.chain.from_iterable(batches))
        if not all(hasattr(item, "__index__") for item in items):
            return None
        return {
            "items": torch.tensor(items, dtype=torch.int64),
            "sizes": torch.tensor(list(map(len, batches)), dtype=torch.int64),
        }
