"""`PythonState`: the Python values that a call could read. A replay runs no Python, so it holds only while they do."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import numbers
import operator
import os
import pickle
import random
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.graphed.executed import Executed, attribute_names, global_names, is_users
from tdgraph.static.errors import CannotReplay

MOST_VALUES = 100_000
_PLAIN = (type(None), numbers.Number, str, bytes, enum.Enum, range, torch.dtype, torch.device, np.generic)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)
_READS_ALL = frozenset({"vars", "__dict__", "attrgetter", "__getattribute__", "asdict"})
_PARTS = {
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda rng: rng.bit_generator.state,
        lambda rng, state: setattr(rng.bit_generator, "state", state),
    ),
}
_ABSENT = object()
# Objects whose state no dict or attribute holds, and how to read it.
_PROBES: list[tuple[Any, Callable[[Any], Any]]] = [
    ((np.ndarray, array.array, memoryview), lambda buffer: buffer.tobytes()),
    ((bytearray, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__), bytes),
    (contextvars.ContextVar, lambda variable: variable.get(_ABSENT)),
    (threading.local, lambda local: tuple(vars(local).items())),
]


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is type(second) and isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    is_plain = type(first) is type(second) and isinstance(first, _PLAIN)
    return is_plain and (first == second if isinstance(first, bytes) else repr(first) == repr(second))


def _entries(container: Any) -> list[Iterable[Any]]:
    return [container.keys(), container.values()] if isinstance(container, dict) else [container]


class PythonState:
    """All that is reached from `roots` and from the code's globals, by the names that the executed code holds.

    Args:
        used: the ids of the tensors that a recording reads. They are watched under whatever name.

    Attributes:
        reached: all objects that were found, by `id`.
    """

    def __init__(self, roots: dict[str, Any], executed: Executed, used: Collection[int] = ()) -> None:
        self.reached: dict[int, Any] = {}
        self._executed, self._used = executed, used
        self._names = {*executed.looked_up, "forward", "_modules", "__call__", "__getattr__", "__getitem__"}
        self._slots: list[tuple[dict[str, Any], str, str]] = []  # a namespace, a name in it, and a label
        self._namespaces: list[tuple[dict[str, Any], dict[str, Any], str]] = []  # of objects, each with a copy
        self._containers: list[tuple[Any, Any, str]] = []  # each with a copy
        self._attributes: list[tuple[Any, str, str]] = []  # those that no dict holds
        self._probes: list[tuple[functools.partial[Any], Any, str]] = []  # each with what it gave
        self._generators: list[tuple[Any, type, Any, str]] = []
        self._pending = collections.deque(roots.items())
        self._pending += [("`random`", random.random.__self__), ("`numpy.random`", np.random.rand.__self__)]  # type: ignore[attr-defined]
        self._classes: dict[int, type] = {}  # by the `id` of their namespace
        self._followed: set[types.CodeType] = set()
        self._reads_all = False
        self._follow_code()
        while self._pending:
            label, value = self._pending.popleft()
            if id(value) not in self.reached and not isinstance(value, _PLAIN):
                self.reached[id(value)] = value
                self._visit(label, value)
            if len(self._pending) + len(self.reached) > MOST_VALUES:
                fault = f"reaches over {MOST_VALUES:,} Python values, such as `{label}`, which are too many to watch"
                raise CannotReplay(fault, "Keep large tables in tensors.")
        self._remember()

    # The walk.

    def _follow_code(self) -> None:
        for code, namespace in list(self._executed.code.items()):
            if code in self._followed:
                continue
            self._followed.add(code)
            self._names |= attribute_names(code)
            module = str(namespace.get("__name__"))
            if is_user := is_users(module):
                self._reads_all |= not _READS_ALL.isdisjoint(code.co_names)
            names = attribute_names(code) if "globals" in code.co_names else global_names(code)
            for name in () if module.startswith("tdgraph.") else names:
                if name in namespace:
                    self._global(namespace, name, name, is_user)

    def _global(self, namespace: dict[str, Any], name: str, label: str, is_user: bool) -> None:
        """Nobody rebinds a library's functions, so only its flags are watched."""
        value = namespace[name]
        if is_user or not (isinstance(value, (*_DEFINITIONS, types.ModuleType)) or type(value).__module__ == "typing"):
            self._slots.append((namespace, name, label))
            self._pending.append((label, value))
        elif isinstance(value, types.ModuleType):
            self._pending.append((label, value))

    def _is_named(self, name: Any, value: Any) -> bool:
        return name in self._names or id(value) in self._used or not str(name).isidentifier() or self._reads_all

    def _namespace(self, namespace: dict[str, Any], label: str) -> None:
        self._namespaces.append((namespace, dict(namespace), label))
        for name, value in namespace.items():
            if self._is_named(name, value) or (inspect.isfunction(value) and value.__code__ in self._followed):
                self._slots.append((namespace, name, f"{label}.{name}"))
                self._pending.append(
                    (label if name in ("_modules", "_buffers", "_parameters") else f"{label}.{name}", value)
                )

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, logging.Logger) or kind.__module__.startswith("tdgraph.graphed"):
            return
        if isinstance(value, Tensor):
            return self._namespace(vars(value), label)
        if value is os and not self._names.isdisjoint(("environ", "getenv")):
            self._pending.append(("os.environ", os.environ))
        if isinstance(value, types.ModuleType):
            if is_users(value.__name__) or value.__name__.startswith("torch_geometric"):
                for name in self._names & vars(value).keys():
                    self._global(vars(value), name, f"{label}.{name}", is_users(value.__name__))
            return
        if isinstance(value, type):
            return self._visit_class(value)
        if isinstance(value, types.FunctionType):
            return self._visit_function(label, value)
        if probe := next((probe for kinds, probe in _PROBES if isinstance(value, kinds)), None):
            self._probes.append((functools.partial(probe, value), probe(value), label))
            self._pending.append((label, self._probes[-1][1]))
        elif isinstance(value, (dict, list, set, collections.deque)):
            self._containers.append((value, list(value.items() if isinstance(value, dict) else value), label))
        elif isinstance(value, (weakref.ref, types.MappingProxyType)):
            self._pending.append((label, value() if isinstance(value, weakref.ref) else gc.get_referents(value)[0]))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise CannotReplay(f"may advance the iterator `{label}`", "Take its value outside, and pass that in.")
        if isinstance(value, dict):
            self._pending += [
                (f"{label}.{key}" if isinstance(key, str) else f"{label}[{key!r}]", part) for key, part in value.items()
            ]
        elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
            self._pending += [(f"{label}[{at}]", part) for at, part in enumerate(value)]
        for base, (get_state, _) in _GENERATORS.items():
            if isinstance(value, base) and not isinstance(value, random.SystemRandom):
                self._generators.append((value, base, get_state(value), label))
        self._pending += [(label, getattr(value, name)) for name in _PARTS.get(kind, ())]
        if kind.__dictoffset__ and kind not in _PARTS and kind is not collections.OrderedDict:
            self._namespace(vars(value), label)
            self._attributes.append((value, "__class__", label))
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        for name in [name for name, member in members if inspect.ismemberdescriptor(member) and name in self._names]:
            self._attributes.append((value, name, f"{label}.{name}"))
            self._pending.append((f"{label}.{name}", getattr(value, name, None)))
        self._pending.append((label, kind))

    def _visit_class(self, kind: type) -> None:
        self._pending += [(base.__name__, base) for base in kind.__bases__]
        if is_users(kind.__module__):
            if issubclass(kind, torch.autograd.Function) and inspect.isfunction(kind.backward):  # it runs later
                self._executed.add(kind.backward.__code__, kind.backward.__globals__)
                self._follow_code()
            namespace = gc.get_referents(vars(kind))[0]  # the dict behind the read-only view
            self._classes[id(namespace)] = kind
            self._namespace(namespace, kind.__name__)

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        if function.__code__ not in self._followed and not hasattr(function, "__wrapped__"):
            return
        for name in ("__defaults__", "__kwdefaults__") if is_users(function.__module__) else ():
            self._attributes.append((function, name, label))
            self._pending.append((label, getattr(function, name)))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if (value := _read(cell, "cell_contents")) is not _ABSENT:
                self._attributes.append((cell, "cell_contents", name))
                self._pending.append((name, value))
        if is_users(function.__module__):
            self._namespace(vars(function), label)

    # The check.

    def _remember(self) -> None:
        """Lay the values out for `holds`, in which no Python code runs for any one of them."""
        slots = list(
            {(id(namespace), name): (namespace, name, label) for namespace, name, label in self._slots}.values()
        )
        self._slots, self._dicts, self._keys = slots, [slot[0] for slot in slots], [slot[1] for slot in slots]
        self._owners, self._fields = [entry[0] for entry in self._attributes], [entry[1] for entry in self._attributes]
        containers = [container for container, _, _ in self._containers]
        self._sized = [*containers, *(namespace for namespace, _, _ in self._namespaces)]
        self._iterables = [entries for container in containers if container for entries in _entries(container)]
        self._lengths, self._values = list(map(len, self._sized)), list(self._current())

    def _current(self) -> Iterator[Any]:
        return itertools.chain(
            map(dict.get, self._dicts, self._keys, itertools.repeat(_ABSENT)),
            map(getattr, self._owners, self._fields, itertools.repeat(_ABSENT)),
            itertools.chain.from_iterable(self._iterables),
        )

    def holds(self) -> bool:
        is_identical = list(map(len, self._sized)) == self._lengths and all(
            map(operator.is_, self._current(), self._values)
        )
        if is_identical and not self._probes:
            return True
        if self.change(only_probes=is_identical):
            return False
        if not is_identical:  # equal numbers, or attributes that no code names
            self._remember()
        return True

    def change(self, only_probes: bool = False) -> str:
        """The label of a value that has changed, or ""."""
        labels = (label for probe, before, label in self._probes if not _is_same(probe(), before))
        return next(labels if only_probes else itertools.chain(self._changes(), labels), "")

    def _changes(self) -> Iterator[str]:
        named = (*self._slots, *self._attributes)
        yield from (
            entry[2] for entry, now, before in zip(named, self._current(), self._values) if not _is_same(now, before)
        )
        for container, before, label in self._containers:
            now = list(container.items() if isinstance(container, dict) else container)
            if len(now) != len(before) or not all(map(_is_same, now, before)):
                is_named = isinstance(container, dict) and len(now) == len(before)
                yield from (f"{label}.{new[0]}" for new, old in zip(now, before) if is_named and not _is_same(new, old))
                yield label
        for namespace, before, label in self._namespaces:
            if len(namespace) != len(before):
                yield from (
                    f"{label}.{name}" for name in namespace.keys() - before.keys() if self._is_named(name, None)
                )

    def draw(self) -> str:
        """The label of a generator of `random` or NumPy that has been drawn from, or ""."""
        changed = (
            label
            for rng, kind, before, label in self._generators
            if pickle.dumps(_GENERATORS[kind][0](rng)) != pickle.dumps(before)
        )
        return next(changed, "")

    def restore(self) -> None:
        """Undo all changes, as those of a recording, which could leave fake tensors behind."""
        for (namespace, name, _), before in zip(self._slots, self._values):
            if namespace.get(name, _ABSENT) is not before and id(namespace) not in self._classes:
                namespace[name] = before
        for (owner, name, _), before in zip(self._attributes, self._values[len(self._slots) :]):
            if _read(owner, name) is not before and before is not _ABSENT:
                setattr(owner, name, before)
        for namespace, before, _ in self._namespaces:
            if len(namespace) != len(before) or not all(map(operator.is_, namespace.values(), before.values())):
                self._restore_namespace(namespace, before)
        for container, before, _ in self._containers:
            now = list(container.items() if isinstance(container, dict) else container)
            if len(now) != len(before) or not all(map(_is_same, now, before)):
                container.clear()
                container.update(before) if isinstance(container, (dict, set)) else container.extend(before)
        for probe, before, _ in self._probes:
            if isinstance(values := probe.args[0], np.ndarray) and probe() != before and not values.dtype.hasobject:
                values[...] = np.frombuffer(before, values.dtype).reshape(values.shape)
        for rng, kind, before, _ in self._generators:
            _GENERATORS[kind][1](rng, before)

    def _restore_namespace(self, namespace: dict[str, Any], before: dict[str, Any]) -> None:
        """A class must be told of a change, since Python caches its attributes."""
        owner = self._classes.get(id(namespace))
        for name in namespace.keys() | before.keys():
            if name not in before:
                delattr(owner, name) if owner else namespace.pop(name)
            elif namespace.get(name, _ABSENT) is not before[name]:
                setattr(owner, name, before[name]) if owner else namespace.update({name: before[name]})


def _read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, _ABSENT)
    except ValueError:  # an empty cell
        return _ABSENT
