"""A call at which the model is recorded. The recording counts only if the plain call, made right after it, agrees."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tdgraph.graphed.executed import Executed, is_users
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.python_state import PythonState
from tdgraph.graphed.results import Results, StandIn, differences
from tdgraph.graphed.symbolic_builtins import symbolic_builtins
from tdgraph.graphed.variant import overlaps
from tdgraph.graphed.varying import VaryingSizes
from tdgraph.internals import encoder
from tdgraph.internals.torch import ordinary_tensors
from tdgraph.static import sizes
from tdgraph.static.errors import LIBRARIES, CannotReplay, Line
from tdgraph.static.functions import CallLog, first_difference
from tdgraph.static.recorder import Recorder
from tdgraph.static.recording import Evidence, Recording, record

_NOTICES = "Python can tell a recording by `type(tensor)`, or by an error that it catches. Use `isinstance`."


class Trial:
    """Records `function` on `inputs`, and then `call` makes the plain call.

    Args:
        known: what an earlier call executed.

    Attributes:
        failure: why there is no recording, or None.
        executed: the code that this call ran.
    """

    recording: Recording
    results: Results
    state: PythonState
    states: list[PythonState]
    _evidence: Evidence

    def __init__(
        self,
        function: Callable[..., Any],
        roots: dict[str, Any],
        inputs: Inputs,
        varying: VaryingSizes,
        known: Executed,
    ) -> None:
        self.function, self.inputs, self.executed = function, inputs, Executed()
        self.failure: CannotReplay | None = None
        roots = roots | {f"an argument's {type(other).__name__}": other for other in inputs.others}
        try:
            if any(map(encoder.skips_its_check, roots["model"].modules())):
                raise CannotReplay("has a TransformerEncoder with mask_check=False", "Leave that argument out.")
            with _leaving_no_trace(PythonState(roots, known)):
                self._record(varying, known)
            self.state = PythonState(roots, self.executed, set(map(id, self.recording.captured.values())))
            self.states = [self.state]
            if any(is_users(namespace.get("__name__")) for namespace in self._backward.code.values()):
                self.states.append(PythonState(roots, self._backward))
            self._refuse_hidden_tensors()
        except CannotReplay as error:
            self.failure = error
        except Exception as error:
            fault = f"fails on tensors whose sizes are symbolic, with {type(error).__name__}: {error}"
            self.failure = CannotReplay(fault.splitlines()[0], "", _line_of(error))
            self.failure.__cause__ = error

    def _record(self, varying: VaryingSizes, known: Executed) -> None:
        is_grad_enabled = torch.is_grad_enabled()
        with (
            ordinary_tensors(),
            torch.set_grad_enabled(is_grad_enabled),
            symbolic_builtins(known, self.executed),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # the plain call gives them
            recorder = Recorder()
            try:
                self._record_with(recorder, varying, known)
            except CannotReplay:
                raise
            except Exception:
                if not any(value < 2 for value in recorder.env.backed_var_to_val.values()):
                    raise
                self._record_with(Recorder(is_exact=True), varying, known)  # a size of 1 may have been broadcast

    def _record_with(self, recorder: Recorder, varying: VaryingSizes, known: Executed) -> None:
        symbols = list(map(recorder.env.symbol, varying.values(self.inputs.numbers) or ()))
        stand_in = StandIn(self.inputs, varying.numbers(symbols), recorder)
        self._backward = Executed()
        self._backward.originals = self.executed.originals

        def run() -> list[Tensor]:
            args, kwargs = stand_in.arguments
            self.results, outputs = stand_in.results(self.function(*args, **kwargs))
            return outputs

        try:
            with self.executed.observing():
                self.recording, self._evidence = record(
                    recorder, run, known.takes_derivatives, self._backward.observing()
                )
        finally:
            recorder.release()
        self.executed.code |= self._backward.code
        self.executed.looked_up |= self._backward.looked_up
        self.executed.draw = self.executed.draw or self._backward.draw
        if self.executed.draw:
            raise _draws(*self.executed.draw)

    def _refuse_hidden_tensors(self) -> None:
        for value, tensor in self.recording.captured.items():
            if id(tensor) not in self.state.reached:
                line = next((node.line for node in self.recording.graph.nodes if value in node.inputs), None)
                fault = f"uses a tensor, {value}, that it finds in a way that cannot be watched, as in a cache"
                raise CannotReplay(fault, "Register it as a buffer, or pass it as an input.", line)

    def call(self) -> Any:
        """The plain call's result."""
        args, kwargs = self.inputs.arguments
        if self.failure is not None:
            with self.executed.observing():
                return self.function(*args, **kwargs)
        recorded = set(self.executed.code)
        with self.executed.observing(), CallLog() as log:
            returned = self.function(*args, **kwargs)
        try:
            if self.executed.draw or self.state.draw():
                raise _draws(*self.executed.draw or (self.state.draw(), None))
            if change := self.state.change():
                raise _changes(change)
            if call := first_difference(self._evidence.calls, log.calls, not self.recording.has_random_sizes):
                raise CannotReplay(f"takes another path while it is recorded, at `{call.name}`", _NOTICES, call.line)
            for code, namespace in self.executed.code.items():
                if code not in recorded and is_users(namespace.get("__name__")):
                    raise CannotReplay(
                        f"runs `{code.co_name}` in a plain call only",
                        _NOTICES,
                        Line(code.co_filename, code.co_firstlineno),
                    )
            self._compare(returned)
        except CannotReplay as error:
            self.failure = error
        return returned

    def _compare(self, returned: Any) -> None:
        recording, results = self.recording, [result.contiguous() for result in self._evidence.results]
        count, drawn = len(recording.tangents), list(itertools.compress(results, recording.is_random))
        values = recording.given | recording.read
        numbers = sizes.on_host(list(values), self.results.formulas)(*values.values())
        kinds = {value.dtype for node in recording.graph.nodes for value in node.outputs if value is not None}
        tolerance = max([torch.finfo(kind).eps ** 0.4 for kind in kinds if kind.is_floating_point], default=0)
        pairs = list(differences(self.results(self.inputs, results[:count], numbers, False), returned, set()))
        pairs += [(results[output], self.inputs.tensors[at]) for at, output in self.results.writes]
        for mine, plain in [*pairs, *zip(results[count:], recording.written)]:
            if not (
                (isinstance(mine, Tensor) and any(overlaps(mine, other) for other in drawn))
                or _agree(mine, plain, tolerance)
                or (recording.has_random_sizes and type(mine) is type(plain))
            ):
                raise CannotReplay("gives another result while it is recorded", _NOTICES)
        del self._evidence


def _agree(mine: Any, plain: Any, tolerance: float) -> bool:
    if not isinstance(mine, Tensor) or not isinstance(plain, Tensor):
        is_number = isinstance(mine, float) and isinstance(plain, float)
        return (
            math.isclose(mine, plain, rel_tol=tolerance) or repr(mine) == repr(plain)
            if is_number
            else type(mine) is type(plain) and repr(mine) == repr(plain)
        )
    if (mine.shape, mine.dtype, mine.device) != (plain.shape, plain.dtype, plain.device):
        return False
    if not (mine.is_floating_point() and mine.numel()):
        return torch.equal(mine, plain)
    scale = max(float(plain.detach().nan_to_num(0, 0, 0).abs().max()), 1)
    return torch.allclose(mine, plain.detach(), 0, tolerance * scale, equal_nan=True)


@contextlib.contextmanager
def _leaving_no_trace(state: PythonState) -> Iterator[None]:
    """A change also shows here if only the backward pass makes it, as a hook does that keeps a gradient."""
    try:
        yield
    finally:
        change, draw = state.change(), state.draw()
        state.restore()
    if draw or change:
        raise _draws(draw, None) if draw else _changes(change)


def _draws(what: str, line: Line | None) -> CannotReplay:
    remedy = "Draw with torch, as by `torch.rand`, and seed outside the forward. Pass the time in as a tensor."
    return CannotReplay(f"draws from or seeds {what if '`' in what else f'`{what}`'}", remedy, line)


def _changes(label: str) -> CannotReplay:
    remedy = (
        "Return what it keeps, or keep it in a buffer that it writes in place, as by `self.count.add_(1)`. If that "
        "code is not yours, capture the submodules, as the encoder of a VGAE."
    )
    return CannotReplay(f"changes `{label}` at each call", remedy)


def _line_of(error: BaseException) -> Line:
    line, step = Line(), error.__traceback__
    while step is not None:
        package = str(step.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package not in LIBRARIES:
            line = Line(step.tb_frame.f_code.co_filename, step.tb_lineno)
        elif package == "torch_geometric":
            line = line._replace(within=step.tb_frame.f_code.co_name)
        step = step.tb_next
    return line
