"""The base of the fused layers, which decides when they may skip PyG's messages."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from tdgraph.internals.pyg import has_message_hooks, keep_own_propagate
from tdgraph.internals.torch import is_plain_eager
from tdgraph.nn.pool import Pool
from tdgraph.ops.aggregation import REDUCTIONS
from tdgraph.ops.checks import FLOATS
from tdgraph.ops.derived import derived_from
from tdgraph.ops.messages import checked_index

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_PAIRS = ("x", "alpha")
_STEPS = ("message", "aggregate", "update", "edge_update", "message_and_aggregate")


class MessageGraph(NamedTuple):
    """Messages go from the end `source` of `index` to `size` nodes at its other end."""

    index: Tensor  # type: ignore[assignment]
    source: int
    size: int

    @property
    def target(self) -> int:
        return 1 - self.source


def is_dense(values: Any, like: Tensor, *shape: int) -> bool:
    """Whether a kernel can read it beside `like`. A size of -1 fits any."""
    if not isinstance(values, Tensor) or values.layout != torch.strided or values.dtype not in FLOATS:
        return False
    fits = values.dim() == len(shape) and all(want == -1 or want == has for want, has in zip(shape, values.shape))
    return fits and not values.is_nested and values.device == like.device


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """In place where the type allows it, so `out` must be the caller's own."""
    return out if bias is None else out.add_(bias) if bias.dtype is out.dtype and is_plain_eager(out) else out + bias


def private_index(index: Tensor) -> Tensor:
    """A copy for the backward pass. A layer of PyG that adds loops has one too, so its caller may write to `index`."""
    return derived_from(index, "copy", (), index.clone) if torch.is_grad_enabled() else index


def _is_bound(method: Any) -> bool:
    return getattr(method, "__func__", None) is FusedMessagePassing.propagate


class FusedMessagePassing:
    """The first base of a layer whose second is PyG's. Whatever its fused path does not cover takes PyG's own.

    Attributes:
        _plain: that class of PyG's.
        _reductions: the aggregations that the fused path has.
    """

    _plain: type
    _reductions: tuple[str, ...] = ("sum",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if FusedMessagePassing in cls.__bases__:
            cls._plain = cls.__bases__[-1]
        keep_own_propagate(cls)

    def _reduction(self: Any) -> str:
        if type(self.aggr_module) is Pool and len(self.aggr_module.reductions) == 1:
            return self.aggr_module.reductions[0] if self.aggr_module.reductions[0] in REDUCTIONS else ""
        return _REDUCTIONS.get(type(self.aggr_module), "")

    def _why_not_fused(self: Any) -> str:
        """Why this layer takes PyG's path whatever its input, or ""."""
        for name in _STEPS:
            if getattr(type(self), name) is not getattr(self._plain, name) or name in self.__dict__:
                return f"it has its own {name}()"
        override = self.__dict__.get("propagate")  # PyG puts the class's own there after an explanation
        if type(self).propagate is not FusedMessagePassing.propagate or (
            override is not None and not _is_bound(override)
        ):
            return "it has its own propagate()"
        if self._reduction() not in self._reductions:
            return f"its aggregation is {self.aggr_module}"
        if self.explain or has_message_hooks(self):
            return "it is being explained, or has hooks on its messages"
        return (
            "" if self.decomposed_layers == 1 and self.node_dim in (0, -2) else "it has decomposed_layers or a node_dim"
        )

    def _message_graph(self: Any, edge_index: Any, x: Any, size: Any = None) -> MessageGraph | None:
        """None if PyG must do it. `x` is a tensor or the pair (senders, receivers), whatever the flow."""
        if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided or self._why_not_fused():
            return None
        if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in (torch.int64, torch.int32):
            return None
        pair, given = x if isinstance(x, (tuple, list)) else (x, x), size or (None, None)
        if len(pair) != 2 or not isinstance(pair[0], Tensor) or pair[0].device != edge_index.device:
            return None
        sizes = [rows if side is None else side.shape[0] for side, rows in zip(pair, given)]
        if any(rows is not None and rows != has for rows, has in zip(given, sizes)):
            return None
        if sizes[1] is None and hasattr(edge_index, "as_tensor"):  # an `EdgeIndex` knows its own
            return None
        count: int = pair[0].shape[0] if sizes[1] is None else sizes[1]
        return MessageGraph(checked_index(edge_index), int(self.flow != "source_to_target"), count)

    def _call_pyg(self: Any, step: Any, edge_index: Any, size: Any, given: dict[str, Any]) -> Any:
        """`MessagePassing` reads a pair by the rows of `edge_index`, and PyG's layers as (senders, receivers)."""
        pairs = {
            name: value[::-1] for name, value in given.items() if name in _PAIRS and isinstance(value, (tuple, list))
        }
        if pairs and self.flow != "source_to_target":
            given, size = given | pairs, size and size[::-1]
        return step(self, edge_index, size, **given)

    def propagate(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        out = self._propagate(edge_index, size, **kwargs)
        return self._call_pyg(MessagePassing.propagate, edge_index, size, kwargs) if out is None else out

    def edge_updater(self: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        alpha = kwargs.get("alpha")
        if size and size[1] is not None and isinstance(alpha, (tuple, list)) and alpha[1] is None:
            # That method ignores `size`, unlike the one that PyG generates, so zeros tell it the receivers' number.
            kwargs["alpha"] = alpha[0], alpha[0].new_zeros(size[1], *alpha[0].shape[1:])
        return self._call_pyg(MessagePassing.edge_updater, edge_index, size, kwargs)

    def _propagate(self, edge_index: Any, size: Any, **kwargs: Any) -> Tensor | None:
        return None
