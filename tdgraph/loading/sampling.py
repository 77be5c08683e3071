"""Track which batches of an epoch were delivered, and resume from there. Saving draws nothing from a sampler.

What is left of an epoch is a *remainder*. It is a dict in one of three forms, whose keys are those of checkpoints:

    next, outstanding           positions, for a sampler that gives the same batches each time, on every rank
    items, sizes                the batches themselves, where they are known already
    next, outstanding, replay   positions, and the state of a `SamplerRecorder`, for any other sampler. In case the
                                sampler does not repeat, also the batches that are `coming`, if they can be read, or
                                else those that were `seen`
"""

from __future__ import annotations

import itertools
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from tdgraph.loading.budget import BudgetSampler
from tdgraph.loading.fetch import IndexArray, NumberedBatch
from tdgraph.loading.sampler_recorder import SamplerRecorder

Remainder = dict[str, Any]
Outstanding = Mapping[int, Iterable[Any]]  # the batches that were handed out and not delivered, by position


def epoch_owner(batch_sampler: Any) -> Any:
    """The sampler whose `epoch` decides the order, if there is one."""
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int):
            return sampler
    return None


def length(sized: Any) -> int | None:
    """None where it is undefined, which PyG's `DynamicBatchSampler` says by a ValueError."""
    try:
        return len(sized)
    except (TypeError, ValueError, NotImplementedError):
        return None


def draw_seed(generator: torch.Generator | None) -> int:
    """As torch draws one for its workers, or for a shuffle."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def draw_unused_permutation(batch_sampler: Any) -> None:
    """A `RandomSampler` that was given a generator draws this as it runs out, and takes none of it."""
    sampler = getattr(batch_sampler, "sampler", None)
    if isinstance(sampler, RandomSampler) and (generator := sampler.generator) is not None:
        torch.randperm(len(sampler), generator=generator, device=generator.device)


def is_repeatable(batch_sampler: Any) -> bool:
    """Whether it gives the same batches each time in one epoch. Its position then holds for every rank."""
    if type(batch_sampler) is BatchSampler:
        return type(batch_sampler.sampler).__iter__ in (SequentialSampler.__iter__, DistributedSampler.__iter__)
    return getattr(type(batch_sampler), "__iter__", None) is BudgetSampler.__iter__


def _plain_sampler(batch_sampler: Any, count: int) -> Any:
    """The sampler within torch's own `BatchSampler`, if it gives each of `count` items once."""
    sampler = batch_sampler.sampler if type(batch_sampler) is BatchSampler else None
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler.num_samples == count
    whole = (shuffles or type(sampler) is SequentialSampler) and len(sampler.data_source) == count > 0  # type: ignore
    return sampler if whole else None


def _runs(order: np.ndarray, batch_sampler: Any) -> Iterator[IndexArray]:
    size = batch_sampler.batch_size
    stop = len(order) - len(order) % size if batch_sampler.drop_last else len(order)
    return (IndexArray(order[start : start + size]) for start in range(0, stop, size))


def _encode_batches(batches: Iterable[Iterable[Any]]) -> Remainder | None:
    lists = list(map(list, batches))
    items = list(itertools.chain.from_iterable(lists))
    if not all(hasattr(item, "__index__") for item in items):
        return None
    return {
        "items": torch.tensor(items, dtype=torch.int64, device="cpu"),
        "sizes": torch.tensor(list(map(len, lists)), dtype=torch.int64, device="cpu"),
    }


def _decode_batches(listing: Remainder) -> list[list[int]]:
    return [batch.tolist() for batch in listing["items"].split(listing["sizes"].tolist())]


class _ByPosition:
    """The batches of a repeatable sampler, less those that `resume` says were delivered."""

    def __init__(self, batches: Iterable[Any], resume: Remainder) -> None:
        self.batches, self.next, self.waiting = iter(batches), resume.get("next", 0), {*resume.get("outstanding", ())}

    def __iter__(self) -> Iterator[NumberedBatch]:
        for position, items in enumerate(self.batches):
            if position >= self.next or position in self.waiting:
                self.next = max(self.next, position + 1)
                self.waiting.discard(position)
                yield position, items

    def remainder(self, outstanding: Outstanding) -> Remainder | None:
        return {"next": self.next, "outstanding": sorted([*outstanding, *self.waiting])}


class _Listed:
    """Batches that are known in advance.

    Args:
        redraw: `draw_unused_permutation` is still to come, when so many batches are left.
    """

    def __init__(self, batch_sampler: Any, batches: Iterable[Any], redraw: int | None = None) -> None:
        self.batch_sampler, self.batches, self.redraw = batch_sampler, deque(batches), redraw

    def __iter__(self) -> Iterator[NumberedBatch]:
        for position in itertools.count():
            if len(self.batches) == self.redraw:
                self.redraw = None
                draw_unused_permutation(self.batch_sampler)
            if not self.batches:
                return
            yield position, self.batches.popleft()

    def remainder(self, outstanding: Outstanding) -> Remainder | None:
        listing = _encode_batches([*outstanding.values(), *self.batches])
        return listing and {**listing, "redraw": self.redraw}


class _Shuffled(_Listed):
    """torch's plain shuffle, with the same random numbers at the same moments, and no Python step for each item."""

    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler, ())
        self.drawn = False

    def __iter__(self) -> Iterator[NumberedBatch]:
        batch_sampler, count = self.batch_sampler, len(self.batch_sampler.sampler)
        generator = batch_sampler.sampler.generator or torch.Generator().manual_seed(draw_seed(None))
        order = torch.randperm(count, generator=generator, device=generator.device).numpy(force=True)
        self.batches, self.drawn = deque(_runs(order, batch_sampler)), True
        self.redraw = len(self.batches) - count // batch_sampler.batch_size
        yield from super().__iter__()

    def remainder(self, outstanding: Outstanding) -> Remainder | None:
        return super().remainder(outstanding) if self.drawn else _Recorded(self.batch_sampler, {}).remainder({})


class _Recorded:
    """The batches of any other sampler. It is asked for each only when that is due, as torch would ask."""

    def __init__(self, batch_sampler: Any, resume: Remainder) -> None:
        self.batch_sampler, self.resume = batch_sampler, resume
        self.recorder = SamplerRecorder(batch_sampler, resume.get("replay"))
        self.repeated: dict[int, Any] = {}
        self.taken: list[Any] | None = None if length(batch_sampler) is None else []  # else it may never end
        self.fallback: _Listed | None = None

    def __iter__(self) -> Iterator[NumberedBatch]:
        first = self._fast_forward() if self.resume else 0
        if self.fallback is not None:
            yield from self.fallback
            return
        for position in list(self.repeated):
            yield position, self.repeated.pop(position)
        for position, items in enumerate(self.recorder, first):
            if self.taken is not None:
                self.taken.append(items)
            yield position, items

    def _fast_forward(self) -> int:
        resume, (batches, is_same) = self.resume, self.recorder.fast_forward()
        if resume.get("coming") is not None:
            again = [batches[position] for position in resume["outstanding"] if position < len(batches)]
            coming, now = _decode_batches(resume["coming"]), self.recorder.peek()
            if not is_same or now is None or list(map(list, [*again, *now])) != coming:
                self.fallback = _Listed(self.batch_sampler, coming)
        elif not is_same and resume.get("seen") is not None:
            self.fallback = _Listed(self.batch_sampler, self._unseen([*batches, *self.recorder], resume["seen"]))
        elif not is_same:
            warn_of_whole_epoch()
            self.recorder, batches = SamplerRecorder(self.batch_sampler), []
        self.repeated = {position: batches[position] for position in resume["outstanding"] if position < len(batches)}
        self.resume, self.taken = {}, None if self.taken is None else batches
        return len(batches)

    def _unseen(self, batches: list[Any], delivered: Remainder) -> list[list[int]]:
        """The sampler has another order now. Its `batches`, less the items that were delivered."""
        seen, rest = Counter(delivered["items"].tolist()), list[list[int]]()
        for items in batches:
            rest.append([])
            for item in map(int, items):
                if seen[item] > 0:
                    seen[item] -= 1
                else:
                    rest[-1].append(item)
        fault = "The sampler does not repeat the order in which the state was saved"
        advice = "Let it draw from a global generator, or from one that is its attribute."
        if seen.total():
            raise ValueError(f"{fault}, and has other graphs now, so the rest of that epoch is unknown. {advice}")
        warnings.warn(f"{fault}, so the rest of the epoch comes in another. {advice}", stacklevel=2)
        if type(self.batch_sampler) is BatchSampler:
            return list(BatchSampler(list(itertools.chain(*rest)), self.batch_sampler.batch_size, False))
        return list(filter(None, rest))

    def remainder(self, outstanding: Outstanding) -> Remainder | None:
        if self.resume or self.fallback is not None:
            return dict(self.resume) if self.fallback is None else self.fallback.remainder(outstanding)
        rest = self.recorder.peek()
        coming = None if rest is None else _encode_batches([*outstanding.values(), *self.repeated.values(), *rest])
        if coming is not None and self.recorder.is_a_list:
            return coming
        recorded, waiting = self.recorder.state(), {*outstanding, *self.repeated}
        taken = None if coming else self.taken
        seen = None if taken is None else _encode_batches(items for at, items in enumerate(taken) if at not in waiting)
        return {
            "next": recorded["steps"],
            "outstanding": sorted(waiting),
            "replay": recorded,
            "coming": coming,
            "seen": seen,
        }


def warn_of_whole_epoch() -> None:
    warnings.warn("This loader cannot resume within an epoch, so it starts a whole one", stacklevel=3)


class ResumableSampler:
    """One pass over a batch sampler. It numbers the batches, and knows which are outstanding.

    Args:
        count: the length of the data set, or 0 if it has none.
        resume: a remainder, or {} for a whole epoch.
    """

    def __init__(self, batch_sampler: Any, count: int, resume: Remainder) -> None:
        self.batch_sampler, self.count, self.resume = batch_sampler, count, resume
        self.outstanding: dict[int, Iterable[Any]] = {}
        self.latest: NumberedBatch | None = None  # the one that was delivered last
        self.owner = epoch_owner(batch_sampler)
        self.epoch: int | None = resume.get("epoch")
        self._has_begun = False

    def __iter__(self) -> Iterator[NumberedBatch]:
        """Once it has begun, it goes on with what is outstanding. torch's workers call this twice as they start."""
        if not self._has_begun:
            self._order = self._open()
            self._source = iter(self._order)
        return self._dispatch()

    def _open(self) -> _ByPosition | _Listed | _Recorded:
        batch_sampler, resume = self.batch_sampler, self.resume
        if "items" in resume:
            return _Listed(batch_sampler, _decode_batches(resume), resume.get("redraw"))
        if "replay" in resume:
            return _Recorded(batch_sampler, resume)
        plain = _plain_sampler(batch_sampler, self.count)
        if type(plain) is SequentialSampler:
            return _ByPosition(_runs(np.arange(self.count, dtype=np.int64), batch_sampler), resume)
        if not is_repeatable(batch_sampler):
            if resume:  # positions alone, from another rank or from version 0.1.0
                recorded: dict[str, Any] = {"steps": resume["next"], "draws": [], "now": {}, "checksum": None}
                return _Recorded(batch_sampler, {**resume, "replay": recorded})
            return _Recorded(batch_sampler, {}) if plain is None else _Shuffled(batch_sampler)
        if isinstance(batch_sampler, BudgetSampler):  # a later pass may have moved it to its next epoch
            self.epoch = batch_sampler.epoch if self.epoch is None else self.epoch
            latest, batch_sampler.epoch = batch_sampler.epoch, self.epoch
            try:
                return _ByPosition(batch_sampler, resume)
            finally:
                batch_sampler.epoch = latest
        return _ByPosition(batch_sampler, resume)

    def _dispatch(self) -> Iterator[NumberedBatch]:
        if not self._has_begun and self.epoch is None and self.owner is not None:
            self.epoch = self.owner.epoch
        self._has_begun, outstanding = True, self.outstanding
        yield from list(outstanding.items())
        for numbered_batch in self._source:
            outstanding[numbered_batch[0]] = numbered_batch[1]
            yield numbered_batch

    @property
    def has_pending_draw(self) -> bool:
        """Whether `draw_unused_permutation` is still to come."""
        return isinstance(self._order, _Listed) and self._order.redraw is not None

    def deliver(self, position: int) -> None:
        self.latest = position, self.outstanding.pop(position)

    def remainder(self, with_latest: bool = False) -> Remainder | None:
        """What is left of the epoch, or None if that cannot be said."""
        latest = dict([self.latest]) if with_latest and self.latest else {}
        remainder = self._order.remainder(latest | self.outstanding)
        return remainder if remainder is None or self.epoch is None else {**remainder, "epoch": self.epoch}


class SamplerSwitch:
    """The batch sampler that torch's loader sees. Persistent workers keep it, and serve one pass after another."""

    resumable: ResumableSampler

    def __iter__(self) -> Iterator[NumberedBatch]:
        return iter(self.resumable)
