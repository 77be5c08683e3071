"""PyG's rules for batching a value: which kind it is, along which dimension it goes, and what is added to it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor, TensorFrame

from tdgraph.packed.keys import NODE, Key, SetKey, field_name, rule_name, store_set
from tdgraph.packed.kinds import NUMBERS
from tdgraph.packed.model import Role
from tdgraph.packed.roles import Draft, Lengths
from tdgraph.packed.write_through import FieldCopy

DENSE = (Tensor, torch.nn.Parameter, FieldCopy)
Targets = tuple[SetKey | np.ndarray, ...]


def type_of(value: Any) -> str:
    """ "tensor", "wrapped" (Index, EdgeIndex), "exotic", "number", "mapping", "list" (of tensors) or "object"."""
    if isinstance(value, Tensor):
        if isinstance(value, (Index, EdgeIndex)):
            return "wrapped"
        return "tensor" if type(value) in DENSE and value.layout is torch.strided and not value.is_nested else "exotic"
    if isinstance(value, str):
        return "object"
    if isinstance(value, (int, float)):
        return "number"
    if isinstance(value, (SparseTensor, TensorFrame)):
        return "exotic"
    if isinstance(value, Mapping):
        return "mapping" if value else "exotic"
    if isinstance(value, Sequence) and len(value) and isinstance(value[0], (Tensor, SparseTensor)):
        return "list"
    return "object"


@functools.lru_cache(maxsize=256)
def has_own_rules(data_class: type) -> bool:
    """Whether the increments of `data_class` can be known only by asking each graph."""
    base = HeteroData if issubclass(data_class, HeteroData) else Data
    return any(getattr(data_class, name) is not getattr(base, name) for name in ("__inc__", "num_nodes"))


def is_edge_index(key: Key, heterogeneous: bool) -> bool:
    return key[1:] == ("edge_index",) and isinstance(key[0], tuple) == heterogeneous


def targets_by_name(key: Key, role: Role, heterogeneous: bool) -> tuple[Role, tuple[SetKey, ...]]:
    """The rule of `Data` and `HeteroData` for names with "index", and for "face"."""
    name, store = rule_name(key), key[0]
    sure = is_edge_index(key, heterogeneous) or key[1:] in (("face",), ("edge_label_index",))
    if not heterogeneous and ("index" in name or name == "face"):
        return role._replace(bounds="error" if sure else "warning"), (NODE,)
    if isinstance(store, tuple) and "index" in name:
        role = role._replace(bounds="error" if sure else "warning", shift_shape=(2, 1))
        return role, (store_set(store[0]), store_set(store[-1]))
    return role, ()


def counts_batches(key: Key, role: Role) -> bool:
    """Whether PyG shifts this field by its own largest value in each graph, as it does a `batch` vector."""
    return role.kind is not NUMBERS and "batch" in rule_name(key)


def largest_plus_one(values: Tensor, dim: int, lengths: np.ndarray | None) -> np.ndarray:
    """[B]: one more than each graph's largest value, or 0 if it has none."""
    rows = values.detach().movedim(dim, 0)
    lengths = np.ones(len(rows), np.int64) if lengths is None else lengths
    counts = np.zeros(len(lengths), np.int64)
    if rows.numel():
        tops, filled = rows.reshape(len(rows), -1).amax(1).long().cpu().numpy(), lengths > 0
        counts[filled] = np.maximum.reduceat(tops, (np.cumsum(lengths) - lengths)[filled]) + 1
    return counts


def find_targets(draft: Draft, nodes: Lengths, heterogeneous: bool, incs: np.ndarray | None) -> None:
    """Set what an undeclared field points to. `incs` is each graph's `__inc__`, where a reader had to ask for it."""
    key, role = draft.key, draft.role
    if incs is not None:
        draft.role, draft.targets = _targets_by_increments(key, role, draft.values.dim(), incs, nodes, heterogeneous)
    elif counts_batches(key, role):
        draft.targets = (largest_plus_one(draft.values, role.dim, draft.lengths),)
    else:
        draft.role, draft.targets = targets_by_name(key, role, heterogeneous)


def _targets_by_increments(
    key: Key, role: Role, ndim: int, incs: np.ndarray, nodes: Mapping[SetKey, np.ndarray], heterogeneous: bool
) -> tuple[Role, Targets]:
    """Take each graph's own `__inc__`, [B, ...], as the sizes of the sets that the field points to."""
    named_role, named = targets_by_name(key, role, heterogeneous)
    sizes, shape = incs.reshape(len(incs), -1).T, incs.shape[1:]
    if (sizes != sizes.round()).any():
        raise Unsupported(f"{field_name(key)} has an increment that is no whole number")
    across = (len(sizes), 1) if role.dim == 1 else (1, len(sizes))
    if len(sizes) > 1 and (ndim != 2 or not role.kind.is_ragged or (1, *shape)[-2:] != across):
        raise Unsupported(f"{field_name(key)} has an increment of shape {list(shape)}, which tdgraph cannot hold")
    sizes = np.ascontiguousarray(sizes, np.int64)
    if len(named) == len(sizes) and all(
        np.array_equal(nodes.get(key, ()), lengths) for key, lengths in zip(named, sizes)
    ):
        return named_role._replace(shift_shape=shape), named
    if not sizes.any() and not shape:
        return role, ()
    holds_edges = "edge_index" in rule_name(key) or named_role.bounds == "error"
    bounded = holds_edges and role.kind.is_ragged and (sizes >= 0).all() and sizes.any(1).all()
    return role._replace(shift_shape=shape, bounds="error" if bounded else ""), tuple(sizes)


class Unsupported(ValueError):
    """Something that PyG batches and a `Packed` cannot hold. The loader hands such graphs to PyG."""
