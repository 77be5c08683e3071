"""`Recording`: a forward pass and its backward pass as one graph, with all that they assume."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.internals.torch import version
from tdgraph.static import sizes
from tdgraph.static.backward import Backward, Derivative
from tdgraph.static.errors import CannotReplay, Line
from tdgraph.static.functions import Call, Faking
from tdgraph.static.graph import Graph, Value, is_random, mapped, varies
from tdgraph.static.passes import plan_zeros, simplify
from tdgraph.static.recorder import Outside, Recorder


@dataclasses.dataclass
class Recording:
    """The graph's results are the "outputs", the "writes" to captured tensors, and the "gradients" of the leaves.

    "inner" has the whole gradient of each output that another is computed from.

    Attributes:
        inputs: the value of each input.
        captured: the other tensors from outside, such as parameters, by their values.
        tangents: for each output, the value of its gradient, or None.
        derivatives: for each output, or None if it needs no gradient.
        leaves: the values from outside that get a gradient.
        written: the captured tensors that the call writes to.
        counted: those of them whose writes autograd counts, unlike batch norm's or those through `.data`.
        output_devices: of the plain call's outputs. The graph itself runs on `device` alone.
        given, read: the symbols that the caller knows, and those from the data, each with its value in this call.
        guards: the conditions on them, each with the line that it comes from.
        equal: sizes that the guards make equal to simpler ones.
        zeroed, to_zero: from `plan_zeros`.
        is_random: for each output and then each write, whether it depends on a random draw.
    """

    graph: Graph
    device: torch.device
    inputs: list[Value]
    captured: dict[Value, Tensor]
    constants: dict[Value, Tensor]
    tangents: list[Value | None]
    derivatives: list[Derivative | None]
    leaves: list[Value]
    written: list[Tensor]
    counted: list[Tensor]
    output_devices: list[torch.device]
    given: dict[Any, int]
    read: dict[Any, Any]
    guards: dict[Any, Line]
    equal: dict[Any, Any]
    is_random: list[bool]
    has_random_sizes: bool
    zeroed: set[Value] = dataclasses.field(default_factory=set)
    to_zero: set[Value] = dataclasses.field(default_factory=set)


class Evidence(NamedTuple):
    """What a plain call on the same inputs must agree with: the calls, and the values of the outputs and the writes."""

    calls: list[Call]
    results: list[Tensor]


@contextlib.contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    """Autocast's cache would freeze old weights into the graph, and hand fake ones to later calls."""
    tensors = [outside.tensor for outside in recorder.inputs]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    devices |= {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices)))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(dispatch.symbolic_autograd())
        stack.enter_context(recorder)
        try:
            yield
        except Exception as error:
            if recorder.failure is None or recorder.failure is error:
                raise
            raise recorder.failure from None
    if recorder.failure is not None:
        raise recorder.failure


def record(
    recorder: Recorder,
    function: Callable[[], Sequence[Tensor]],
    takes_derivatives: bool,
    around_backward: contextlib.AbstractContextManager[Any],
) -> tuple[Recording, Evidence]:
    """Record `function`, which works on the recorder's inputs and returns its outputs, and then its backward pass."""
    given = {symbol: int(recorder.env.backed_var_to_val[symbol]) for symbol in recorder.env.symbols}
    with _recording(recorder):
        with Faking(recorder, takes_derivatives) as log:
            outputs = list(map(recorder.faked, function()))
        written = [outside for outside in recorder.captured.values() if recorder.slot(outside.fake).writes]
        results = [recorder.known(fake) for fake in (*outputs, *(outside.fake for outside in written))]
        _refuse_changes(recorder, written)
        forward_nodes = len(recorder.graph.nodes)
        with around_backward:
            backward = Backward(recorder, outputs)
    graph, values = recorder.graph, [known.value for known in results]
    graph.results = {"outputs": values[: len(outputs)], "writes": values[len(outputs) :]}
    graph.results |= {"gradients": backward.gradients, "inner": backward.inner}
    drawn = _refuse_chance(recorder, forward_nodes, backward.tangents)

    solved, equal = sizes.solve(recorder.env.assumed, recorder.env.symbols)
    outside = [*recorder.inputs, *recorder.captured.values()]
    everything = [*(tensor.value for tensor in outside), *filter(None, backward.tangents)]
    everything += [value for node in graph.nodes for value in node.outputs if value is not None]
    _substitute(graph, everything, solved)
    devices = {value.device for value in everything if value.device.type != "cpu"}
    if len(devices) > 1:
        raise CannotReplay(f"runs on several devices, {sorted(map(str, devices))}", "Capture the part on each device.")
    recording = Recording(
        graph, devices.pop() if devices else torch.device("cpu"),
        [tensor.value for tensor in recorder.inputs],
        {tensor.value: tensor.tensor for tensor in recorder.captured.values()},
        recorder.constants, backward.tangents, backward.derivatives, [leaf.value for leaf in backward.leaves],
        [tensor.tensor for tensor in written], [tensor.tensor for tensor in written if version(tensor.fake)],
        [value.device for value in values[: len(outputs)]], given, recorder.reads, recorder.env.assumed, equal,
        [value in drawn for value in values],
        any(node.read is not None and not drawn.isdisjoint(node.inputs) for node in graph.nodes),
    )  # fmt: skip
    ordered = {tensor.value for tensor in recorder.inputs if _is_sorted_index(tensor.tensor)}
    simplify(graph, set(recording.captured), recorder.wrapping, ordered)
    learned = {value for value, tensor in recording.captured.items() if tensor.requires_grad}
    recording.zeroed, recording.to_zero = plan_zeros(graph, learned)
    return recording, Evidence(log.calls, [known.real for known in results])


def _is_sorted_index(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.dim() == 1 and bool((tensor[1:] >= tensor[:-1]).all())


def _substitute(graph: Graph, values: list[Value], solved: dict[Any, Any]) -> None:
    """Give sizes that the guards make equal the same formula."""
    known: dict[Any, Any] = {}

    def simplest(size: Any) -> Any:
        if not varies(size):
            return size
        if size not in known:
            known[size] = sizes.normal(size.xreplace(solved))
        return known[size]

    for value in values:
        value.shape = tuple(map(simplest, value.shape))
    for node in graph.nodes:
        node.args = mapped(simplest, node.args)


def _refuse_changes(recorder: Recorder, written: list[Outside]) -> None:
    for outside in recorder.captured.values():
        if outside.fake.requires_grad != outside.tensor.requires_grad:
            remedy = "Write to it under `torch.no_grad()`, and set `requires_grad` outside the forward."
            raise CannotReplay("changes whether a parameter or a buffer requires a gradient", remedy)
    addresses = [outside.tensor.untyped_storage().data_ptr() for outside in recorder.captured.values()]
    if any(addresses.count(outside.tensor.untyped_storage().data_ptr()) > 1 for outside in written):
        raise CannotReplay("writes to a buffer whose memory another tensor shares", "Give each its own, by `clone()`.")


def _refuse_chance(recorder: Recorder, forward_nodes: int, tangents: list[Value | None]) -> set[Value]:
    """The values that depend on a random draw.

    A failed guard has the call run again, with new draws. That would favour the branch that was recorded.
    """
    graph, drawn, branching = recorder.graph, set(), set()  # type: ignore[var-annotated]
    from_gradients = graph.following(filter(None, tangents))
    for at, node in enumerate(graph.nodes):
        if is_random(node.op) and at >= forward_nodes:
            remedy = "Keep dropout out of checkpointed parts, or checkpoint the whole model."
            raise CannotReplay("draws random numbers in its backward pass", remedy, node.line)
        if node.read is not None and not from_gradients.isdisjoint(node.inputs):
            raise CannotReplay("reads a number from a gradient", "Use `torch.where` in place of a branch.", node.line)
        if is_random(node.op) or not drawn.isdisjoint(node.inputs):
            drawn.update(node.outputs)
        # Whether all went well, as in `assert not x.isnan().any()`, is no matter of chance.
        is_check = node.name in ("isnan", "isinf") or (
            node.name in ("eq", "ne") and node["other"] in (node["self"], torch.inf)
        )
        if is_random(node.op) or (not is_check and not branching.isdisjoint(node.inputs)):
            branching.update(node.outputs)
    numbers = {node.read for node in graph.nodes if node.op is dispatch.READ_NUMBER and node["self"] in branching}
    for guard, line in recorder.env.assumed.items():
        is_size = all(symbol.is_integer for symbol in guard.free_symbols & numbers)
        is_fixed = isinstance(guard, sympy.Eq) and guard.rhs.is_number
        if guard.free_symbols & numbers and (is_fixed or not is_size or _is_coin(graph, guard.free_symbols & numbers)):
            remedy = "Compute both sides and choose by `torch.where`, or draw outside and pass the result in."
            raise CannotReplay("branches on a random value", remedy, line)
    return drawn


def _is_coin(graph: Graph, symbols: set[Any]) -> bool:
    """Whether one of these numbers follows from draws alone, unlike the size of something that was dropped out."""
    reads = [node["self"] for node in graph.nodes if node.read in symbols]
    return any(all(value.node for node in graph.needed_for([read]) for value in node.inputs) for read in reads)
