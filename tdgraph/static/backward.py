"""Records the backward pass of a forward pass that was just recorded."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.static.errors import CannotReplay
from tdgraph.static.graph import Value
from tdgraph.static.recorder import Recorder

# Errors of a backward pass that the plain model has too, and that matter only if the user runs one.
_PLAIN_ERRORS = ("a second time", "modified by an inplace operation")


class Derivative(NamedTuple):
    """How autograd sees an output.

    Attributes:
        leaves: the places in `Recording.leaves` that its gradient reaches.
        sources: the other outputs that it is computed from.
        spends: the outputs that have no backward pass after this one's, unless that retains the graph.
        error: what its backward pass raises.
    """

    leaves: frozenset[int]
    sources: tuple[int, ...]
    spends: frozenset[int]
    error: str


class Backward:
    """Records the backward pass from all outputs at once."""

    def __init__(self, recorder: Recorder, outputs: list[Tensor]) -> None:
        self.recorder = recorder
        walks = [_nodes_behind(output, recorder.first_node) for output in outputs]
        reached = [[node.variable for node in walk if hasattr(node, "variable")] for walk in walks]
        for leaf in (leaf for found in reached for leaf in found):
            recorder.faked(leaf)  # a real one was given to an autograd `Function`, which no mode sees
        outside = [*recorder.inputs, *recorder.captured.values()]
        owners = {id(leaf): tensor for tensor in outside for leaf in (tensor.tensor, tensor.leaf)}
        variables = {id(leaf): leaf for found in reached for leaf in found if id(leaf) in owners}
        self.leaves = list({id(owners[key]): owners[key] for key in variables}.values())
        places = {id(leaf): at for at, leaf in enumerate(self.leaves)}
        reaches = [frozenset(places[id(owners[id(leaf)])] for leaf in found if id(leaf) in owners) for found in reached]

        seeds = {at: self._seed(output) for at, output in enumerate(outputs) if reaches[at]}
        self.tangents = [recorder.known(seeds[at]).value if at in seeds else None for at in range(len(outputs))]
        nodes = [output.grad_fn if reaches[at] else None for at, output in enumerate(outputs)]
        sources = [
            tuple(at for at, node in enumerate(nodes) if node in walk and node is not last)
            for walk, last in zip(walks, nodes)
        ]
        inner = sorted({at for found in sources for at in found})
        wanted, errors, state = [*variables.values(), *(outputs[at] for at in inner)], {}, self._writes()

        def pull(chosen: Collection[int]) -> Any:
            tensors = [outputs[at] for at in chosen]
            return _gradients(tensors, wanted, [seeds[at] for at in chosen]) if chosen else [None] * len(wanted)

        with dispatch.without_hooks(list(variables.values())), dispatch.without_autocast():
            if isinstance(gradients := pull(seeds), str):
                errors = {at: found for at in seeds if isinstance(found := pull([at]), str)}
                gradients = pull([at for at in seeds if at not in errors])
            totals: list[Any] = [None] * len(self.leaves)
            for key, gradient in zip(variables, gradients):
                if gradient is not None:
                    at = places[id(owners[key])]
                    totals[at] = gradient if totals[at] is None else totals[at] + gradient
        if state != self._writes():
            remedy = "Keep batch norm out of checkpointed parts, and write to buffers in the forward pass only."
            raise CannotReplay("writes to a buffer or an input in its backward pass", remedy)
        self.gradients = list(map(self._value, totals))
        by_output = dict(zip(inner, gradients[len(variables) :]))
        self.inner = [self._value(by_output.get(at)) for at in range(len(outputs))]
        holders = [set(filter(dispatch.frees_tensors, walk)) for walk in walks]
        spends = [frozenset(at for at, other in enumerate(holders) if other & held) for held in holders]
        self.derivatives = [
            Derivative(reaches[at], sources[at], spends[at], errors.get(at, "")) if output.requires_grad else None
            for at, output in enumerate(outputs)
        ]

    def _value(self, gradient: Tensor | None) -> Value | None:
        return None if gradient is None else self.recorder.known(self.recorder.faked(gradient)).value

    def _seed(self, output: Tensor) -> Tensor:
        with dispatch.without_modes():
            real = torch.ones_like(self.recorder.slot(output).known.real)
        return self.recorder.placeholder(real, output.shape)

    def _writes(self) -> int:
        outside = (*self.recorder.inputs, *self.recorder.captured.values())
        return sum(self.recorder.slot(tensor.fake).writes for tensor in outside)


def _gradients(outputs: list[Tensor], inputs: list[Tensor], seeds: list[Tensor]) -> Any:
    """The gradients, or the message of an error that the plain model has too."""
    try:
        return torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if not any(text in str(error) for text in _PLAIN_ERRORS):
            raise
        return str(error)


def _nodes_behind(output: Tensor, first_node: int) -> dict[Any, None]:
    """The autograd nodes that the gradient of `output` passes, in a fixed order."""
    nodes = [torch.autograd.graph.get_gradient_edge(output).node] if output.requires_grad else []
    seen = dict.fromkeys(nodes)
    for node in nodes:
        if dispatch.node_number(node) < first_node:
            raise CannotReplay(
                "uses a tensor that an earlier autograd graph made", "Pass it as an input, or detach it."
            )
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen[following] = None
                nodes.append(following)
    return seen
