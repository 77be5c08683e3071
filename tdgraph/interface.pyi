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
    """Graphs of different sizes, which behave like a tensor with one batch dimension.

    `x`, `edge_index`, `batch`, `ptr` and every other field are the tensors that a PyG `Batch` would have.
    In shapes, B counts the graphs, N the nodes and E the edges.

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
        """Pack graphs.

        Args:
            source: a `Data` or `HeteroData`, which gives a single graph; a `Batch`; a data set, whose transform
                is applied once, here; or a sequence of graphs, of mappings, or of objects with `to_dict()`.
                The fields of a `Batch` and of a whole `InMemoryDataset` are shared, not copied.
            fields: declared roles, by field name.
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
        """A batch from flat tensors.

        Args:
            ptr: [B + 1], the offsets of each graph's nodes.
            edge_index: [2, E], counting through the batch, in any order.
            nodes: fields of shape [N, ...].
            edges: fields of shape [E, ...], in the order of `edge_index`.
            graphs: fields of shape [B, ...], or lists of B values.
        """
    def to_pyg(self, follow_batch: Collection[str] | None = None, exclude_keys: Collection[str] | None = None) -> Any:
        """The `Batch` that PyG would collate, or the `Data` of a single graph. It shares the fields' memory."""
    def to_data_list(self) -> list[Any]:
        """A PyG graph for each graph, of the class that came in. Their tensors are views of the batch's."""
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the graphs to the directory `path`, whole or not at all. `overwrite` may replace a data set there."""
    @classmethod
    def load(cls, path: str | os.PathLike[str], data_class: type | None = None) -> GraphBatch:
        """Map a saved data set, which may be larger than memory. Edits to the result never reach the files.

        Args:
            data_class: the subclass of `Data` or `HeteroData` that the graphs had. No file can make it be imported.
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
        """Whether this is a whole data set as it was loaded, with the values of its files."""
    def metadata(self) -> tuple[list[str], list[tuple[str, str, str]]]:
        """The node types and the edge types of a heterogeneous batch."""
    def segments(self, level: Any = "node") -> Segments:
        """How the rows of a set are divided among the graphs. `level` may also be a node type or an edge type."""
    def put(self, ids: Any, name: Any, values: Tensor, *, as_stored: bool = False) -> None:
        """Overwrite a field of the graphs `ids` in place. Views see it, and a loaded data set's files do not."""
    def validate(self) -> bool:
        """Raise for the first field that does not fit its graphs, naming it and the graph. Else return True."""
    @overload
    def pool(self, values: Tensor, reduce: str = "sum", level: Any = None) -> Tensor:
        """Reduce each graph's rows to one: [N, ...] -> [B, ...], with 0 for a graph that has none.

        Args:
            values: a tensor, or the name of a field. In a heterogeneous batch, a dict by type or a name that
                types have gives a dict by type.
            reduce: as in `ops.segment_reduce`; several give a tuple.
            level: the set of a tensor's rows, "node" by default; or a type.
        """
    @overload
    def pool(self, values: Any, reduce: str | Sequence[str] = "sum", level: Any = None) -> Any:
        """Reduce each graph's rows to one: [N, ...] -> [B, ...], with 0 for a graph that has none.

        Args:
            values: a tensor, or the name of a field. In a heterogeneous batch, a dict by type or a name that
                types have gives a dict by type.
            reduce: as in `ops.segment_reduce`; several give a tuple.
            level: the set of a tensor's rows, "node" by default; or a type.
        """
    def broadcast(self, values: Any, level: Any = "node") -> Tensor:
        """Give each row of a set its graph's value: [B, ...], or the name of such a field, -> [N, ...]."""
    def set_field(self, name: Any, value: Any, level: str | Field | None = None) -> None:
        """Add or replace a field; None deletes it.

        Args:
            name: a string; in a heterogeneous batch also (type, string).
            value: a tensor in PyG's layout, whose indices count through the batch; or a list, one value a graph.
            level: "node", "edge", "graph" or a further set; or a `Field`, for an index or another dimension.
                Without it, the field joins the one set that has as many rows.
        """
    def set_fields(self, values: Mapping[Any, Any], fields: Mapping[Any, Field] | None = None) -> None:
        """Assign several fields at once, as a change in the number or order of edges needs.

        `edge_index` and its like may be in any order. Their rows are regrouped by graph, and those of the other
        `values` of the same set with them. `fields` declares roles, by the same names.
        """
    def subgraph(self, node_mask: Any) -> GraphBatch:
        """The same graphs with only these nodes and the edges among them. Every index is renumbered.

        Args:
            node_mask: bool [N], or increasing node numbers; in a heterogeneous batch, a dict of those by type.
        """
    def edge_subgraph(self, edge_mask: Any) -> GraphBatch:
        """As `subgraph`, with all the nodes and only these edges."""
    def pad_to(
        self, nodes: Size = None, edges: Size = None, graphs: int | None = None, sets: Mapping[str, int] | None = None
    ) -> GraphBatch:
        """A copy with padding graphs appended, so that it has exactly these sizes.

        It gains `node_mask`, `edge_mask` and `graph_mask`, which are True for what is real. Padding is 0, and
        padding edges join padding nodes only.

        Args:
            nodes: more than the batch has, if edges are padded. In a heterogeneous batch it holds for each
                type, or is a dict by type. Likewise `edges`.
            graphs: more than the batch has, if anything else is padded. One more by default.
            sets: the sizes of further sets, by name.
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
        """Batches end to end. `torch.cat` does the same."""
    @classmethod
    def stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """A batch of single graphs of any sizes. `torch.stack` does the same."""
    @classmethod
    def lazy_stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """The same as `stack`."""
    @classmethod
    def maybe_dense_stack(cls, tensors: Sequence[GraphBatch], dim: int = 0, *, out: None = None) -> GraphBatch:
        """The same as `stack`."""
    def to(self, *args: Any, **kwargs: Any) -> GraphBatch:
        """A batch on another device, or with its floating fields in another type. Takes what `Tensor.to` does."""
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
        """A copy. Without `recurse` it shares the tensors, and only assignments to it stay its own."""
    def copy(self) -> GraphBatch:
        """A shallow copy: it shares the tensors, and assignments to it stay its own."""
    def detach(self) -> GraphBatch:
        """A batch that shares these values, outside autograd."""
    def contiguous(self) -> GraphBatch:
        """A batch whose dense tensors are contiguous."""
    def pin_memory(self) -> GraphBatch:
        """A batch in pinned memory, for fast copies to a GPU."""
    def requires_grad_(self, requires_grad: bool = True) -> GraphBatch:
        """Set the flag of every floating field."""
    def share_memory_(self) -> GraphBatch:
        """Move the fields to shared memory, in place."""
    def is_shared(self) -> bool:
        """Whether all the fields are in shared memory."""
    def consolidate(self, *, pin_memory: bool = False, share_memory: bool = False) -> GraphBatch:
        """A copy whose tensors lie one after another in one block of memory."""
    def is_consolidated(self) -> bool:
        """Whether the tensors lie in one block of memory, as `consolidate` leaves them."""
    def apply(self, fn: Callable[..., Any], *others: GraphBatch, inplace: bool = False) -> Union[GraphBatch, Any]:
        """`fn` on each tensor leaf, jagged or dense, and on those of `others`, which have the same sizes.

        It must keep the rows. A field for which it returns None is dropped; None for all gives None.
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
    """A batch of `samples`, each a graph or a batch of any kind that `from_pyg` takes. It is a `collate_fn`.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> from tdgraph import collate
    >>> collate([Data(x=torch.ones(2, 1)), Data(x=torch.ones(1, 1))]).batch
    tensor([0, 0, 1])
    """
