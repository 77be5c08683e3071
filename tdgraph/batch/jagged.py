"""One column as a leaf of a TensorDict, and back.

A field of a ragged set is jagged, [B, j, ...], with its ragged dimension first: `edge_index` is [B, j, 2], and
graph-local. A field of the graph is dense, [B, ...]. A single graph's leaves have no batch dimension.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, is_tensor_collection
from torch import Tensor

from tdgraph.internals.torch import assert_on_device, ordinary_tensors
from tdgraph.ops.segments import Segments, host_lengths
from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, set_name, steps
from tdgraph.packed.kinds import FIELD_NOTES, objects
from tdgraph.packed.model import Role

Path = tuple[str, ...]
NOTES_ENTRY = "_notes"


def set_path(set_key: SetKey) -> Path:
    """Where the fields of a set lie."""
    level, store = set_key
    kind = steps((store,))
    return (f"{level}s", *kind) if level in ("node", "edge", "graph") else ("sets", *kind, level)


def path_of(key: Key, role: Role) -> Path:
    if role.kind is FIELD_NOTES:
        return (NOTES_ENTRY, *steps(key[:-1]))
    return (*set_path(role.set), *steps((None, *key[1:]) if key[0] == role.set[1] else key))


def jagged(rows: Tensor, offsets: Tensor) -> Tensor:
    # Building one marks its values as dynamic for torch.compile, so it gets an alias of them. A leaf is kept,
    # so it must carry gradients whatever the mode is now.
    with torch.inference_mode() if rows.is_inference() else ordinary_tensors(), torch.enable_grad():
        return _Jagged.apply(rows, offsets) if rows.requires_grad else _build(rows, offsets)


def _build(rows: Tensor, offsets: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(rows.view_as(rows), offsets)


class _Jagged(torch.autograd.Function):
    """With its inverse `_Values`, it has the second derivative that torch's own pair lacks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, offsets: Tensor) -> Tensor:
        return _build(rows.detach(), offsets).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Values.apply(grad), None


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Any) -> Tensor:
        ctx.offsets = leaf.offsets()
        return leaf.detach().values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Jagged.apply(grad, ctx.offsets)


def to_leaf(column: Any, role: Role, offsets: Tensor, single: bool) -> Any:
    if not isinstance(column, Tensor):
        if single or not len(column):
            return NonTensorData(column[0] if single else None, batch_size=() if single else (0,))
        return NonTensorStack(*[NonTensorData(value) for value in column])
    with ordinary_tensors(), torch.enable_grad():
        if role.set == GRAPH:
            return column[0] if single else column
        rows = column.movedim(role.dim, 0) if role.dim else column
    return rows if single else jagged(rows, offsets)


def from_leaf(key: Key, leaf: Any, role: Role, rows: Segments, single: bool) -> Any:
    """The inverse of `to_leaf`, for a leaf that may have been changed in any way."""
    if is_tensor_collection(leaf):
        values = [leaf.tolist()] if single else leaf.tolist()
        if role.set != GRAPH or len(values) != len(rows):
            raise ValueError(f"{field_name(key)} holds Python values, so it must be in `graphs`, one for each")
        return objects(values)
    if not isinstance(leaf, Tensor):
        raise TypeError(f"{field_name(key)} must be a tensor, not a {type(leaf).__name__}")
    if role.is_bounded and (leaf.is_floating_point() or leaf.dtype is torch.bool):
        raise TypeError(
            f"{field_name(key)} is an index, but was cast to {leaf.dtype}. A TensorDict casts every entry; "
            f"GraphBatch.to(dtype) casts the floating fields only."
        )
    if single:
        leaf = leaf[None]
    if not leaf.dim() or leaf.shape[0] != len(rows) or (role.set == GRAPH and leaf.is_nested):
        raise ValueError(f"{field_name(key)} has the shape {list(leaf.shape)}, but there are {len(rows)} graphs")
    if role.set == GRAPH:
        return leaf
    if leaf.dim() < 2 + role.dim or (leaf.is_nested and isinstance(leaf.shape[1], int)):
        raise ValueError(f"{field_name(key)} must have the shape [graphs, rows, ...], not {list(leaf.shape)}")
    if leaf.is_nested:
        values = _jagged_values(key, leaf, role, rows)
    else:
        _expect_lengths(key, np.full(len(rows), leaf.shape[1]), role, rows)
        values = leaf.flatten(0, 1)
    return values.movedim(0, role.dim) if role.dim else values


def _jagged_values(key: Key, leaf: Any, role: Role, rows: Segments) -> Tensor:
    if leaf.lengths() is not None:
        leaf = torch.nested.as_nested_tensor(list(leaf.unbind()), layout=torch.jagged)
    offsets = leaf.offsets()
    with torch.inference_mode() if leaf.is_inference() else ordinary_tensors(), torch.enable_grad():
        values = _Values.apply(leaf) if leaf.requires_grad else leaf.values()
    if offsets is not rows.ptr and offsets.is_cpu:
        _expect_lengths(key, offsets.diff().numpy(), role, rows)
        values = values.narrow(0, int(offsets[0]), rows.total) if len(values) != rows.total else values
    elif offsets is not rows.ptr and not offsets.is_meta:
        same = (offsets == rows.ptr.to(offsets.device)).all()
        assert_on_device(same, f"{field_name(key)} does not have the sizes of the batch's {set_name(role.set)}")
    if len(values) != rows.total:
        raise ValueError(f"{field_name(key)} has {len(values)} rows, but there are {rows.total} {set_name(role.set)}")
    return values


def _expect_lengths(key: Key, lengths: np.ndarray, role: Role, rows: Segments) -> None:
    expected = host_lengths(rows)
    if (lengths != expected).any():
        graph = int((lengths != expected).argmax())
        raise ValueError(
            f"{field_name(key)} of graph {graph} has {lengths[graph]} rows, but that graph has "
            f"{expected[graph]} {set_name(role.set)}"
        )
