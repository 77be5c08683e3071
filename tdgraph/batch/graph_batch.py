"""`GraphBatch`: its constructors, its conversions, and the operations that are particular to graphs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from tensordict import TensorClass
from torch import Tensor

from tdgraph import ops
from tdgraph.batch.convert import read_all
from tdgraph.batch.inherited import refusal, refuse_the_rest
from tdgraph.batch.tensordict_view import ENTRIES
from tdgraph.batch.tensorlike import TensorLike
from tdgraph.disk import read as disk_read
from tdgraph.disk import sharing
from tdgraph.disk import write as disk_write
from tdgraph.disk.manifest import folder_of
from tdgraph.internals.tensordict import KeepsOverrides
from tdgraph.ops.segments import Segments
from tdgraph.packed.edit import refuse_unseen_order
from tdgraph.packed.field import Field, Fields
from tdgraph.packed.indices import check_indices, flatten, named_indices
from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, set_name, steps
from tdgraph.packed.memory import compact
from tdgraph.packed.model import Packed
from tdgraph.packed.pad import Padding, Size, pad
from tdgraph.packed.put import checked_ids, put, refuse_transformed
from tdgraph.packed.roles import check_named, named_set
from tdgraph.packed.subgraph import as_mask, keep_rows
from tdgraph.pyg.read import only_nodes
from tdgraph.pyg.write import BatchWriter, to_graphs, warn_unknown


class GraphBatch(TensorLike, TensorClass, metaclass=KeepsOverrides, entries=ENTRIES):
    """A batch of graphs of different sizes, which behaves like a tensor with one batch dimension.

    `x`, `edge_index`, `batch`, `ptr` and every other field are the tensors or lists that a PyG `Batch` would have.
    PyG's standard fields are `None` when absent. In shapes, B counts the graphs, N the nodes and E the edges.

    - Read a field as `batch.x` or `batch["x"]`. In a heterogeneous batch, use `batch["paper"].x`,
      `batch["paper", "x"]` or `batch.x_dict`.
    - `batch.h = value` adds or replaces a field, and `del batch.h` deletes it. A new field gets the level that matches
      its length. If several match, it is an error: use `set_field`.
    - `batch[i]` and `batch[a:b]` are views. `batch[index]` and `batch[mask]` are copies. `batch[index] = graphs`
      replaces graphs by others of any size, and copies all graphs.
    - It is a TensorClass: `nodes`, `edges`, `graphs` and `sets` are TensorDicts of jagged and dense tensors.
      tensordict's methods that make no sense for graphs raise an error.

    Type checkers treat any unknown attribute as a field, of type `Any`. IPython and Jupyter complete the batch's own
    fields. torch's annotations allow only tensors in `torch.cat` and `torch.stack`, so use `GraphBatch.cat` and
    `GraphBatch.stack` in type-checked code.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import GraphBatch
        >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
        >>> batch.ptr
        tensor([0, 2, 5])
        >>> batch[1:].pool("x")
        tensor([[3.]])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a GraphBatch with GraphBatch.from_pyg(), GraphBatch.from_packed() or collate()")

    @classmethod
    def from_pyg(cls, source: Any, fields: Fields | None = None) -> GraphBatch:
        """Pack PyG graphs into a batch.

        Args:
            source: a `Data` or `HeteroData`, which gives a single graph with `batch_size == []`; a `Batch`, also an
                edited one; a data set, whose transform is applied once, here; or a sequence of graphs, of mappings,
                or of objects with `to_dict()`. The fields of a `Batch` and of a whole `InMemoryDataset` are shared,
                not copied.
            fields: a `Field` for each field whose role should not be inferred, by name.
        """
        batch = cls._of(*read_all(source, fields))
        _warn_of_hidden_fields(batch)
        return batch

    @classmethod
    def from_packed(
        cls,
        ptr: Tensor,
        edge_index: Tensor | None = None,
        nodes: Mapping[str, Tensor] | None = None,
        edges: Mapping[str, Tensor] | None = None,
        graphs: Mapping[str, Any] | None = None,
    ) -> GraphBatch:
        """Make a batch from flat tensors.

        Args:
            ptr: [B + 1], the offsets of each graph's nodes.
            edge_index: [2, E], with batch-wide node indices, and its edges in any order.
            nodes: a dict of fields of shape [N, ...].
            edges: a dict of fields of shape [E, ...], in the order of `edge_index`.
            graphs: a dict of fields of shape [B, ...], or of lists of B values.

        Example:
            >>> import torch
            >>> from tdgraph import GraphBatch
            >>> GraphBatch.from_packed(torch.tensor([0, 1, 3]), nodes={"x": torch.ones(3, 4)}).batch
            tensor([0, 1, 1])
        """
        values = {} if edge_index is None else {"edge_index": edge_index}
        fields = {}
        for level, given in (("node", nodes), ("edge", edges), ("graph", graphs)):
            for name, value in (given or {}).items():
                if name in values:
                    raise ValueError(f"The field {name!r} is given twice")
                values[name] = value
                by_name = named_set((None, name), False) == (level, None) and "index" not in name
                if not (by_name and isinstance(value, Tensor) and name in ("x", "pos", "edge_attr", "edge_weight")):
                    fields[name] = Field(level)
        ptr = torch.as_tensor(ptr)
        device = next((value.device for value in values.values() if isinstance(value, Tensor)), ptr.device)
        batch = cls._of(only_nodes(ptr, device, counted="x" not in values and "pos" not in values))
        batch.set_fields(values, fields)
        return batch

    @classmethod
    def load(cls, path: str | os.PathLike[str], data_class: type | None = None) -> GraphBatch:
        """Memory-map a saved data set, which may be larger than memory. Edits to the result never reach the files.

        Args:
            path: the directory that `save` or a `DatasetWriter` wrote.
            data_class: the subclass of `Data` or `HeteroData` that the graphs had. Loading never imports a class.
        """
        packed, saved = disk_read.load(folder_of(path), data_class)
        return cls._of(packed, saved.single)

    @classmethod
    def _load_memmap(cls, prefix: Any, metadata: Any, device: Any = None, **_: Any) -> GraphBatch:
        """Within a saved `TensorDict`, which has no way to name a `data_class`, and must open all the same."""
        packed, saved = disk_read.load(folder_of(os.path.abspath(prefix)), None, can_name_class=False)
        return cls._of(packed, saved.single).to(device)

    @classmethod
    def load_memmap(
        cls,
        prefix: str | os.PathLike[str],
        device: Any = None,
        non_blocking: bool = False,
        *,
        data_class: type | None = None,
    ) -> GraphBatch:
        """`load`, then `to`."""
        return cls.load(prefix, data_class).to(device, non_blocking=non_blocking)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the graphs to a directory, atomically.

        Args:
            path: the directory.
            overwrite: replace a data set that is already there.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from tdgraph import GraphBatch
            >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
            >>> batch.save("graphs")
            >>> GraphBatch.load("graphs").num_nodes
            5
        """
        disk_write.save(self._current(), self._single, folder_of(path), overwrite)

    def memmap(
        self,
        prefix: str | os.PathLike[str],
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = False,
    ) -> GraphBatch:
        """`save` with `overwrite=existsok`, then `load`. TensorClass's other two arguments have no effect."""
        self.save(prefix, overwrite=existsok)
        schema = self._current().schema
        return self._like(self.load(prefix, schema.data_class)._current().with_unseen(schema.unseen))

    def is_memmap(self) -> bool:
        """Whether this is a whole loaded data set with no edits."""
        return self._packed is not None and sharing.is_mapped(self._current())

    @property
    def nodes(self) -> Any:
        """A TensorDict of the node fields, each jagged: [B, j, ...]."""
        return self._level("nodes")

    @property
    def edges(self) -> Any:
        """A TensorDict of the edge fields. Its "edge_index" is [B, j, 2], and counts within each graph."""
        return self._level("edges")

    @property
    def graphs(self) -> Any:
        """A TensorDict of the graph fields: dense [B, ...], or Python values."""
        return self._level("graphs")

    @property
    def sets(self) -> Any:
        """A TensorDict with one TensorDict of jagged fields for each further set."""
        return self._level("sets")

    def to_pyg(self, follow_batch: Collection[str] | None = None, exclude_keys: Collection[str] | None = None) -> Any:
        """The `Batch` that PyG would collate, or the `Data` of a single graph. It shares the fields' memory.

        Args:
            follow_batch: fields that get a `<name>_batch` and a `<name>_ptr` vector, as in PyG.
            exclude_keys: fields to leave out.
        """
        packed, follow, exclude = self._current(), follow_batch or (), exclude_keys or ()
        warn_unknown(follow, {key[1] for key in packed.schema.roles})
        if self._single:
            return to_graphs(packed.updated(without=[key for key in packed.schema.roles if key[1] in exclude]))[0]
        check_indices(packed, [key for key in named_indices(packed) if key[1] not in exclude])
        return BatchWriter(packed.schema, follow, exclude)(flatten(packed))

    def to_data_list(self) -> list[Any]:
        """A PyG graph for each graph, of the class that came in. Their tensors are views of the batch's."""
        return to_graphs(self._current())

    def metadata(self) -> tuple[list[str], list[tuple[str, str, str]]]:
        """The node types and the edge types of a heterogeneous batch."""
        return self.node_types, self.edge_types

    def segments(self, level: Any = "node") -> Segments:
        """The `Segments` that say how the nodes, the edges or other rows are divided among the graphs.

        Args:
            level: "node", "edge", "graph", the name of a further set, a node type or an edge type.
        """
        return self._current().segments[self._set_key(level)]

    def pool(self, values: Any, reduce: str | Sequence[str] = "sum", level: Any = None) -> Any:
        """Reduce each graph's rows to one. A graph with no rows gives 0, or 1 for a product.

        Args:
            values: [N, ...], or the name of a field. In a heterogeneous batch, also a dict by type.
            reduce: a reduction of `tdgraph.ops.segment_reduce`, or a tuple of them.
            level: what a tensor's rows are: "node" by default, "edge", a further set or a type.

        Returns:
            [B, ...]. Several reductions give a tuple. A dict by type, or a name that types have, gives a dict by type.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from tdgraph import GraphBatch
            >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
            >>> batch.pool("x", "sum").tolist()
            [[2.0], [3.0]]
        """
        packed = self._current()
        if isinstance(values, Mapping):
            return {kind: self.pool(typed_values, reduce, kind) for kind, typed_values in values.items()}
        if isinstance(values, str) and (None, values) not in packed.columns:
            kinds = [store for store in self._types() if (store, values) in packed.columns]
            if level is not None and self._store_of(level) in kinds:
                return self.pool((level, values), reduce)
            if kinds and level is None:
                return {kind: self.pool((kind, values), reduce) for kind in kinds}
        if isinstance(values, (str, tuple)):
            key = self._tensor_key(values)
            role = packed.schema.roles[key]
            values = self._index(packed, key) if role.points_to else packed.columns[key]
            values = values.movedim(role.dim, 0) if role.dim else values
            set_key = role.set
            if level is not None and self._set_key(level) not in (set_key, *role.alternatives):
                raise ValueError(f"{field_name(key)} belongs to the {set_name(set_key)}, not to level {level!r}")
        else:
            set_key = self._set_key("node" if level is None else level)
            if set_key in packed.schema.unseen and isinstance(values, Tensor):
                refuse_unseen_order("values", values, set_key)
        rows = packed.segments[set_key]
        _expect_rows(values, rows.total, set_key)
        return ops.segment_reduce(values, rows.ptr, reduce)

    def _tensor_key(self, name: Any) -> Key:
        key = self._key(name)
        if not isinstance(self._current().columns.get(key), Tensor):
            raise KeyError(f"{field_name(key)} is no tensor" if name in self else self._lacks(key))
        return key

    def broadcast(self, values: Any, level: Any = "node") -> Tensor:
        """Repeat each graph's value for its nodes, or for the rows of another level.

        Args:
            values: [B, ...], or the name of such a field.
            level: as in `segments`.

        Returns:
            [N, ...].

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from tdgraph import GraphBatch
            >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
            >>> batch.broadcast(torch.tensor([7, 8]))
            tensor([7, 7, 8, 8, 8])
        """
        rows = self.segments(level)
        if isinstance(values, (str, tuple)):
            packed, key = self._current(), self._tensor_key(values)
            values = self._index(packed, key) if packed.schema.roles[key].points_to else packed.columns[key]
        _expect_rows(values, len(rows), GRAPH)
        return ops.segment_broadcast(values, rows.ptr, rows.total)

    def put(self, ids: Any, name: Any, values: Tensor, *, as_stored: bool = False) -> None:
        """Overwrite one field of some graphs in place. Views see it, and a loaded data set's files do not.

        Args:
            ids: distinct positions, such as the `graph_id` of a loader's batch.
            name: the field.
            values: that field as a batch of those graphs has it.
            as_stored: the values have the order and the meaning of the stored ones. Behind a transform that may have
                changed the field, `put` is an error without this.
        """
        packed, key = self._graphs("put"), self._tensor_key(name)
        if not as_stored:
            refuse_transformed(self, [packed], ids, key, values)
        ids = checked_ids(ids, len(packed))
        put([packed], ids, ids, key, values)

    def subgraph(self, node_mask: Any) -> GraphBatch:
        """A new batch with only these nodes and the edges among them. Every index is renumbered.

        Args:
            node_mask: bool [N], or increasing node indices; in a heterogeneous batch, a dict of those by type.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from tdgraph import GraphBatch
            >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
            >>> batch.subgraph(torch.tensor([0, 3, 4])).ptr
            tensor([0, 1, 3])
        """
        return self._keep(node_mask, "node")

    def edge_subgraph(self, edge_mask: Any) -> GraphBatch:
        """A new batch with all the nodes and only these edges.

        Args:
            edge_mask: bool [E], or increasing edge indices; in a heterogeneous batch, a dict of those by type.
        """
        return self._keep(edge_mask, "edge")

    def _keep(self, chosen: Any, level: str) -> GraphBatch:
        packed, masks = self._current(), {}
        for kind, mask in chosen.items() if isinstance(chosen, Mapping) else [(level, chosen)]:
            set_key = self._set_key(kind)
            if set_key[0] != level:
                raise ValueError(f"{kind!r} is no {level} type")
            masks[set_key] = as_mask(mask, packed, set_key)
        return self._of(keep_rows(packed, masks), self._single)

    def pad_to(
        self, nodes: Size = None, edges: Size = None, graphs: int | None = None, sets: Mapping[str, int] | None = None
    ) -> GraphBatch:
        """A copy with padding graphs appended, so that it has exactly these sizes.

        It gains `node_mask`, `edge_mask` and `graph_mask`, which are True for what is real. Padding is 0, and
        padding edges join padding nodes only. A value of one shape in all graphs, such as `cell`, has that shape in
        the padding graphs too.

        Args:
            nodes: more than the batch has, if edges are padded. In a heterogeneous batch it holds for each
                type, or is a dict by type.
            edges: the number of edges, or a dict of it by type.
            graphs: more than the batch has, if anything else is padded. `num_graphs + 1` by default.
            sets: the sizes of further sets, by name.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from tdgraph import GraphBatch
            >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1)), Data(x=torch.ones(3, 1))])
            >>> batch.pad_to(nodes=8).ptr
            tensor([0, 2, 5, 8])
        """
        packed, padding = self._current(), Padding(nodes, edges, graphs, sets)
        padding.check_unambiguous(packed)
        return self._of(pad(packed, padding))

    def validate(self) -> bool:
        """Return True, or raise an error that names the first bad field and graph."""
        packed = self._current()
        for key, column in packed.tensors().items():
            role = packed.schema.roles[key]
            _expect_rows(column.movedim(role.dim, 0), packed.segments[role.set].total, role.set, field_name(key))
            check_named(packed, key, packed.segments)
            check_indices(packed, [key])
        return True

    def _no_attribute(self, name: str) -> AttributeError:
        return refusal(name) if name in _REFUSED else TensorLike._no_attribute(self, name)

    def _is_reserved(self, name: str) -> bool:
        return name not in _REFUSED and TensorLike._is_reserved(self, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # torch.save takes protocol 2, and its file must not depend on another.
        by_path = protocol > 2 and self.is_memmap()
        return _unpickle, ((sharing.by_path if by_path else compact)(self._current()), self._single)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, GraphBatch) and other is not self:
            raise TypeError("== makes no sense for whole graphs. Compare their fields.")
        return other is self

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = object.__hash__

    def _repr_html_(self) -> None:
        """Notebooks then show `__repr__`."""

    def __repr__(self) -> str:
        packed = self._current()
        head = "a single graph" if self._single else f"{len(packed)} graph{'s' * (len(packed) != 1)}"
        lines = [f"GraphBatch({head} on {packed.device}"]
        for set_key in sorted(packed.segments, key=lambda key: (key == GRAPH, key[0] != "node", key[0] != "edge")):
            fields = [
                f"{'.'.join(steps(key if key[0] != set_key[1] else (None, *key[1:])))} {_summary(packed.columns[key])}"
                for key, role in packed.schema.roles.items()
                if role.set == set_key and role.kind.is_field
            ]
            if fields or set_key[0] in ("node", "edge"):
                label = "graphs" if set_key == GRAPH else f"{packed.segments[set_key].total} {set_name(set_key)}"
                lines.append(f"  {label}{': ' * bool(fields)}{', '.join(fields)}")
        return "\n".join(lines) + ")"


_REFUSED = refuse_the_rest(GraphBatch, GraphBatch._own_names)


def _unpickle(packed: Packed, single: bool) -> GraphBatch:
    """Saved files name this function, and the classes within `packed`."""
    return GraphBatch._of(packed, single)


# Another process gets a path for slices and for unedited fields too: see sharing.py.
ForkingPickler.register(GraphBatch, lambda batch: (_unpickle, (batch._current(), batch._single)))


def _warn_of_hidden_fields(batch: GraphBatch) -> None:
    for store, name, *_ in batch._current().schema.roles:
        if store is None and batch._is_reserved(name):
            warnings.warn(f"batch.{name} is an attribute of GraphBatch. The field is batch[{name!r}].", stacklevel=3)


def _summary(column: Any) -> str:
    if isinstance(column, Tensor):
        return f"{str(column.dtype).removeprefix('torch.')}{list(column.shape)}"
    return type(column[0]).__name__ if len(column) else "object"


def _expect_rows(values: Any, rows: int, set_key: SetKey, name: str = "values") -> None:
    if not isinstance(values, Tensor) or values.is_nested:
        raise TypeError(f"{name} must be a dense tensor or the name of one, not a {type(values).__name__}")
    if not values.dim() or values.shape[0] != rows:
        raise ValueError(f"{name} has the shape {list(values.shape)}, but the batch has {rows} {set_name(set_key)}")


def collate(samples: Iterable[Any], fields: Fields | None = None) -> GraphBatch:
    """Make one `GraphBatch` from graphs or batches. It can be the `collate_fn` of any torch loader.

    Args:
        samples: graphs or batches, of any kind that `GraphBatch.from_pyg` takes.
        fields: a `Field` for each field whose role should not be inferred, by name.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import collate
        >>> collate([Data(x=torch.ones(2, 1)), Data(x=torch.ones(1, 1))]).batch
        tensor([0, 0, 1])
    """
    batch = GraphBatch._of(read_all(samples, fields)[0])
    _warn_of_hidden_fields(batch)
    return batch
