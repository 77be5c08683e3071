"""Results that share their memory, with each other or with a tensor from outside, also share it after a replay."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.internals.symbolic import formula
from tdgraph.static.recorder import Recorder


class View(NamedTuple):
    """A result as a view of an output, an input or a captured tensor.

    Attributes:
        base: "outputs" or "inputs" with a place among those, or the captured tensor itself.
        geometry: the places of its offset, its sizes and its strides among the numbers of the results.
    """

    base: Any
    geometry: slice
    is_detached: bool

    def make(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[int]) -> Tensor:
        base = self.base
        base = base if isinstance(base, Tensor) else (inputs if base[0] == "inputs" else outputs)[base[1]]
        offset, *rest = numbers[self.geometry]
        with torch.set_grad_enabled(not self.is_detached):
            base = base.detach() if self.is_detached else base
            return base.as_strided(rest[: len(rest) // 2], rest[len(rest) // 2 :], base.storage_offset() + offset)


def _has_plain_gradient(view: Tensor, base: Tensor) -> bool:
    """Whether only torch's own views lie between the two. A `Function` may return a view with a gradient of its own."""
    if not view.requires_grad:
        return True
    if not base.requires_grad or dispatch.count_gradient_hooks(view):
        return False
    node, last = view.grad_fn, torch.autograd.graph.get_gradient_edge(base).node
    while node is not last and node is not None and node.next_functions and not hasattr(node, "apply"):
        node = node.next_functions[0][0]
    return node is last


def split_views(
    results: Sequence[Tensor], recorder: Recorder, formulas: list[Any]
) -> tuple[list[Tensor], list[int | View]]:
    """The outputs that a replay must compute; and for each of `results`, its place among those, or its `View`.

    The views' numbers are appended to `formulas`.
    """
    outside: dict[int, Any] = {id(found.fake): ("inputs", at) for at, found in enumerate(recorder.inputs)}
    outside |= {id(found.fake): found.tensor for found in recorder.captured.values()}
    bases = [recorder.base(result) for result in results]
    sharing = collections.Counter(map(id, bases))
    outputs: dict[int, tuple[int, Tensor]] = {}

    def place(tensor: Tensor) -> int:
        return outputs.setdefault(id(tensor), (len(outputs), tensor))[0]

    parts: list[int | View] = []
    for result, base in zip(results, bases):
        is_shared = id(base) in outside or (sharing[id(base)] > 1 and base.is_contiguous())
        if result is base or not is_shared or not _has_plain_gradient(result, base):
            parts.append(place(result))
            continue
        geometry = [result.storage_offset(), *result.shape, *result.stride()]
        origin = outside[id(base)] if id(base) in outside else ("outputs", place(base))
        parts.append(View(origin, slice(len(formulas), len(formulas) + len(geometry)), not result.requires_grad))
        formulas += map(formula, geometry)
    return [tensor for _, tensor in outputs.values()], parts
