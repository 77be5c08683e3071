"""A copy of a sample that no later write can reach. A generator may fill the same buffers for its next one."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from tdgraph.internals import pyg
from tdgraph.packed.kinds import objects

_PLAIN_PICKLING = object.__reduce_ex__, object.__reduce__
_copies: ContextVar[dict[int, Any]] = ContextVar("copies")  # by id, of the objects within one, which may form a cycle


@functools.singledispatch
def snapshot(value: Any) -> Any:
    """Containers, arrays, records and plain objects with an array are copied at any depth. The rest stays itself."""
    if _slots(type(value)) is None:  # type: ignore[arg-type]
        return value
    token = _copies.set(_copies.get({}))
    try:
        return _plain_object(value, _copies.get())
    except Exception:  # it cannot be copied, and is a valid value all the same
        _copies.get()[id(value)] = value
        return value
    finally:
        _copies.reset(token)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str] | None:
    """None unless the class is plain: no code, no data set, no owner of a resource, and nothing but attributes."""
    if kind is SimpleNamespace:
        return []
    is_special = issubclass(kind, (Dataset, ModuleType)) or {"__call__", "__del__"} & {*dir(kind)}
    if is_special or kind.__module__ == "builtins" or (kind.__reduce_ex__, kind.__reduce__) != _PLAIN_PICKLING:
        return None
    return [
        name for base in kind.__mro__ for name, member in vars(base).items() if type(member) is MemberDescriptorType
    ]


def _attributes(value: Any) -> dict[str, Any]:
    slots = _slots(type(value))  # type: ignore[arg-type]
    if slots is None:
        return {}
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def _holds_array(value: Any, seen: set[int]) -> bool:
    if isinstance(value, (np.ndarray, Tensor, SparseTensor, bytearray, BaseData)):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if not isinstance(value, (list, tuple, deque)):
        value = (value if isinstance(value, Mapping) else _attributes(value)).values()
    return any(_holds_array(entry, seen) for entry in value)


def _plain_object(value: Any, copies: dict[int, Any]) -> Any:
    """One without an array, such as a shared vocabulary, may be large, or equal only to itself."""
    if id(value) not in copies:
        is_namespace = type(value) is SimpleNamespace
        is_record = is_namespace or (dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__)
        if not (is_record or _holds_array(value, set())):
            return value
        copied = copies[id(value)] = SimpleNamespace() if is_namespace else object.__new__(type(value))
        for name, attribute in _attributes(value).items():
            object.__setattr__(copied, name, snapshot(attribute))
    return copies[id(value)]


snapshot.register(Tensor, lambda tensor: tensor.clone())
snapshot.register(SparseTensor, lambda matrix: matrix.clone())
for _kind in (set, bytearray, deque, np.void):
    snapshot.register(_kind, copy.deepcopy)


@snapshot.register(np.ndarray)
def _array(array: np.ndarray) -> np.ndarray:
    return objects(list(map(snapshot, array.flat))).reshape(array.shape) if array.dtype == object else array.copy()


@snapshot.register(list)
@snapshot.register(tuple)
def _sequence(values: Any) -> Any:
    if hasattr(values, "_fields"):
        return type(values)(*map(snapshot, values))
    return type(values)(map(snapshot, values)) if type(values) in (list, tuple) else copy.deepcopy(values)


@snapshot.register(Mapping)
def _mapping(values: Mapping[Any, Any]) -> Any:
    copied = copy.copy(values) if isinstance(values, dict) else {}
    for name, value in values.items():
        copied[name] = snapshot(value)
    return copied


@snapshot.register(BaseData)
def _graph(graph: Any) -> Any:
    graph = copy.copy(graph)
    for mapping in pyg.mappings(graph).values():
        mapping.update(_mapping(mapping))
    return graph
