"""`BatchTransform`, `Compose`, and what the transforms of this package have in common."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset
from torch_geometric import transforms as pyg
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from tdgraph.batch import GraphBatch
from tdgraph.packed import memory
from tdgraph.packed.model import Packed
from tdgraph.pyg.chains import PackedStep, steps_of, takes_batches
from tdgraph.transforms.convert import is_single_data, on_each_graph, on_graphs, pack_one, record_for_put, unpack_one
from tdgraph.transforms.errors import BadGraph, NoBatchedForm

_PACKAGE = "tdgraph.transforms."
_SHIFTS = [(None, name) for name in ("edge_shift", "unit_shifts", "cell_offsets")]


class BatchTransform(PackedStep, pyg.BaseTransform):  # type: ignore[misc]
    """The base of a transform that runs once for each batch. Override `forward`.

    It can be called on a `GraphBatch`, a `Batch`, a `Data` or a list of them, and returns the same kind. A whole
    data set gives a `GraphBatch`. `forward` always gets a `GraphBatch`, and must treat each graph on its own.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph.transforms import BatchTransform
        >>> class CenterFeatures(BatchTransform):
        ...     def forward(self, batch):
        ...         batch.x = batch.x - batch.broadcast(batch.pool("x", "mean"))
        ...         return batch
        >>> CenterFeatures()(Data(x=torch.tensor([1.0, 3.0]))).x
        tensor([-1.,  1.])
    """

    def __call__(self, data: Any) -> Any:
        return record_for_put(self, data, on_graphs(data, self._forward))

    def forward(self, batch: Any) -> Any:
        """A batch with the same number of graphs. `batch` is a copy, so it may be changed in any way."""
        raise NotImplementedError(f"{type(self).__name__} must override forward()")

    def _forward(self, packed: Packed) -> Packed:
        return self._checked(self.forward(GraphBatch._of(memory.clone(packed))), len(packed))

    def _run(self, packed: Packed) -> Packed:
        return self._checked(self(GraphBatch._of(packed)), len(packed))

    def _checked(self, result: Any, count: int) -> Packed:
        name = type(self).__name__
        if not isinstance(result, GraphBatch):
            raise TypeError(f"{name} returned a {type(result).__name__}. It must return the GraphBatch.")
        if result.num_graphs != count:
            raise ValueError(f"{name} returned {result.num_graphs} graphs for {count}. It must keep each graph.")
        return result._current()


def run_steps(packed: Packed, steps: Sequence[Any]) -> Packed:
    """Each in turn: on the whole batch if it can, and else on each graph."""
    for step in steps:
        packed = step._run(packed) if takes_batches(step) else on_each_graph(packed, step)
    return packed


class Builtin(BatchTransform):
    """A transform of this package. `_apply` does its work.

    Attributes:
        _ignores_shifts: it would spoil periodic edges, by confusing an atom's images.
    """

    _ignores_shifts = False

    def _apply(self, packed: Packed) -> Packed:
        raise NotImplementedError

    def forward(self, data: Any) -> Any:
        return on_graphs(data, self._transform)

    def _is_not_overridden(self) -> bool:
        return all(getattr(type(self), name).__module__.startswith(_PACKAGE) for name in ("forward", "__call__"))

    def _forward(self, packed: Packed) -> Packed:
        return self._transform(packed) if type(self).forward is Builtin.forward else super()._forward(packed)

    def _run(self, packed: Packed) -> Packed:
        return self._transform(packed) if self._is_not_overridden() else super()._run(packed)

    def _transform(self, packed: Packed) -> Packed:
        for key in _SHIFTS if self._ignores_shifts else ():
            if key in packed.columns:
                raise ValueError(
                    f"{type(self).__name__} ignores {key[1]!r}, so it would spoil periodic edges. Leave it out: "
                    "PeriodicGraph gives each edge once in each direction."
                )
        try:
            return self._apply(packed) if len(packed) else packed
        except BadGraph as error:
            raise BadGraph(f"{type(self).__name__}: {error.text}", error.graph) from None
        except NoBatchedForm as reason:
            unusual = str(reason)
        return self._fall_back(packed, unusual)

    def _fall_back(self, packed: Packed, reason: str) -> Packed:
        raise ValueError(f"{type(self).__name__}: {reason}")


class Replacement(Builtin):
    """The batched form of the PyG transform that is its next base class, whose arguments and `repr` it inherits.

    Attributes:
        _same_as_pyg: PyG's gives the same on one graph, where it is faster than packing that graph.
    """

    _same_as_pyg = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass's own `__call__` was written for one graph."""
        super().__init_subclass__(**kwargs)
        if (overridden := vars(cls).get("__call__")) is None or overridden.__module__ == __name__:
            return

        @functools.wraps(overridden)
        def call(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(data, (Batch, GraphBatch)):
                return overridden(self, data, *args, **kwargs)
            return on_graphs(
                data, lambda packed: on_each_graph(packed, lambda graph: overridden(self, graph, *args, **kwargs))
            )

        cls.__call__ = call  # type: ignore[method-assign]

    def _takes_batches(self) -> bool:
        return self._is_not_overridden()

    def __call__(self, data: Any) -> Any:
        if type(self).forward.__module__.startswith(_PACKAGE):
            return record_for_put(self, data, self.forward(data))
        if not isinstance(data, (Batch, GraphBatch, Dataset)):  # a subclass's `forward` was written for one graph
            return self.forward(copy.copy(data))
        return on_graphs(data, lambda packed: on_each_graph(packed, self.forward))

    def forward(self, data: Any) -> Any:
        if not is_single_data(data):
            return on_graphs(data, self._transform)
        if self._can_use_pyg(data):
            with contextlib.suppress(Exception):  # the batched form then names the cause
                return self._by_pyg(data)
        try:
            packed = pack_one(data)
        except (ValueError, TypeError):  # PyG's may take it, as it does a node type of unknown size
            return self._by_pyg(data)
        return unpack_one(self._transform(packed), data)

    def _can_use_pyg(self, data: Any) -> bool:
        return self._same_as_pyg and "edge_shift" not in data

    def _by_pyg(self, data: BaseData) -> Any:
        return super(BatchTransform, self).forward(copy.copy(data))

    def _fall_back(self, packed: Packed, reason: str) -> Packed:
        return on_each_graph(packed, self._by_pyg)


class Compose(Replacement, pyg.Compose):  # type: ignore[misc]
    """Several transforms in turn. Any that is no `BatchTransform` gets single graphs.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> import tdgraph.transforms as T
        >>> graph = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2)
        >>> T.Compose([T.ToUndirected(), T.AddSelfLoops()])(graph).num_edges
        4
    """

    def forward(self, data: Any) -> Any:
        if not isinstance(data, (Batch, GraphBatch, Dataset)):
            return super(BatchTransform, self).forward(copy.copy(data))
        return on_graphs(data, self._transform)

    def _steps(self) -> list[Any] | None:
        return self.transforms if self._is_not_overridden() else None

    def _transform(self, packed: Packed) -> Packed:
        return run_steps(packed, [step for part in self.transforms for step in steps_of(part)])
