"""`Tracer`: writes the calls that the padding rules make on real tensors into a graph of fixed shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tdgraph.internals import dispatch
from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Graph, Node, Value, as_list, bind, is_random, is_view, leaves, mapped

_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_LARGEST_FOLDED = 1 << 14  # entries of a constant that is no vector


class Tracer(dispatch.TorchDispatchMode):
    """A call on constants alone, such as `arange`, is made now, and its result is kept as a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph([], {})
        self.constants: dict[Value, Tensor] = {}
        self._values = WeakTensorKeyDictionary()

    def placeholder(self, tensor: Tensor) -> Value:
        self._values[tensor] = Value(tuple(tensor.shape), tensor.dtype, tensor.device)
        return self._values[tensor]

    def constant(self, tensor: Tensor) -> None:
        self.constants[self.placeholder(tensor)] = tensor

    def value(self, tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and tensor not in self._values and not tensor.dim() and tensor.is_cpu:
            return tensor.item()  # a Python number that torch has wrapped
        return self._values[tensor] if isinstance(tensor, Tensor) else tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.schema(op).written or (
            op is not torch.ops.aten.index.Tensor and any(tag in op.tags for tag in _WAITS)
        ):
            raise no_rule(f"a function that needs {op}")
        result = op(*args, **kwargs)
        named = mapped(self.value, bind(op, args, kwargs))
        tensors = [part for part in as_list(result) if isinstance(part, Tensor)]
        is_constant = all(leaf in self.constants for leaf in leaves(named) if isinstance(leaf, Value))
        is_small = is_view(op) or all(part.dim() < 2 or part.numel() <= _LARGEST_FOLDED for part in tensors)
        if is_constant and is_small and not is_random(op):
            for tensor in tensors:
                self.constant(tensor)
        else:
            outputs = [self.placeholder(part) if isinstance(part, Tensor) else None for part in as_list(result)]
            self.graph.nodes.append(Node(op, named, outputs))
        return result
