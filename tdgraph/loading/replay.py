"""Resume a sampler that can only be run, not read: note the random states that it draws from, and run it again."""

from __future__ import annotations

import array
import contextlib
import copy
import functools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, SubsetRandomSampler, WeightedRandomSampler

from tdgraph.loading.fetch import Run

MAX_DRAWS = 4096  # states of up to 5 kB. A sampler needs one for each batch if it and the model draw in turns.
_DRAW_ONCE = (SubsetRandomSampler, WeightedRandomSampler)
_READABLE = {type(iter(each)) for each in ([0], (0,), range(1), np.empty(1))}  # iterators that can be copied


class Variable(NamedTuple):
    """A random generator or a count of epochs. Its values compare with ==, and are safe for `weights_only`."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _torch_variable(generator: torch.Generator) -> Variable:
    return Variable(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _numpy_variable(get: Callable[[], Any], put: Callable[[Any], Any]) -> Variable:
    def freeze(state: Any) -> Any:
        if isinstance(state, dict):
            return {name: freeze(value) for name, value in state.items()}
        return (state.tobytes(), state.dtype.str) if isinstance(state, np.ndarray) else state

    def thaw(state: Any) -> Any:
        if isinstance(state, dict):
            return {name: thaw(value) for name, value in state.items()}
        return np.frombuffer(*state) if isinstance(state, tuple) else state

    return Variable(lambda: freeze(get()), lambda state: put(thaw(state)))


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


GLOBAL = {
    "torch": _torch_variable(torch.default_generator),
    "numpy": _numpy_variable(functools.partial(np.random.get_state, legacy=False), np.random.set_state),
    "random": Variable(random.getstate, random.setstate),
}


def _attributes(sampler: Any, path: str = "") -> Iterator[tuple[str, Any, str, Any]]:
    """The path, owner, name and value of each attribute of `sampler`, and of the samplers that it wraps."""
    for name, value in getattr(sampler, "__dict__", {}).items():
        yield (where := f"{path}.{name}"), sampler, name, value
        if "sampler" in (name + type(value).__name__).lower() and where.count(".") < 5:
            yield from _attributes(value, where)


def _own_variables(sampler: Any) -> Iterator[tuple[str, Variable]]:
    for where, owner, name, value in _attributes(sampler):
        if isinstance(value, torch.Generator) and value is not torch.default_generator:
            yield where, _torch_variable(value)
        elif isinstance(value, np.random.Generator):
            yield where, _numpy_variable(*_attribute(value.bit_generator, "state"))
        elif isinstance(value, np.random.RandomState):
            yield where, _numpy_variable(functools.partial(value.get_state, legacy=False), value.set_state)
        elif type(value) is random.Random:
            yield where, Variable(value.getstate, value.setstate)
        elif type(value) is int and "epoch" in name:
            yield where, _attribute(owner, name)


def _numbers(owner: Any, name: str) -> Variable:
    def get() -> Any:
        value = getattr(owner, name, None)
        return value.tolist() if isinstance(value, (np.ndarray, torch.Tensor)) else copy.copy(value)

    def put(value: Any) -> None:
        old = getattr(owner, name)
        if isinstance(old, (np.ndarray, torch.Tensor)):
            value = np.array(value, old.dtype) if isinstance(old, np.ndarray) else old.new_tensor(value)
        setattr(owner, name, copy.copy(value))

    return Variable(get, put)


def _own_numbers(sampler: Any) -> Iterator[tuple[str, Variable]]:
    """Counters and lists of indices, which a sampler may change as it runs. torch's own never do."""
    for where, owner, name, value in _attributes(sampler):
        if isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim == 1:
            value = value[:1].tolist()
        first = value[0] if type(value) is list and value else value
        if type(first) is int and not type(owner).__module__.startswith("torch."):
            yield where, _numbers(owner, name)


class _Tap:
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


class Recording:
    """The batches of a sampler, taken one at a time, with what it takes to get the same ones again.

    Step -1 is the call of `iter`, and step i the drawing of batch i.

    Args:
        saved: a result of `state`. Then `replay` must come first.
    """

    def __init__(self, batch_sampler: Iterable[Any], saved: dict[str, Any] | None = None) -> None:
        self._sampler, self._saved = batch_sampler, saved
        self._own = dict(_own_variables(batch_sampler))
        # These are too long to look at for each batch, and are saved only if they have changed.
        self._numbers = dict(_own_numbers(batch_sampler))
        self._at_start = {name: each.get() for name, each in self._numbers.items()}
        self._tap: _Tap | None = None
        self._variables = self._watched = {**GLOBAL, **self._own}
        self._draws_once = type(batch_sampler) is BatchSampler and type(batch_sampler.sampler) in _DRAW_ONCE
        if self._draws_once:
            self._watched = {"torch": GLOBAL["torch"], **self._own}
        self._draws: list[tuple[int, str, Any]] = []  # what a variable held before a step, where that is news
        self._left: dict[str, Any] = {}  # what each held after the latest step that changed it
        self._step, self._checksum = -1, 0
        # Where the user has not restored a global generator, the sampler goes on with its saved state, apart.
        now = saved["now"] if saved else {}
        self._apart = {name: now[name] for name, each in GLOBAL.items() if name in now and each.get() != now[name]}
        self._batches: Iterator[Any] = iter(()) if saved else self._record(self._open)

    def _open(self) -> Iterator[Any]:
        sampler = self._sampler
        if type(sampler) is not BatchSampler:
            return iter(sampler)
        self._tap = _Tap(sampler.sampler)
        return iter(BatchSampler(self._tap, sampler.batch_size, sampler.drop_last))

    def __iter__(self) -> Recording:
        return self

    def __next__(self) -> Any:
        if not self._apart:
            return self._record(self._take)
        with self._preserved(self._apart):
            self._restore(self._apart)
            try:
                return self._record(self._take)
            finally:
                self._apart = {name: GLOBAL[name].get() for name in self._apart if name in self._watched}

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
        return Run(np.frombuffer(numbers, np.int64), checked=False) if is_list else items

    def _record(self, step: Callable[[], Any]) -> Any:
        if not self._watched:
            result, self._step = step(), self._step + 1
            return result
        before = [(name, each, each.get()) for name, each in self._watched.items()]
        result = step()
        for name, each, value in before:
            after = each.get()
            if after != value or (self._step <= 0 and name in self._own):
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
        before = {name: GLOBAL[name].get() for name in names}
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
        if self._tap is None:
            return _rest(self._batches, sampler, self._step)
        items = _rest(self._tap.items, sampler.sampler, self._step * sampler.batch_size)
        return None if items is None else list(BatchSampler(items, sampler.batch_size, sampler.drop_last))

    def state(self) -> dict[str, Any]:
        now = {name: each.get() for name, each in self._variables.items() if name in self._watched or name in self._own}
        changed = {
            name: (then, value) for name, then in self._at_start.items() if (value := self._numbers[name].get()) != then
        }
        place = {"steps": self._step, "checksum": self._checksum}
        return {**place, "draws": list(self._draws), "now": now | self._apart, "changed": changed}

    def replay(self) -> tuple[list[Any], bool]:
        """Run the sampler to where it was. Returns its batches so far, and whether they are those of then."""
        assert self._saved is not None
        saved, batches = self._saved, []
        values: dict[int, dict[str, Any]] = {}
        for step, name, value in saved["draws"]:
            values.setdefault(step, {})[name] = value
        changed = {name: pair for name, pair in saved.get("changed", {}).items() if name in self._numbers}
        for name, (then, _) in changed.items():
            self._numbers[name].set(then)
            self._at_start[name] = then
        with self._preserved(GLOBAL), contextlib.suppress(StopIteration):
            self._restore(values.get(-1, {}))
            self._batches = self._open()
            for step in range(saved["steps"]):
                self._restore(values.get(step, {}))
                batches.append(self._take())
        self._restore({name: value for name, value in saved["now"].items() if name not in GLOBAL})
        for name, (_, value) in changed.items():
            if self._numbers[name].get() != value:  # else the running sampler keeps its own list
                self._numbers[name].set(value)
        self._step, self._draws = len(batches), list(saved["draws"])
        if batches:
            self._watch_what_was_used()
        return batches, saved["checksum"] in (self._checksum, None)
