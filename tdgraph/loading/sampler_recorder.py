"""Resume any sampler: record the random states that it draws from, then run it again from those to where it was."""

from __future__ import annotations

import array
import contextlib
import copy
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, SubsetRandomSampler, WeightedRandomSampler

from tdgraph.loading.fetch import IndexArray
from tdgraph.loading.sampler_state import GLOBAL_GENERATORS, counters_of, generators_of

MAX_DRAWS = 4096  # states of up to 5 kB. A sampler needs one for each batch if it and the model draw in turns.
_DRAW_ONCE = (SubsetRandomSampler, WeightedRandomSampler)
_READABLE = {type(iter(sequence)) for sequence in ([0], (0,), range(1), np.empty(1))}  # iterators that can be copied


class _IteratorKeeper:
    """It keeps the iterator of a sampler, which torch's `BatchSampler` would hide."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.items: Any = None

    def __iter__(self) -> Iterator[Any]:
        self.items = iter(self.sampler)
        return self.items  # type: ignore[no-any-return]


def _rest(iterator: Any, sampler: Any, taken: int) -> list[Any] | None:
    """What `iterator` has yet to give, if it runs over a list, or yields from one that completes the epoch."""
    if type(iterator) in _READABLE:
        return list(copy.copy(iterator))
    if type(inner := getattr(iterator, "gi_yieldfrom", None)) in _READABLE:
        rest = list(copy.copy(inner))  # type: ignore[arg-type]
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            return rest if taken + len(rest) == len(sampler) else None
    return None


class SamplerRecorder:
    """The batches of a sampler, taken one at a time, with what it takes to get the same ones again.

    Step -1 is the call of `iter`, and step i the drawing of batch i.

    Args:
        saved: a result of `state`. Then `fast_forward` must come first.
    """

    def __init__(self, batch_sampler: Iterable[Any], saved: dict[str, Any] | None = None) -> None:
        self._sampler, self._saved = batch_sampler, saved
        self._generators = dict(generators_of(batch_sampler))
        # These are too long to look at for each batch, and are saved only if they have changed.
        self._counters = dict(counters_of(batch_sampler))
        self._first_counts = {name: variable.get() for name, variable in self._counters.items()}
        self._keeper: _IteratorKeeper | None = None
        self._variables = self._watched = {**GLOBAL_GENERATORS, **self._generators}
        self._draws_once = type(batch_sampler) is BatchSampler and type(batch_sampler.sampler) in _DRAW_ONCE
        if self._draws_once:
            self._watched = {"torch": GLOBAL_GENERATORS["torch"], **self._generators}
        self._draws: list[tuple[int, str, Any]] = []  # what a variable held before a step, where that is news
        self._left: dict[str, Any] = {}  # what each held after the latest step that changed it
        self._step, self._checksum = -1, 0
        # Where the user has not restored a global generator, the sampler goes on with a private copy of its state.
        now = saved["now"] if saved else {}
        self._private_states = {
            name: now[name]
            for name, variable in GLOBAL_GENERATORS.items()
            if name in now and variable.get() != now[name]
        }
        self._batches: Iterator[Any] = iter(()) if saved else self._record(self._open)

    def _open(self) -> Iterator[Any]:
        sampler = self._sampler
        if type(sampler) is not BatchSampler:
            return iter(sampler)
        self._keeper = _IteratorKeeper(sampler.sampler)
        return iter(BatchSampler(self._keeper, sampler.batch_size, sampler.drop_last))

    def __iter__(self) -> SamplerRecorder:
        return self

    def __next__(self) -> Any:
        if not self._private_states:
            return self._record(self._take)
        with self._preserved(self._private_states):
            self._restore(self._private_states)
            try:
                return self._record(self._take)
            finally:
                self._private_states = {
                    name: GLOBAL_GENERATORS[name].get() for name in self._private_states if name in self._watched
                }

    def _take(self) -> Any:
        items = next(self._batches)
        is_list = type(items) is list
        items = items if is_list or not isinstance(items, Iterator) else list(items)
        try:
            numbers = array.array("q", items)
        except (TypeError, OverflowError):
            self._checksum = zlib.crc32(repr(items).encode(), self._checksum)
            return items
        self._checksum = zlib.crc32(numbers, self._checksum)
        return IndexArray(np.frombuffer(numbers, np.int64), checked=False) if is_list else items

    def _record(self, step: Callable[[], Any]) -> Any:
        if not self._watched:
            result, self._step = step(), self._step + 1
            return result
        before = [(name, variable, variable.get()) for name, variable in self._watched.items()]
        result = step()
        for name, variable, value in before:
            after = variable.get()
            if after != value or (self._step <= 0 and name in self._generators):
                if value != self._left.get(name) and len(self._draws) < MAX_DRAWS:
                    self._draws.append((self._step, name, value))
                self._left[name] = after
        if self._step == 0:
            self._watch_what_was_used()
        self._step += 1
        return result

    def _watch_what_was_used(self) -> None:
        """Looking at every generator would slow each batch. One that is first used later fails the checksum."""
        used = () if self._draws_once else self._draws
        self._watched = {name: self._variables[name] for _, name, _ in used if name in self._variables}

    def _restore(self, values: dict[str, Any]) -> None:
        for name in values.keys() & self._variables.keys():
            self._variables[name].set(values[name])

    @contextlib.contextmanager
    def _preserved(self, names: Iterable[str]) -> Iterator[None]:
        before = {name: GLOBAL_GENERATORS[name].get() for name in names}
        try:
            yield
        finally:
            self._restore(before)

    @property
    def is_a_list(self) -> bool:
        return type(self._batches) is type(iter([]))

    def peek(self) -> list[Any] | None:
        """The batches to come, if they can be read without running the sampler."""
        sampler: Any = self._sampler
        if self._keeper is None:
            return _rest(self._batches, sampler, self._step)
        items = _rest(self._keeper.items, sampler.sampler, self._step * sampler.batch_size)
        return None if items is None else list(BatchSampler(items, sampler.batch_size, sampler.drop_last))

    def state(self) -> dict[str, Any]:
        now = {
            name: variable.get()
            for name, variable in self._variables.items()
            if name in self._watched or name in self._generators
        }
        changed = {
            name: (then, value)
            for name, then in self._first_counts.items()
            if (value := self._counters[name].get()) != then
        }
        position = {"steps": self._step, "checksum": self._checksum}
        return {**position, "draws": list(self._draws), "now": now | self._private_states, "changed": changed}

    def fast_forward(self) -> tuple[list[Any], bool]:
        """Run the sampler to where it was. Returns its batches so far, and whether they are those of then."""
        assert self._saved is not None
        saved, batches = self._saved, []
        values: dict[int, dict[str, Any]] = {}
        for step, name, value in saved["draws"]:
            values.setdefault(step, {})[name] = value
        changed = {name: pair for name, pair in saved.get("changed", {}).items() if name in self._counters}
        for name, (then, _) in changed.items():
            self._counters[name].set(then)
            self._first_counts[name] = then
        with self._preserved(GLOBAL_GENERATORS), contextlib.suppress(StopIteration):
            self._restore(values.get(-1, {}))
            self._batches = self._open()
            for step in range(saved["steps"]):
                self._restore(values.get(step, {}))
                batches.append(self._take())
        self._restore({name: value for name, value in saved["now"].items() if name not in GLOBAL_GENERATORS})
        for name, (_, value) in changed.items():
            if self._counters[name].get() != value:  # else the running sampler keeps its own list
                self._counters[name].set(value)
        self._step, self._draws = len(batches), list(saved["draws"])
        if batches:
            self._watch_what_was_used()
        return batches, saved["checksum"] in (self._checksum, None)
