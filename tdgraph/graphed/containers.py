"""The kinds of things in a model's arguments and results, and how the containers among them are opened and made."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from tdgraph.batch import GraphBatch
from tdgraph.graphed.graph_batch import GraphBatchView, SegmentsView, Unread
from tdgraph.pyg.write import Declarations
from tdgraph.static.errors import CannotReplay

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, frozenset, enum.Enum, type, torch.dtype, torch.device)
_OBJECTS = (BaseData, BaseStorage, GraphBatchView, SegmentsView, types.SimpleNamespace, collections.UserDict)
PASSED_ON = (weakref.ref, Declarations)  # parts of a PyG object that no model reads
TENSOR, NUMBER, CONSTANT, CONTAINER, UNREAD, OTHER = range(6)


def kind_of(kind: type) -> int:
    if issubclass(kind, Tensor):
        return TENSOR
    if issubclass(kind, (*_CONSTANTS, np.generic)):
        return CONSTANT
    if issubclass(kind, (np.ndarray, Unread, *PASSED_ON)):
        return UNREAD
    is_record = dataclasses.is_dataclass(kind) and kind.__dictoffset__ and not issubclass(kind, torch.nn.Module)
    return CONTAINER if is_record or issubclass(kind, (tuple, list, dict, GraphBatch, *_OBJECTS)) else OTHER


def holder_of(container: Any) -> Any:
    """The dict or the sequence in which a container keeps its parts."""
    return container if isinstance(container, (tuple, list, dict)) else vars(container)


def items_of(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def emptied(container: Any) -> Any:
    """The class of a tuple, or else an empty container like this one."""
    if isinstance(container, tuple):
        return type(container)
    if not isinstance(container, (list, dict)):
        return container.__new__(type(container))
    if type(container) not in (list, dict, collections.OrderedDict, collections.defaultdict):
        raise CannotReplay(f"takes or returns a {type(container).__name__}", "Use a plain dict, list or dataclass.")
    empty = copy.copy(container)
    empty.clear()
    return empty


def rebuild(empty: Any, items: Callable[[], list[tuple[Any, Any]]], made: dict[int, Any], key: int) -> Any:
    """Fills a container from `emptied`. It is `made[key]` before its parts are made, since they may refer to it."""
    if isinstance(empty, type):
        parts = [part for _, part in items()]
        made[key] = empty._make(parts) if hasattr(empty, "_make") else empty(parts)
    else:
        made[key] = empty
        assign(holder_of(empty), items())
    return made[key]


def assign(holder: Any, items: list[tuple[Any, Any]]) -> None:
    if isinstance(holder, dict):
        holder.update(items)
    else:
        holder[:] = [part for _, part in items]
