"""A copy of a sample that no later write can reach. A generator may fill the same buffers for its next one."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from tdgraph.internals import pyg
from tdgraph.packed.kinds import objects


@functools.singledispatch
def snapshot(value: Any) -> Any:
    """Containers and arrays are copied at any depth. Any other object stays itself."""
    return value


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
