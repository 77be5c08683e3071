"""`Program`: a recording at fixed capacities, as plain functions of fixed shapes that never wait for the device."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.static import sizes
from tdgraph.static.codegen import as_function
from tdgraph.static.errors import CannotReplay
from tdgraph.static.graph import Graph, Node, Value, is_view, varies
from tdgraph.static.padder import Padder
from tdgraph.static.passes import simplify_static, without_tangents
from tdgraph.static.recording import Recording
from tdgraph.static.tracer import Tracer


class Program:
    """A forward function, and a backward function for each set of outputs that a loss uses.

        forward(*inputs, *counts, *captured) -> [*outputs, *writes, *verdict, *saved]
        backward(used)(*tangents, *saved, *captured) -> the gradients of the leaves that `used` reaches

    The verdict is one vector, or absent if the host can decide by itself: the numbers that were read from the data,
    and then entries that are all 0 unless the plain call would have raised an error.

    Attributes:
        inputs: the padded value of each input that is used, by its place among the recording's.
        counts: the formulas, known on the host, whose values are passed as 0-d tensors.
        captured: the recording's values of the captured tensors that are passed.
        tangents: the padded value of each output's gradient, by the output's place.
        guards: the conditions that the rules add to the recording's.
    """

    def __init__(self, recording: Recording, capacities: Mapping[Any, int], compile: bool = False) -> None:
        self.recording, self.capacities, self.compiles = recording, dict(capacities), compile
        self._backwards: dict[Any, tuple[Callable[..., list[Tensor]], list[int]]] = {}
        device = recording.device
        with (
            torch.inference_mode(False), torch.no_grad(), dispatch.without_autocast(), dispatch.without_modes(),
            dispatch.without_function_modes(), torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):  # fmt: skip
            self._trace()
        self._split()

    def _trace(self) -> None:
        recording, tracer, device = self.recording, Tracer(), self.recording.device
        counts: dict[Any, Value] = {}

        def host_count(number: Any) -> Tensor | None:
            if not (number.is_integer and number.free_symbols <= recording.given.keys()):
                return None
            with dispatch.without_modes():
                tensor = torch.zeros((), dtype=torch.int64, device=device)
            counts[number] = tracer.placeholder(tensor)
            return tensor

        pad = Padder(self.capacities, recording.equal, device, host_count)
        nodes = _worth_running(recording.graph)
        used = {*recording.graph.all_results(), *(value for node in nodes for value in node.inputs)}
        outside: dict[Value, Value] = {}
        for value in (*recording.inputs, *recording.tangents, *recording.captured):
            if value in used:
                tensor: Any = recording.captured.get(value)
                is_there = tensor is not None and tensor.device == device
                shape = pad.shape(value.shape)
                pad.tensors[value] = (
                    tensor.detach() if is_there else torch.zeros(shape, dtype=value.dtype, device=device)
                )
                outside[value] = tracer.placeholder(pad[value])
                pad.live |= {id(pad[value]): pad[value]} if value in recording.captured else {}
        for value in used & recording.constants.keys():
            pad.tensors[value] = recording.constants[value].to(device)
            tracer.constant(pad[value])
        with tracer:
            _run(pad, recording, nodes)
            results = {name: [pad[value] for value in group] for name, group in recording.graph.results.items()}
            parts = [*(pad.reads[symbol] for symbol in recording.read), *pad.faults]
            kind = torch.float64 if any(part.is_floating_point() for part in parts) else torch.int64
            results["verdict"] = [torch.cat([part.reshape(-1) for part in parts]).to(kind)] if parts else []
        self.graph, self.constants = tracer.graph, tracer.constants
        self.graph.results = {name: list(map(tracer.value, group)) for name, group in results.items()}
        self.inputs = {at: outside[value] for at, value in enumerate(recording.inputs) if value in outside}
        self.tangents = {at: outside[value] for at, value in enumerate(recording.tangents) if value in outside}
        self.captured = {value: outside[value] for value in recording.captured if value in outside}
        self.counts, self.guards = counts, list(pad.guards)
        simplify_static(self.graph, set(self.captured.values()))

    def _split(self) -> None:
        """Whatever the verdict needs runs in the forward function, so the backward function cannot fail."""
        graph, results = self.graph, self.graph.results
        wanted = [*results["outputs"], *results["writes"], *results["verdict"]]
        forward = graph.needed_for(wanted)
        if not graph.following(self.tangents.values()).isdisjoint(wanted):
            raise CannotReplay("indexes by, or checks, something that a gradient gives", "Use `torch.where` instead.")
        arguments = [*self.inputs.values(), *self.counts.values()]
        # A view costs nothing to make again, and what is saved must not overlap.
        made = [value for node in forward if not is_view(node.op) for value in node.outputs if value is not None]
        gradients = [*results["gradients"], *results["inner"]]
        backward = graph.needed_for(gradients, made)
        needed = {*gradients, *(value for node in backward for value in node.inputs)}
        self.saved = [value for value in (*arguments, *made) if value in needed]
        self.read_in_backward = [value for value, static in self.captured.items() if static in needed]
        self._backward = Graph(backward, {name: results[name] for name in ("gradients", "inner")})
        used = {*needed, *wanted, *(value for node in forward for value in node.inputs)}
        self.constants = {value: tensor for value, tensor in self.constants.items() if value in used}
        self.forward = self._function(forward, [*arguments, *self.captured.values()], [*wanted, *self.saved])

    def backward(self, used: tuple[int, ...], is_inner: bool = False) -> tuple[Callable[..., list[Tensor]], list[int]]:
        """The function for the gradients of these outputs, and the places of the leaves whose gradients it returns.

        With `is_inner`, it returns those of the other outputs that these are computed from, instead.
        """
        if (used, is_inner) not in self._backwards:
            present = [value for at, value in self.tangents.items() if at in used]
            graph = without_tangents(
                self._backward, present, [value for value in self.tangents.values() if value not in present]
            )
            found: list[Any] = [self.recording.derivatives[at] for at in used]
            gradients = graph.results["inner" if is_inner else "gradients"]
            reached = sorted({place for part in found for place in (part.sources if is_inner else part.leaves)})
            places = [place for place in reached if gradients[place] is not None]
            wanted = [gradients[place] for place in places]
            function = self._function(
                graph.needed_for(wanted), [*present, *self.saved, *self.captured.values()], wanted
            )
            self._backwards[used, is_inner] = function, places
        return self._backwards[used, is_inner]

    def _function(self, nodes: list[Node], arguments: Sequence[Value], results: Sequence[Value]) -> Any:
        function = as_function(nodes, arguments, results, self.constants, in_place=not self.compiles)
        return torch.compile(function, fullgraph=True, dynamic=False) if self.compiles else function


def _worth_running(graph: Graph) -> list[Node]:
    """The live nodes, and those that could raise an error in the plain call though nothing uses their result."""
    checks = [node for node in graph.nodes if not any(node.outputs) or _takes_an_index(node)]
    needed = {*graph.live_nodes(), *checks, *graph.needed_for(value for node in checks for value in node.inputs)}
    return [node for node in graph.nodes if node in needed]


def _takes_an_index(node: Node) -> bool:
    return any(name in node.args for name in ("index", "indices", "ptr")) and node.name != "select"


def _run(pad: Padder, recording: Recording, nodes: list[Node]) -> None:
    """Apply the rules in turn, and free each tensor after its last use."""
    last: dict[Value, int] = dict.fromkeys(recording.graph.all_results(), len(nodes))
    for at, node in reversed(list(enumerate(nodes))):
        # A mask on a view is made on its source, which so is needed for as long as the view is.
        end = last.get(node.out, at) if is_view(node.op) else at
        last.update({value: max(last.get(value, 0), end) for value in (*node.inputs, *filter(None, node.outputs))})
    spent: dict[int, list[Value]] = collections.defaultdict(list)
    for value, at in last.items():
        spent[at] += [value] * value.dtype.is_floating_point

    def settle(values: Sequence[Value]) -> None:
        for value in values:
            if value in recording.to_zero:
                pad.tensors[value] = pad.filled(value, 0)
            if value in recording.zeroed:
                pad.zeroed.add(value)

    outside = set(pad.tensors)  # each is masked at its first use: the size of a gradient may come from the data
    for at, node in enumerate(nodes):
        settle([value for value in node.inputs if value in outside])
        outside.difference_update(node.inputs)
        pad.apply(node)
        settle(list(filter(None, node.outputs)))
        for value in spent[at]:
            pad.forget(value)


def sized_symbols(recording: Recording) -> list[Any]:
    """The symbols that need a capacity."""
    values = [*recording.inputs, *(value for node in recording.graph.nodes for value in node.outputs if value)]
    found = {symbol for value in values for size in value.shape if varies(size) for symbol in size.free_symbols}
    return [symbol for symbol in (*recording.given, *recording.read) if symbol in found]


def work(recording: Recording) -> Any:
    """A formula for the number of entries that a call computes, where that depends on its sizes."""
    nodes = [node for node in recording.graph.live_nodes() if not is_view(node.op)]
    shapes = collections.Counter(value.shape for node in nodes for value in node.outputs if value and value.padded_dims)
    return sizes.normal(sum(count * sizes.product(shape) for shape, count in shapes.items()))
