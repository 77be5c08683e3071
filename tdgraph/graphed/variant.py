"""`Variant`: one recording of a model, with its guards and its capacities, and the replay of a call by it."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.graphed.autograd import Memory, Pending, Plan
from tdgraph.graphed.capacities import Capacities
from tdgraph.graphed.cuda_graphs import CudaGraphs
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.python_state import PythonState
from tdgraph.graphed.results import Results
from tdgraph.graphed.runner import Runner, Used, corner
from tdgraph.internals import dispatch
from tdgraph.internals.torch import ordinary_tensors
from tdgraph.ops.derived import mark_written
from tdgraph.static import sizes
from tdgraph.static.errors import CannotReplay
from tdgraph.static.program import Program
from tdgraph.static.recording import Recording

_MOST_TRIES = 6  # of capacities, in one call


class Miss(enum.Enum):
    """Why a call was not replayed. Nothing has changed then."""

    STATE = "Python state had changed"
    GUARD = "a guard had failed"
    FAULT = "an index or another value was out of range"
    SIZE = "a size from the data was far beyond its capacity"
    MEMORY = "there was no memory for a larger capacity"
    SHARED = "an input that the model writes to, or returns a view of, shared its memory or was not contiguous"


@dataclasses.dataclass
class Setting:
    """What the variants of a model share."""

    compiles: bool
    graphs_for: Callable[[torch.device], CudaGraphs | None]
    memory: Memory


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors]


class Variant:
    """Replays calls by one recording.

    Args:
        states: what the call reads; and what its backward pass does, if code of the user's runs in that.
        give_up: takes a reason for which the calls with this variant's key must be plain from now on.
    """

    def __init__(
        self, recording: Recording, results: Results, states: Sequence[PythonState], is_steady: Sequence[bool],
        setting: Setting, give_up: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.recording, self.results, self.state, self._backward_states = recording, results, states[0], states[1:]
        self._setting, self._give_up, self._plan = setting, give_up, Plan(recording.derivatives)
        self._backwards: set[Used] = {tuple(self._plan.open)} if len(self._plan.open) == 1 else set()
        self.capacities = Capacities(recording, is_steady, self._runner)
        given, self._symbols = list(recording.given), [*recording.given, *recording.read]
        known = [guard for guard in recording.guards if guard.free_symbols <= recording.given.keys()]
        self._fits = sizes.on_host(given, known, all_hold=True)
        self._holds = sizes.on_host(self._symbols, [guard for guard in recording.guards if guard not in known], True)
        self._outputs = recording.graph.results["outputs"]
        self._shapes = [sizes.on_host(self._symbols, value.shape) for value in self._outputs]
        self._numbers = sizes.on_host(self._symbols, results.formulas)
        self._is_integer = [bool(symbol.is_integer) for symbol in recording.read]
        self._captured = list(recording.captured.values())
        self._layouts, self._devices = _layouts(self._captured), [tensor.device for tensor in self._captured]
        self._bind()
        places = {value: at for at, value in enumerate(recording.inputs)}
        self._leaves: list[Any] = [recording.captured.get(value, places.get(value)) for value in recording.leaves]
        self._failed: Sequence[Any] = ()
        self._oversize: tuple[Runner, Sequence[Any]] | None = None

    def _bind(self) -> None:
        self._addresses = list(map(Tensor.data_ptr, self._captured))
        self._aliases = [tensor.detach() for tensor in self._captured]  # so that no other tensor gets an address
        kinds: dict[Any, tuple[list[Tensor], list[int]]] = {}  # one launch writes all tensors of a kind
        for place, tensor in enumerate(self.recording.written, len(self._outputs)):
            targets, places = kinds.setdefault((tensor.dtype, tensor.device), ([], []))
            targets.append(tensor.data)
            places.append(place)
        self._writes = list(kinds.values())

    def _runner(self, capacities: dict[Any, int]) -> Runner:
        try:
            program = Program(self.recording, capacities, self._setting.compiles)
            with ordinary_tensors():
                return Runner(program, self._setting.graphs_for(self.recording.device), self._backwards)
        except (CannotReplay, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CannotReplay(f"could not be padded ({type(error).__name__}: {error})") from error

    def _is_current(self) -> bool:
        """Whether the Python state and the captured tensors are as they were recorded, but for their values."""
        if not self.state.holds() or _layouts(self._captured) != self._layouts:
            return False
        if list(map(Tensor.data_ptr, self._captured)) != self._addresses:  # as after `p.data = ...`
            is_shared = len({tensor.untyped_storage().data_ptr() for tensor in self._captured}) < len(self._captured)
            if [tensor.device for tensor in self._captured] != self._devices or (is_shared and self.recording.written):
                return False
            self._setting.memory.claim()
            self._bind()
            for runner in self.capacities.runners:
                runner.bind()
        return True

    def replay(self, inputs: Inputs, given: Sequence[int]) -> Any:
        """The call's result, or a `Miss`."""
        self._failed = given
        if not _holding(self._fits, given):
            return Miss.GUARD
        with self._setting.memory.lock:
            with torch.no_grad(), dispatch.without_autocast():
                if not self._is_current():
                    return Miss.STATE
                if not all(inputs.tensors[at].is_contiguous() for at in self.results.contiguous):
                    return Miss.SHARED
                if (self.results.writes or self.recording.written) and self._writes_shared_memory(inputs):
                    return Miss.SHARED
                try:
                    found = self._forward(inputs.tensors, given)
                except torch.OutOfMemoryError:
                    return Miss.MEMORY
                if isinstance(found, Miss):
                    return found
                runner, values, results = found
                outputs = [
                    corner(padded, shape(*values)).to(device, copy=True, memory_format=torch.contiguous_format)
                    for padded, shape, device in zip(results, self._shapes, self.recording.output_devices)
                ]
                for targets, places in self._writes:
                    dispatch.copy_all(targets, [results[place] for place in places])
                mark_written(self.recording.counted)
            self._hand_over(inputs.tensors, outputs, runner, results[len(results) - len(runner.program.saved) :])
        return self.results(inputs, outputs, self._numbers(*values), True)

    def _writes_shared_memory(self, inputs: Inputs) -> bool:
        addresses = [tensor.untyped_storage().data_ptr() for tensor in inputs.tensors]
        others = self._captured if self.results.writes else self.recording.written
        if not set(addresses).isdisjoint(tensor.untyped_storage().data_ptr() for tensor in others):
            return True
        return any(
            overlaps(inputs.tensors[at], other)
            for at, _ in self.results.writes
            for other in inputs.tensors
            if other is not inputs.tensors[at]
        )

    def _forward(
        self, tensors: Sequence[Tensor], given: Sequence[int]
    ) -> Miss | tuple[Runner, Sequence[Any], list[Tensor]]:
        self._setting.memory.claim()
        runner, place = self.capacities.choose(given), len(self._outputs) + len(self.recording.written)
        for _ in range(_MOST_TRIES):
            if not _holding(runner.fits, given):
                return Miss.GUARD
            results = runner.forward(tensors, given)
            verdict = results[place].tolist() if runner.program.graph.results["verdict"] else []  # the one wait
            if verdict and type(verdict[0]) is float and not all(map(math.isfinite, verdict)):
                return Miss.FAULT
            read = [int(number) if is_integer else number for number, is_integer in zip(verdict, self._is_integer)]
            values = self._failed = [*given, *read]
            runner.calls += 1
            if runner.has_room(values):
                if any(number < 0 for number, is_integer in zip(read, self._is_integer) if is_integer):
                    return Miss.FAULT
                if not _holding(self._holds, values):
                    return Miss.GUARD
                if any(verdict[len(read) :]) or not _holding(runner.holds, values):
                    return Miss.FAULT
                self.capacities.note(runner, values)
                return runner, values, results
            runner.overflows += 1
            if not self.capacities.is_plausible(runner, values):
                self._oversize = runner, values
                return Miss.SIZE
            del results
            runner = self.capacities.after_overflow(runner, values)
        return Miss.SIZE

    def grow(self) -> None:
        """Call this once the plain call has shown that the sizes behind a `Miss.SIZE` are sound."""
        if self._oversize is not None:
            (runner, values), self._oversize = self._oversize, None
            self.capacities.after_overflow(runner, values)

    def _hand_over(self, tensors: Sequence[Tensor], outputs: list[Tensor], runner: Runner, saved: list[Tensor]) -> None:
        """Give the outputs their autograd nodes, and the inputs what the model did to them."""
        for at, requires_grad in self.results.marked:
            tensors[at].requires_grad_(requires_grad)
        if self._plan.derivatives:
            watched = [self.recording.captured[value] for value in runner.program.read_in_backward]
            pending = Pending(
                self._plan,
                runner,
                self._setting.memory,
                saved if self._plan.open else [],
                watched,
                self._backward_states,
                self._give_up,
            )
            self._setting.memory.claim(pending)
            with torch.enable_grad():
                pending.attach(outputs, [tensors[leaf] if type(leaf) is int else leaf for leaf in self._leaves])
        for at, output in self.results.writes:
            with torch.set_grad_enabled(outputs[output].requires_grad):
                tensors[at].copy_(outputs[output])

    def cause(self, miss: Miss) -> str:
        """What the latest `miss` came from, as the rest of a sentence."""
        if miss is Miss.STATE:
            return (
                f"`{self.state.change()}` keeps changing"
                if self.state.change()
                else "its parameters keep changing their layout"
            )
        known = self._symbols[: len(self._failed)]
        for guard, line in self.recording.guards.items():
            if guard.free_symbols <= set(known) and not _holding(sizes.on_host(known, [guard], True), self._failed):
                return f"it branches or loops on a size, a value or an integer that keeps changing ({line})"
        return miss.value


def _holding(guards: Callable[..., bool], values: Sequence[Any]) -> bool:
    try:
        return guards(*values)
    except (ArithmeticError, ValueError):
        return False


def overlaps(first: Tensor, second: Tensor) -> bool:
    """Whether the spans of memory of two tensors meet. The fields of a batch often lie side by side in one block."""
    spans = []
    for tensor in (first, second):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())))
    return spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]
