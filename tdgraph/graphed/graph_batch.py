"""What a model is given in place of a `GraphBatch` while it is recorded. That keeps its sizes in NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tdgraph import nn, ops
from tdgraph.batch import GraphBatch
from tdgraph.batch.fields import OPTIONAL, WIDTHS
from tdgraph.packed.keys import GRAPH, store_set
from tdgraph.packed.kinds import FIELD_NOTES
from tdgraph.static.errors import CannotReplay, current_line


class SegmentsView:
    def __init__(self, ptr: Tensor, total: int, index: Tensor | None) -> None:
        self.ptr, self.total, self._index = ptr, total, index

    def __len__(self) -> int:
        return self.ptr.shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        return self.ptr.diff()

    @property
    def max_length(self) -> Any:
        return self.lengths.max().item()

    @property
    def cu_seqlens(self) -> Tensor:
        return self.ptr.int()

    @property
    def index(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=self.total) if self._index is None else self._index

    @property
    def position(self) -> Tensor:
        return torch.arange(self.total, device=self.ptr.device) - self.ptr[self.index]

    def to_dense(self, values: Tensor, fill_value: float = 0, length: int | None = None) -> tuple[Tensor, Tensor]:
        if length is not None and self.max_length > length:
            raise ValueError("a segment is longer than `length`")
        return nn.to_dense_batch(values, self.index, fill_value, length, self.__len__())

    def from_dense(self, padded: Tensor) -> Tensor:
        return padded[self.index, self.position]


class GraphBatchView:
    """The fields of one store of a batch, with the part of its interface that models use."""

    def __init__(self, stores: dict[Any, dict[str, Any]], sets: Any, roles: Any, store: Any = None) -> None:
        vars(self).update(_stores=stores, _sets=sets, _roles=roles, _store=store)

    @classmethod
    def of(cls, batch: Any) -> GraphBatchView | None:
        """None for a batch that needs its own checks: a single graph, or one whose edges were regrouped."""
        packed = batch._current()
        if batch._single or packed.schema.unseen:
            return None
        stores: dict[Any, dict[str, Any]] = {store: {} for store in (None, *packed.schema.stores)}
        roles = []
        for key, role in packed.schema.roles.items():
            if role.kind is not FIELD_NOTES and role.kind.has_column:
                stores[key[0]][key[1]] = batch._read(*key[:2]) if role.kind.is_tensor else Unread()
                roles.append((key[:2], role.set, role.dim, bool(role.points_to)))
        sets = {
            key: SegmentsView(rows.ptr, rows.total, rows.index if key[0] == "node" else None)
            for key, rows in packed.segments.items()
        }
        return cls(stores, sets, frozenset(roles))

    def counted_places(self) -> Iterator[tuple[Any, str, int | None, Any]]:
        """As `internals.storages.counted_places`."""
        for (store, name), _, dim, _ in self._roles:
            if isinstance(self._stores[store][name], Tensor):
                yield self._stores[store], name, dim, store
        for key, rows in self._sets.items():
            names = {"ptr": 0, "total": None} | ({} if rows._index is None else {"_index": 0})
            yield from ((vars(rows), name, dim, key[1:]) for name, dim in names.items())

    def write_back(self, batch: Any, before: dict[Any, dict[str, Any]]) -> None:
        """Assign to `batch` what was assigned to this, whose fields were as `before`."""
        for store, fields in self._stores.items():
            for name in [*fields, *(before[store].keys() - fields.keys())]:
                if fields.get(name) is not before[store].get(name):
                    batch.set_field(name if store is None else (store, name), fields.get(name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return GraphBatch

    def __len__(self) -> int:
        return self._sets[GRAPH].total

    def __getattr__(self, name: str) -> Any:
        fields, store = self._stores[self._store], self._store
        types = [kind for kind in self._stores if kind is not None]
        if name in fields:
            return fields[name]
        if name == "num_graphs":
            return self.__len__()
        if name in ("num_nodes", "num_edges"):
            return sum(
                rows.total for key, rows in self._sets.items() if key[0] == name[4:8] and store in (None, key[1])
            )
        if name in ("batch", "ptr") and ("node", store) in self._sets:
            return self._sets["node", store].ptr if name == "ptr" else self._sets["node", store].index
        if name == "device":
            return self._sets[GRAPH].ptr.device
        if name in WIDTHS and WIDTHS[name] in fields:
            return 1 if fields[WIDTHS[name]].dim() == 1 else fields[WIDTHS[name]].shape[-1]
        if types and name in ("node_types", "edge_types"):
            return [kind for kind in types if store_set(kind)[0] == name[:4]]
        if types and name.endswith("_dict"):
            return {kind: getattr(self[kind], name[:-5]) for kind in types if hasattr(self[kind], name[:-5])}
        if hasattr(GraphBatch, name) and not name.startswith("_"):
            remedy = "Do that before the call. Fields, sizes, `pool`, `broadcast` and `segments` can be replayed."
            raise CannotReplay(f"uses `GraphBatch.{name}`", remedy, current_line())
        if name in OPTIONAL and not types:
            return None
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_index = any(key == (self._store, name) and points for key, _, _, points in self._roles)
        if is_index or "index" in name or name.endswith("_dict") or name in ("batch", "ptr"):
            remedy = "Keep it in a variable: a GraphBatch regroups its edges on the host."
            raise CannotReplay(f"assigns `{name}` to a GraphBatch", remedy, current_line())
        self._stores[self._store][name] = value

    def __getitem__(self, name: Any) -> Any:
        if name in self._stores:
            return GraphBatchView(self._stores, self._sets, self._roles, name)
        return self[name[0]][name[1]] if isinstance(name, tuple) and len(name) == 2 else getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: Any) -> bool:
        return name in self._stores[self._store]

    def segments(self, level: Any = "node") -> SegmentsView:
        keys = (
            (store_set(level),)
            if level in self._stores
            else (key for key in self._sets if key[0] == level and not any(key[1:]))
        )
        return self._sets[next(iter(keys))]

    def pool(self, values: Any, reduce: Any = "sum", level: Any = None) -> Any:
        if isinstance(values, Mapping):
            return {kind: self.pool(part, reduce, kind) for kind, part in values.items()}
        if isinstance(values, str):
            ((rows, dim),) = [
                (rows, dim)
                for key, rows, dim, _ in self._roles
                if key == (level if level in self._stores else None, values)
            ]
            values, segments = self[level if level in self._stores else None][values].movedim(dim, 0), self._sets[rows]
        else:
            segments = self.segments("node" if level is None else level)
        if values.shape[0] != segments.total:
            raise ValueError("the values to pool do not fit their level")
        return ops.segment_reduce(values, segments.ptr, reduce)

    def broadcast(self, values: Any, level: Any = "node") -> Tensor:
        rows = self.segments(level)
        return ops.segment_broadcast(self[values] if isinstance(values, str) else values, rows.ptr, rows.total)


class Unread:
    """Stands for a field of Python values, which a replay cannot read."""
