"""`GraphBatch` and `collate`, as editors and type checkers see them. tests/test_stub.py holds this to the class.

The class reads its fields through `__getattr__`, and inherits hundreds of TensorClass's names that it refuses.
This stub has no module beside it: it would hide that module from mypy, and jedi would merge the two.
"""

# jedi offers no completions on `Tensor | Any`, and does on `Union[Tensor, Any]`.
# ruff: noqa: UP007

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, Union, final, overload

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from tdgraph.ops.segments import Segments
from tdgraph.packed.field import Field, Fields
from tdgraph.packed.pad import Size

@final
class GraphBatch:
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

    # PyG's standard fields are None when absent. The union with Any allows that, and asks for no check before each use.
    x: Union[Tensor, Any]
    """[N, ...]: the node features, or None."""
    edge_index: Union[Tensor, Any]
    """[2, E]: the source and target of each edge, numbered through the batch, or None. Do not change it in place."""
    edge_attr: Union[Tensor, Any]
    """[E, ...]: the edge features, or None."""
    edge_weight: Union[Tensor, Any]
    """[E]: the edge weights, or None."""
    y: Union[Tensor, Any]
    """The targets, of graphs or of nodes, or None."""
    pos: Union[Tensor, Any]
    """[N, D]: the node positions, or None."""
    time: Union[Tensor, Any]
    """The timestamps, of nodes or of edges, or None."""
    face: Union[Tensor, Any]
    """[3, F]: the nodes of each triangle, numbered through the batch, or None."""
    x_dict: dict[str, Tensor]
    """`x` by node type, in a heterogeneous batch. Any other field has a `_dict` too."""
    edge_index_dict: dict[tuple[str, str, str], Tensor]
    """`edge_index` by edge type, in a heterogeneous batch."""

    def __getattr__(self, name: str) -> Any:
        """Any other field, as a PyG `Batch` would have it."""
    def __setattr__(self, name: str, value: Any) -> None:
        """Add or replace a field. A new one joins the one set that has as many rows."""
    def __delattr__(self, name: str) -> None:
        """Delete a field."""
    @property
    def batch(self) -> Tensor:
        """[N]: the graph of each node."""
    @property
    def ptr(self) -> Tensor:
        """[B + 1]: graph i has the nodes `ptr[i]:ptr[i + 1]`."""
    @property
    def batch_dict(self) -> dict[str, Tensor]:
        """`batch` by node type, in a heterogeneous batch."""
    @property
    def ptr_dict(self) -> dict[str, Tensor]:
        """`ptr` by node type, in a heterogeneous batch."""
    @property
    def num_graphs(self) -> int:
        """B, the number of graphs."""
    @property
    def num_nodes(self) -> int:
        """N, the number of nodes in all graphs."""
    @property
    def num_edges(self) -> int:
        """E, the number of edges in all graphs."""
    @property
    def num_features(self) -> Union[int, Any]:
        """The same as `num_node_features`."""
    @property
    def num_node_features(self) -> Union[int, Any]:
        """The width of `x`, or 0 without it. In a heterogeneous batch, a dict by type."""
    @property
    def num_edge_features(self) -> Union[int, Any]:
        """The width of `edge_attr`, or 0 without it. In a heterogeneous batch, a dict by type."""
    @property
    def node_types(self) -> list[str]:
        """The node types of a heterogeneous batch."""
    @property
    def edge_types(self) -> list[tuple[str, str, str]]:
        """The edge types of a heterogeneous batch."""
    @property
    def nodes(self) -> TensorDict:
        """A TensorDict of the node fields, each jagged: [B, j, ...]."""
    @property
    def edges(self) -> TensorDict:
        """A TensorDict of the edge fields. Its "edge_index" is [B, j, 2], and counts within each graph."""
    @property
    def graphs(self) -> TensorDict:
        """A TensorDict of the graph fields: dense [B, ...], or Python values."""
    @property
    def sets(self) -> TensorDict:
        """A TensorDict with one TensorDict of jagged fields for each further set."""
    @property
    def batch_size(self) -> torch.Size:
        """[B], or [] for a single graph."""
    @property
    def device(self) -> torch.device:
        """The device of all the tensors."""
    @property
    def names(self) -> list[None]:
        """The names of the batch dimensions, as for any TensorClass. They are always None."""
    @property
    def is_locked(self) -> bool:
        """Whether edits are refused, after `lock_()` or within a locked TensorDict."""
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
    @classmethod
    def from_packed(
        cls,
        ptr: Tensor | Sequence[int],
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
    def to_pyg(self, follow_batch: Collection[str] | None = None, exclude_keys: Collection[str] | None = None) -> Any:
        """The `Batch` that PyG would collate, or the `Data` of a single graph. It shares the fields' memory.

        Args:
            follow_batch: fields that get a `<name>_batch` and a `<name>_ptr` vector, as in PyG.
            exclude_keys: fields to leave out.
        """
    def to_data_list(self) -> list[Any]:
        """A PyG graph for each graph, of the class that came in. Their tensors are views of the batch's."""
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
    @classmethod
    def load(cls, path: str | os.PathLike[str], data_class: type | None = None) -> GraphBatch:
        """Memory-map a saved data set, which may be larger than memory. Edits to the result never reach the files.

        Args:
            path: the directory that `save` or a `DatasetWriter` wrote.
            data_class: the subclass of `Data` or `HeteroData` that the graphs had. Loading never imports a class.
        """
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
    def memmap(
        self,
        prefix: str | os.PathLike[str],
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = False,
    ) -> GraphBatch:
        """`save` with `overwrite=existsok`, then `load`. TensorClass's other two arguments have no effect."""
    def is_memmap(self) -> bool:
        """Whether this is a whole loaded data set with no edits."""
    def metadata(self) -> tuple[list[str], list[tuple[str, str, str]]]:
        """The node types and the edge types of a heterogeneous batch."""
    def segments(self, level: Any = "node") -> Segments:
        """The `Segments` that say how the nodes, the edges or other rows are divided among the graphs.

        Args:
            level: "node", "edge", "graph", the name of a further set, a node type or an edge type.
        """
    def put(self, ids: Any, name: Any, values: Tensor, *, as_stored: bool = False) -> None:
        """Overwrite one field of some graphs in place. Views see it, and a loaded data set's files do not.

        Args:
            ids: distinct positions, such as the `graph_id` of a loader's batch.
            name: the field.
            values: that field as a batch of those graphs has it.
            as_stored: the values have the order and the meaning of the stored ones. Behind a transform that may have
                changed the field, `put` is an error without this.
        """
    def validate(self) -> bool:
        """Return True, or raise an error that names the first bad field and graph."""
    @overload
    def pool(self, values: Tensor, reduce: str = "sum", level: Any = None) -> Tensor:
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
    @overload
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
    def set_field(self, name: Any, value: Any, level: str | Field | None = None) -> None:
        """Add, replace or delete a field.

        Args:
            name: a string; in a heterogeneous batch also (type, string).
            value: a tensor in PyG's layout, with batch-wide indices; a list with a value for each graph; or None,
                which deletes the field.
            level: "node", "edge", "graph" or a further set; or a `Field`, for an index or another dimension.
                Without it, the field gets the one level that matches its length.
        """
    def set_fields(self, values: Mapping[Any, Any], fields: Mapping[Any, Field] | None = None) -> None:
        """Set several fields at once. Use it to change the number or the order of the edges.

        `edge_index` and its like may be in any order. Their rows are regrouped by graph, and those of the other
        `values` of the same level with them.

        Args:
            values: the new values by name, each as in `set_field`.
            fields: a `Field` for some of the same names.
        """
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
    def edge_subgraph(self, edge_mask: Any) -> GraphBatch:
        """A new batch with all the nodes and only these edges.

        Args:
            edge_mask: bool [E], or increasing edge indices; in a heterogeneous batch, a dict of those by type.
        """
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
    def __len__(self) -> int:
        """The number of graphs; as for any TensorClass, 0 without a batch dimension."""
    def __bool__(self) -> bool:
        """False for a batch of no graphs."""
    def __iter__(self) -> Iterator[GraphBatch]:
        """Each graph, as a view."""
    def __contains__(self, name: Any) -> bool:
        """Whether a field of this name exists."""
    @overload
    def __getitem__(
        self, index: int | np.integer[Any] | slice | range | list[int] | Tensor | np.ndarray | EllipsisType | None
    ) -> GraphBatch:
        """A graph, by an int; a view, by a slice; a copy, by a list, a tensor or a mask."""
    @overload
    def __getitem__(self, index: Any) -> Any:
        """A field, by its name; in a heterogeneous batch, also the fields of a type."""
    def __setitem__(self, index: Any, value: Any) -> None:
        """Replace graphs by others of any size, or assign a field by its name. Views keep the old graphs."""
    def __delitem__(self, name: Any) -> None:
        """Delete a field, or a type with all its fields."""
    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[GraphBatch, ...]:
        """Views of `split_size` graphs each, or of these sizes."""
    def chunk(self, chunks: int, dim: int = 0) -> tuple[GraphBatch, ...]:
        """At most `chunks` views of equal size, but for the last."""
    def unbind(self, dim: int = 0) -> tuple[GraphBatch, ...]:
        """Each graph, as a view."""
    def squeeze(self, dim: int = 0) -> GraphBatch:
        """A batch of one as a single graph."""
    def unsqueeze(self, dim: int = 0) -> GraphBatch:
        """A single graph as a batch of one."""
    @classmethod
    def cat(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """Concatenate batches. `torch.cat` does the same."""
    @classmethod
    def stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """Make a batch from single graphs of any sizes. `torch.stack` does the same."""
    @classmethod
    def lazy_stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """The same as `stack`."""
    @classmethod
    def maybe_dense_stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """The same as `stack`."""
    def to(self, *args: Any, **kwargs: Any) -> GraphBatch:
        """A new batch on another device, or with its floating fields cast. It takes the arguments of `Tensor.to`."""
    def cpu(self) -> GraphBatch:
        """A batch on the CPU."""
    def cuda(self, device: int | str | torch.device | None = None, non_blocking: bool = False) -> GraphBatch:
        """A batch on a CUDA device."""
    def half(self) -> GraphBatch:
        """A batch with its floating fields in float16."""
    def bfloat16(self) -> GraphBatch:
        """A batch with its floating fields in bfloat16."""
    def float(self) -> GraphBatch:
        """A batch with its floating fields in float32."""
    def double(self) -> GraphBatch:
        """A batch with its floating fields in float64."""
    def clone(self, recurse: bool = True) -> GraphBatch:
        """A copy. With `recurse=False` it is shallow, as `copy` is."""
    def copy(self) -> GraphBatch:
        """A shallow copy: it shares the tensors, and assigning a field to it leaves this batch as it is."""
    def detach(self) -> GraphBatch:
        """A batch that shares these values, outside autograd."""
    def contiguous(self) -> GraphBatch:
        """A batch whose dense tensors are contiguous."""
    def pin_memory(self) -> GraphBatch:
        """A batch in pinned memory, for fast copies to a GPU."""
    def requires_grad_(self, requires_grad: bool = True) -> GraphBatch:
        """Set `requires_grad` on every floating field, in place."""
    def share_memory_(self) -> GraphBatch:
        """Move the fields to shared memory, in place."""
    def is_shared(self) -> bool:
        """Whether all the fields are in shared memory."""
    def consolidate(self, *, pin_memory: bool = False, share_memory: bool = False) -> GraphBatch:
        """A copy whose tensors lie one after another in one block of memory."""
    def is_consolidated(self) -> bool:
        """Whether the tensors lie in one block of memory, as `consolidate` leaves them."""
    def apply(self, fn: Callable[..., Any], *others: GraphBatch, inplace: bool = False) -> Union[GraphBatch, Any]:
        """Apply `fn` to each tensor, jagged or dense, and to those of `others`, which have the same sizes.

        It must keep the number of rows. A field for which it returns None is dropped; None for all gives None.
        """
    def named_apply(
        self, fn: Callable[..., Any], *others: GraphBatch, nested_keys: bool = False, inplace: bool = False
    ) -> Union[GraphBatch, Any]:
        """As `apply`, with the field's name first; with `nested_keys`, its path, such as ("nodes", "x")."""
    def set(self, key: Any, item: Any, **_: Any) -> GraphBatch:
        """Assign a leaf by its path, such as ("graphs", "y"), or a field by its name."""
    def update(self, other: Any, *_: Any, **__: Any) -> GraphBatch:
        """Assign the fields of a dict by name; or take the graphs of a batch that has at least these fields."""
    def get(self, key: str | tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        """An entry by its path, such as ("nodes", "x"), as `TensorDict.get` gives it. A default may follow."""
    def keys(self, include_nested: bool = False, leaves_only: bool = False, *args: Any, **kwargs: Any) -> Any:
        """The paths of the entries, as `TensorDict.keys` gives them. These are not the names of the fields."""
    def values(self, include_nested: bool = False, leaves_only: bool = False, *args: Any, **kwargs: Any) -> Any:
        """The entries, as `TensorDict.values` gives them."""
    def items(self, include_nested: bool = False, leaves_only: bool = False, *args: Any, **kwargs: Any) -> Any:
        """The paths with their entries, as `TensorDict.items` gives them."""
    def lock_(self) -> GraphBatch:
        """Refuse edits until `unlock_()`."""
    def unlock_(self) -> GraphBatch:
        """Allow edits again."""
    def to_tensordict(self, **kwargs: Any) -> TensorDict:
        """The entries, in a plain TensorDict."""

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
