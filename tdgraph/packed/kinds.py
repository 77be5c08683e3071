"""The kinds of field. Each knows how its column is read, joined, selected, padded, written and saved.

A column holds a field of B graphs. Its rows lie along `dim`; a column of Python values has one row for each graph.
`numbers` is what messages call the graphs, and `notes` is the column under `(*key, NOTES)`, if there is one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index

from tdgraph.internals import pyg
from tdgraph.packed.keys import Key, field_name, rule_name
from tdgraph.packed.tensors import concatenate, promote_and_join, stack


def objects(values: Sequence[Any] | np.ndarray) -> np.ndarray:
    """A column of Python values. `np.array` would look inside lists and tensors."""
    return np.fromiter(values, object, len(values))


def wrapper_notes(value: Any) -> dict[str, Any]:
    """The arguments that make an `EdgeIndex` or an `Index` of a plain tensor."""
    if isinstance(value, EdgeIndex):
        order = value.sort_order
        return {"sparse_size": value.sparse_size(), "sort_order": order, "is_undirected": value.is_undirected}
    return {"dim_size": value.dim_size, "is_sorted": value.is_sorted}


def _wrap(tensor: Tensor, notes: dict[str, Any]) -> Tensor:
    """The inverse of `wrapper_notes`."""
    return (Index if "dim_size" in notes else EdgeIndex)(tensor.contiguous(), **notes)


class Kind:
    """Python values, such as strings, in a NumPy array. The other kinds override what differs.

    Attributes:
        name: as saved sets and pickles have it.
        is_field: users see it under its name.
        is_ragged: a graph may have any number of rows.
        is_optional: a graph that has nothing of a node type or edge type may lack it.
    """

    name, description = "object", "Python values"
    has_column, is_field, is_tensor, is_ragged, is_optional = True, True, False, False, True

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.name,)

    def read(self, key: Key, values: Sequence[Any], dim: int, numbers: Sequence[int]) -> Any:
        """The column for each graph's value."""
        return objects(values)

    def split(self, column: Any, dim: int, lengths: np.ndarray, notes: Any) -> Sequence[Any]:
        """The inverse of `read`."""
        return column.tolist()

    def collate(self, key: Key, column: Any, notes: Any) -> tuple[Any, Any, Any]:
        """The value that a PyG `Batch` has, with its slices and increments, or with None for the usual ones."""
        return column.tolist(), None, None

    def join(self, key: Key, columns: Sequence[Any], dim: int, numbers: Sequence[int], has_notes: bool) -> Any:
        return np.concatenate(columns)

    def narrow(self, column: Any, dim: int, start: int, count: int) -> Any:
        """A view of these rows."""
        return column[start : start + count]

    def select(self, column: Any, dim: int, rows: Any) -> Any:
        """A copy of these rows: a tensor of their numbers for a tensor, and else a NumPy array."""
        return column[rows]

    def pad(self, key: Key, column: Any, dim: int, count: int) -> Any:
        """A copy with `count` blank rows at the end."""
        return np.concatenate([column, self.blank(column, dim, count)])

    def blank(self, like: Any, dim: int, count: int) -> Any:
        return objects([None] * count)

    def map(self, column: Any, function: Callable[[Tensor], Tensor], device: torch.device | None) -> Any:
        """`function` on each tensor. What holds tensors out of its reach moves to `device`."""
        return column

    def save(self, key: Key, column: Any, dim: int) -> Any:
        """What goes into files: a tensor with its rows first, or Python values."""
        return column

    def load(self, saved: Any, dim: int) -> Any:
        """The inverse of `save`."""
        return saved

    def holding(self, ndim: int) -> Kind:
        """The kind of this field once its column is replaced by a tensor of `ndim` dimensions."""
        return ROWS


class _Tensor(Kind):
    description, is_tensor = "dense tensors", True

    def collate(self, key: Key, column: Tensor, notes: Any) -> tuple[Any, Any, Any]:
        return column, None, None

    def split(self, column: Tensor, dim: int, lengths: np.ndarray, notes: Any) -> Sequence[Any]:
        return column.unbind()

    def join(self, key: Key, columns: Sequence[Any], dim: int, numbers: Sequence[int], has_notes: bool) -> Tensor:
        return concatenate(key, columns, dim, numbers)

    def narrow(self, column: Tensor, dim: int, start: int, count: int) -> Tensor:
        return column.narrow(dim, start, count)

    def select(self, column: Tensor, dim: int, rows: Tensor) -> Tensor:
        return column.index_select(dim, rows.to(column.device))

    def pad(self, key: Key, column: Tensor, dim: int, count: int) -> Tensor:
        return torch.cat([column, self.blank(column, dim, count)], dim)

    def blank(self, like: Tensor, dim: int, count: int) -> Tensor:
        return like.new_zeros([count if axis == dim else size for axis, size in enumerate(like.shape)])

    def map(self, column: Tensor, function: Callable[[Tensor], Tensor], device: torch.device | None) -> Tensor:
        return function(column)

    def save(self, key: Key, column: Tensor, dim: int) -> Tensor:
        if column.layout is not torch.strided or column.is_quantized or column.is_meta:
            raise TypeError(f"{field_name(key)} is a sparse, quantized or meta tensor, which cannot be saved")
        return column.movedim(dim, 0) if dim < column.dim() else column  # one with no rows may lack dimensions

    def load(self, saved: Tensor, dim: int) -> Tensor:
        return saved.movedim(0, dim) if dim else saved

    def holding(self, ndim: int) -> Kind:
        return self


class _Rows(_Tensor):
    """Tensors, concatenated. Those that came as an `EdgeIndex` or an `Index` have its arguments as notes."""

    name, is_ragged = "rows", True

    def read(self, key: Key, values: Sequence[Any], dim: int, numbers: Sequence[int]) -> Tensor:
        return concatenate(key, values, dim, numbers)

    def split(self, column: Tensor, dim: int, lengths: np.ndarray, notes: Any) -> Sequence[Any]:
        pieces = column.split_with_sizes(lengths.tolist(), dim)
        return pieces if notes is None else list(map(_wrap, pieces, notes))


class _Stacked(_Tensor):
    """Tensors of one shape, with a new first dimension."""

    name = "stacked"

    def read(self, key: Key, values: Sequence[Any], dim: int, numbers: Sequence[int]) -> Tensor:
        return stack(key, values, numbers)


class _Numbers(_Tensor):
    """Python numbers, as a vector. float32 rounds them, so floats are kept as notes too."""

    name = "number"

    def read(self, key: Key, values: Sequence[Any], dim: int, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(values)

    def split(self, column: Tensor, dim: int, lengths: np.ndarray, notes: Any) -> Sequence[Any]:
        if column.requires_grad or column.is_meta:
            return column.unbind()
        if notes is not None and torch.equal(torch.tensor(notes.tolist()).to(column), column):
            return notes.tolist()
        return column.tolist()

    def join(self, key: Key, columns: Sequence[Any], dim: int, numbers: Sequence[int], has_notes: bool) -> Tensor:
        return (promote_and_join if has_notes else concatenate)(key, columns, dim, numbers)

    def holding(self, ndim: int) -> Kind:
        return self if ndim == 1 else ROWS


class _Sparse(Kind):
    """Sparse matrices, and whatever else only PyG can collate. The notes are each one's `__cat_dim__` and `__inc__`."""

    name, description, is_optional = "exotic", "sparse or other special values", False

    def collate(self, key: Key, column: Any, notes: Any) -> tuple[Any, Any, Any]:
        if not len(column):
            return [], None, None
        cat_dims, incs = zip(*notes)
        return pyg.collate_values(rule_name(key), column.tolist(), cat_dims[0], incs)

    def pad(self, key: Key, column: Any, dim: int, count: int) -> Any:
        raise ValueError(f"{field_name(key)} is sparse or otherwise no dense tensor, so it cannot be padded")

    def map(self, column: Any, function: Callable[[Tensor], Tensor], device: torch.device | None) -> Any:
        def mapped(value: Any) -> Any:
            if isinstance(value, Tensor):
                return function(value)
            return value.to(device) if device is not None and hasattr(value, "to") else value

        return objects(list(map(mapped, column)))


class _Notes(Kind):
    """What it takes to give each graph its value of another field back exactly."""

    name, is_field, is_optional = "notes", False, False


class _Count(Kind):
    """`num_nodes`, which the sizes of the nodes hold. After `ToDense`, its notes are the sizes without padding."""

    name, has_column, is_field = "count", False, False

    def split(self, column: None, dim: int, lengths: np.ndarray, notes: Any) -> Sequence[Any]:
        return (lengths if notes is None else notes).tolist()


ROWS, STACKED, NUMBERS, OBJECTS, SPARSE = _Rows(), _Stacked(), _Numbers(), Kind(), _Sparse()
FIELD_NOTES, NODE_COUNT = _Notes(), _Count()
_BY_NAME = {kind.name: kind for kind in (ROWS, STACKED, NUMBERS, OBJECTS, SPARSE, FIELD_NOTES, NODE_COUNT)}


def kind_named(name: str) -> Kind:
    return _BY_NAME[name]
