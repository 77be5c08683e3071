"""Read and set what decides a sampler's order: the global generators, and its own generators and counters."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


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


GLOBAL_GENERATORS = {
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


def generators_of(sampler: Any) -> Iterator[tuple[str, Variable]]:
    """Its random generators and its counts of epochs, by their paths."""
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


def counters_of(sampler: Any) -> Iterator[tuple[str, Variable]]:
    """Counters and lists of indices, which a sampler may change as it runs. torch's own never do."""
    for where, owner, name, value in _attributes(sampler):
        if isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim == 1:
            value = value[:1].tolist()
        first = value[0] if type(value) is list and value else value
        if type(first) is int and not type(owner).__module__.startswith("torch."):
            yield where, _numbers(owner, name)
