"""`GraphDataset`."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Dataset
from torch_geometric.transforms import Compose

from tdgraph.batch import GraphBatch
from tdgraph.batch.convert import Stored
from tdgraph.batch.tensorlike import parse_index
from tdgraph.datasets.draws import read_source
from tdgraph.datasets.shards import as_one, common_info
from tdgraph.datasets.writer import DatasetWriter
from tdgraph.disk import read as disk_read
from tdgraph.disk.info import merged
from tdgraph.disk.manifest import folder_of
from tdgraph.internals import pyg
from tdgraph.internals.torch import ordinary_tensors
from tdgraph.packed.field import Field, Fields, declarations
from tdgraph.packed.join import cat
from tdgraph.packed.keys import Item, Key
from tdgraph.packed.model import Packed
from tdgraph.packed.put import Change, checked_ids, put, refuse_transformed, versions
from tdgraph.packed.select import narrow, positions, select
from tdgraph.packed.write_through import FieldCopy, Origin, RebuiltDict, RebuiltList
from tdgraph.pyg.chains import split_chain, steps_of
from tdgraph.pyg.read import overrides
from tdgraph.pyg.write import to_graphs

Path = str | os.PathLike[str]
_OWN_ATTRIBUTES = ("info", "transform", "pre_transform", "pre_filter", "root", "log", "force_reload")


class _Writes:
    """Counts writes in this process, and in memory that forked ones share. So a worker can tell that it is stale."""

    def __init__(self) -> None:
        self.local, self.shared = 0, memoryview(mmap.mmap(-1, 8)).cast("q")

    def count(self) -> None:
        self.local = self.shared[0] = self.local + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return _Writes, ()


class GraphDataset(Stored, Dataset):  # type: ignore[misc]
    """A PyG `Dataset` on packed graphs. Its slices and shuffles share them, and keep the loader's fast path.

    `len()`, `get`, `index_select`, `num_classes`, and `y` or any other field work as for an `InMemoryDataset`. There
    is no `data`, `copy` or `to`.

    Args:
        source: what `GraphBatch.from_pyg` takes. A data set's own transform is applied once, here, unless it is
            random. Then it becomes the first part of `transform`, and draws anew at each read.
        transform: runs at each access, as in PyG.
        info: a dict of what belongs to the whole set, such as a target's mean. Its entries are added to those of the
            source, and take the place of those with the same names.

    Attributes:
        info: that dict. It is saved with the graphs.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import GraphDataset
        >>> dataset = GraphDataset([Data(x=torch.ones(2, 4), y=torch.tensor([at % 3])) for at in range(10)])
        >>> dataset.shuffle()[:0.9], dataset.num_classes
        (GraphDataset(9), 3)
    """

    def __init__(
        self, source: Any, transform: Callable[[Any], Any] | None = None, info: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(transform=transform)
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be callable, and is a {type(transform).__name__}")
        if isinstance(source, (str, os.PathLike)):
            raise TypeError("The source must be graphs. For a saved data set, call GraphDataset.load(path).")
        packed, random = read_source(source)
        if random is not None:
            self.transform = random if transform is None else Compose([random, transform])
        self.info: dict[str, Any] = merged(packed.schema.infos, info)
        self._hold([packed])
        if isinstance(source, GraphDataset):
            self._writes: _Writes = source._writes  # they may share their graphs

    def _hold(self, parts: Iterable[Packed]) -> None:
        self._parts, self._writes = [GraphBatch._of(part.with_infos(())) for part in parts], _Writes()
        self._firsts = [0, *itertools.accumulate(map(len, self._parts))]

    @classmethod
    def load(
        cls,
        paths: Path | Iterable[Path],
        transform: Callable[[Any], Any] | None = None,
        *,
        data_class: type | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> GraphDataset:
        """Memory-map a saved data set, or several as one. Nothing is copied.

        Args:
            paths: a directory, or a list of them, whose graphs follow each other in that order.
            transform: runs at each access, as in PyG.
            data_class: as in `GraphBatch.load`.
            info: takes the place of the saved one. Without it, shards must agree on the entries that they share.
        """
        folders = list(map(folder_of, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
        if not folders:
            raise ValueError("No path was given")
        parts = [disk_read.load(folder, data_class)[0] for folder in folders]
        dataset = cls.__new__(cls)
        GraphDataset.__init__(dataset, [], transform, common_info(parts, folders) if info is None else info)
        dataset._hold(as_one(parts, folders))
        return dataset

    def save(self, path: Path, *, overwrite: bool = False) -> None:
        """Write the graphs in their present order, with `info` and without the transform, atomically.

        Args:
            path: the directory.
            overwrite: replace a data set that is already there.
        """
        with DatasetWriter(path, overwrite=overwrite, progress=False) as writer:
            stored = copy.copy(self)
            stored.transform = None
            writer.add(stored)

    def put(self, ids: Any, name: Any, values: Tensor, *, as_stored: bool = False) -> None:
        """As `GraphBatch.put`. `ids` are positions in this data set, and all that share its graphs see the write."""
        key = self._parts[0]._tensor_key(name)
        if not as_stored:
            refuse_transformed(self, stored_parts(self), ids, key, values, changes_of(self))
        self._put(ids, key, values)

    def _put(self, ids: Any, key: Key, values: Tensor) -> None:
        ids = checked_ids(ids, len(self))
        if not put(stored_parts(self), self._numbers(ids), ids, key, values):
            self._writes.count()

    def set_field(self, name: Any, values: Any, level: str | Field | None = None) -> None:
        """Add or replace a field, in memory; None deletes it. `dataset.name = values` does the same.

        Data sets that were taken from this one, or that it was taken from, keep the fields that they have.

        Args:
            values: those of all its graphs, in its order and before its transform, as `GraphBatch.set_field` takes
                them. A tensor or an array is copied.
            level: "node", "edge", "graph" or a `Field`. Without it, the field joins the one set with as many rows.
        """
        with ordinary_tensors():
            if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
                values = torch.from_numpy(np.ascontiguousarray(values).copy())
            if isinstance(values, Tensor):
                values = values.detach().to(self._parts[0]._current().device, copy=True)
            parts = self._shared_with(name, values, level)
            if parts is None:
                parts = [self._edited(None, name, values, level)]
                pyg.set_indices(self, None)
        writes = self._writes
        self._hold(parts)
        self._writes = writes
        writes.count()
        if name not in _OWN_ATTRIBUTES and not str(name).startswith("_"):
            self.__dict__.pop(name, None)  # it would hide the field

    def _edited(self, only: str | None, name: Any, values: Any, level: str | Field | None) -> Packed:
        graphs = GraphBatch._of(self._joined(only))
        graphs.set_field(name, values, level)
        return graphs._current()

    def _shared_with(self, name: Any, values: Any, level: str | Field | None) -> list[Packed] | None:
        """Its parts with this field, and with no copy of the others, which may be on disk. None if that cannot be."""
        numbers = positions(self.indices())
        order = numbers.argsort()
        if not (isinstance(values, Tensor) and np.array_equal(numbers[order], np.arange(self.len()))):
            return None
        key, parts = self._parts[0]._key(name), stored_parts(self)
        roles = parts[0].schema.roles
        if "index" in key[1] or (key in roles and roles[key].points_to) or getattr(level, "points_to", None):
            return None
        if any(other[:2] == key and other != key for other in roles):
            return None
        edited = self._edited(key[1], name, values, level)
        role = edited.schema.roles[key]
        if role.points_to or role.set not in parts[0].segments:
            return None
        lengths = [part.lengths(role.set) for part in parts]
        if not np.array_equal(edited.lengths(role.set)[order], np.concatenate(lengths)):
            return None
        edited = edited if np.array_equal(numbers, numbers[order]) else select(edited, order)
        return [
            part.updated({key: role}, {key: narrow(edited, first, first + len(part)).columns[key]})
            for part, first in zip(parts, self._firsts)
        ]

    def len(self) -> int:
        """The number of stored graphs, of which `indices()` are in use."""
        return self._firsts[-1]

    def get(self, idx: int) -> Any:
        """The stored graph `idx`, before the transform."""
        if self._writes.local != self._writes.shared[0]:
            raise RuntimeError(
                "set_field() or put() has changed the data set since this worker started. Use tdgraph's DataLoader, "
                "or no workers."
            )
        idx = range(self.len())[idx]
        part = bisect.bisect_right(self._firsts, idx) - 1
        idx -= self._firsts[part]
        return to_graphs(narrow(self._parts[part]._current(), idx, idx + 1))[0]

    def index_select(self, idx: Any) -> GraphDataset:
        """The data set of these graphs, given by a slice, indices or a mask. It shares their memory."""
        if isinstance(idx, slice):
            return super().index_select(idx)
        dataset = copy.copy(self)
        chosen = parse_index(idx.flatten() if isinstance(idx, (Tensor, np.ndarray)) else list(idx), len(self))
        pyg.set_indices(dataset, self._numbers(positions(chosen)))
        return dataset

    @property
    def num_classes(self) -> int:
        """As an `InMemoryDataset` counts them: among all stored graphs, unless there is a transform."""
        if self.transform is not None:
            return super().num_classes
        labels = [part["y"] for part in self._parts if "y" in part]
        return pyg.count_classes(self, torch.cat(labels) if labels and self.len() else None)

    def __getattr__(self, name: str) -> Any:
        """A field of all its graphs, before the transform. An in-place write to a tensor reaches them."""
        if name.startswith("_") or name not in self._parts[0]:
            return object.__getattribute__(self, name)  # which raises, and with a property's own error
        with ordinary_tensors():
            return self._writable((None, name), self._field((None, name)))

    def _joined(self, only: str | None) -> Packed:
        runs = list(self._runs(max(len(self), 1), only))
        return runs[0] if len(runs) == 1 else cat(runs)

    def _field(self, key: Key) -> Any:
        value = GraphBatch._of(self._joined(key[1]))[key[1]]
        for step in key[2:]:
            value = value[step.position if isinstance(step, Item) else step]
        return value

    def _writable(self, key: Key, value: Any) -> Any:
        """`value`, the field `key`, in a form that loses no write."""
        column = self._parts[0]._current().columns.get(key)
        if isinstance(column, Tensor) and type(value) is Tensor and value is not column:
            origin = Origin(
                value,
                functools.partial(self._field, key),
                functools.partial(self._put, range(len(self)), key),
                lambda: [self._writes.local, *map(versions, stored_parts(self))],
            )
            return origin.wrap_views(value)
        if type(value) not in (list, dict):
            return value
        rebuilt: Any
        if type(value) is dict:
            rebuilt = RebuiltDict({step: self._writable((*key, step), entry) for step, entry in value.items()})
        elif column is None:
            rebuilt = RebuiltList(self._writable((*key, Item(at)), entry) for at, entry in enumerate(value))
        else:
            rebuilt = RebuiltList(value)
        rebuilt.field = key[1]
        return rebuilt

    def __setattr__(self, name: str, value: Any) -> None:
        """An array with rows, or a list with a value for each graph, is a field. Anything else is an attribute."""
        if name.startswith("_") or name in _OWN_ATTRIBUTES or hasattr(type(self), name) or "_parts" not in vars(self):
            super().__setattr__(name, value)
        elif name in self._parts[0]:
            if not self._is_own_field((None, name), value):  # `dataset.y -= 1` writes in place, and then assigns
                self.set_field(name, value)
        elif value.ndim if isinstance(value, (Tensor, np.ndarray)) else type(value) is list and len(value) == len(self):
            try:
                self.set_field(name, value)
            except ValueError as error:
                advice = f"For a value of the whole set, write dataset.info[{name!r}] = ..."
                raise ValueError(f"{str(error).rstrip('.')}. {advice}") from None
        else:
            super().__setattr__(name, value)

    def _is_own_field(self, key: Key, value: Any) -> bool:
        if isinstance(value, FieldCopy):
            read: Any = value.origin.read
            return read.func.__self__ is self and read.args == (key,) and value.is_set_to(value.origin.values)
        return isinstance(value, Tensor) and value is self._field(key)

    def _declarations(self) -> Fields:
        return declarations(self._parts[0]._current().schema)

    def _numbers(self, items: np.ndarray) -> np.ndarray:
        indices = self.indices()
        return indices.start + indices.step * items if isinstance(indices, range) else np.asarray(indices)[items]

    def _why_not_packed(self) -> str:
        if split_chain(self.transform)[0]:
            return "the data set's transform runs on every access"
        name = overrides(self, GraphDataset, "get", "len", "__getitem__", "__getitems__")
        return name and f"{type(self).__name__} has a {name}() of its own"

    def _runs(self, size: int, only: str | None = None) -> Iterator[Packed]:
        parts, indices = [holder._current() for holder in self._parts], self.indices()
        if only is not None:
            parts = [whole.updated(without=[key for key in whole.schema.roles if key[1] != only]) for whole in parts]
        if isinstance(indices, range) and indices == range(self.len()):
            for part in parts:
                for start in range(0, max(len(part), 1), size):
                    yield part if len(part) <= size else narrow(part, start, min(start + size, len(part)))
            return
        for start in range(0, max(len(self), 1), size):
            numbers = positions(indices[start : start + size])
            owners = np.searchsorted(self._firsts, numbers, "right") - 1
            order = owners.argsort(kind="stable")
            shares = np.split(numbers[order], np.searchsorted(owners[order], range(1, len(parts))))
            pieces = [select(part, share - first) for part, first, share in zip(parts, self._firsts, shares)]
            yield pieces[0] if len(pieces) == 1 else select(cat(pieces), order.argsort())


def changes_of(dataset: Any) -> list[Change]:
    """What a data set does to its stored graphs as it is read."""
    changes = list(map(Change.of, steps_of(getattr(dataset, "__dict__", {}).get("transform"))))
    if isinstance(dataset, GraphDataset) and (name := overrides(dataset, GraphDataset, "get", "__getitem__")):
        changes.append(Change(f"{type(dataset).__name__}.{name}()", None))
    return changes


def stored_parts(dataset: Any) -> list[Packed]:
    """The graphs that `put` may write to, if `dataset` has any."""
    holders = dataset._parts if isinstance(dataset, GraphDataset) else [dataset] * isinstance(dataset, GraphBatch)
    return [holder._current() for holder in holders]
