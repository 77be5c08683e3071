"""`Replayer`: decides for each call whether it is replayed, recorded or plain."""

from __future__ import annotations

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tdgraph.graphed import autograd
from tdgraph.graphed.cuda_graphs import CudaGraphs
from tdgraph.graphed.executed import Executed, thread
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.trial import Trial
from tdgraph.graphed.variant import Miss, Setting, Variant
from tdgraph.graphed.varying import VaryingSizes
from tdgraph.internals import dispatch
from tdgraph.static.errors import CannotReplay

MODES = ("auto", "eager", "padded", "captured")
MOST_KEYS = 16
MOST_VARIANTS = 4  # for one key
# A key may be recorded this often in quick succession. It earns another recording by so many calls.
MOST_RECORDINGS, _REPLAYS_PER_RECORDING, _PLAIN_CALLS_PER_RECORDING = 12, 50, 2000
_MOST_UNUSED = 3  # recordings in a row that were never replayed
_MOST_FAILURES = 2  # a first one may come from its batch, or from state that is still settling


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(MODES)}")


class Entry:
    """All that is known of the calls with one key."""

    def __init__(self, inputs: Inputs, name: str) -> None:
        self.name, self.varying = name, VaryingSizes(inputs.counted())
        self.variants: list[Variant] = []  # the last one that held comes first
        self.executed: Executed | None = None
        self.refusal: CannotReplay | None = None
        self.plain_because = self.stopped_because = ""
        self.credit: float = MOST_RECORDINGS
        self.calls = self.replays = self.recordings = self.failures = self.unused = 0
        self.misses: collections.Counter[str] = collections.Counter()


class Replayer:
    """Calls `function`, or replays it.

    Args:
        roots: by name, the objects from which `function` reaches its state. One is the `model`.
    """

    def __init__(self, function: Callable[..., Any], roots: dict[str, Any], mode: str, compile: bool) -> None:
        self.function, self.roots, self.mode, self.model = function, roots, mode, roots["model"]
        self.entries: dict[Hashable, Entry] = {}
        self._graphs: dict[torch.device, CudaGraphs] = {}
        self._setting = Setting(compile, self._graphs_for, autograd.Memory())
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._forgotten = 0  # calls whose keys were dropped

    def _graphs_for(self, device: torch.device) -> CudaGraphs | None:
        if self.mode == "padded":
            return None
        if not CudaGraphs.serves(device):
            raise CannotReplay(f"runs on {device}, and CUDA graphs need a CUDA device")
        return self._graphs.get(device) or self._graphs.setdefault(device, CudaGraphs(device))

    def device(self, arguments: Any = ()) -> torch.device:
        """That of the first parameter or buffer, or else of the first input."""
        for group in (self.model.parameters, self.model.buffers, lambda: Inputs(arguments).tensors):
            for tensor in group():
                return tensor.device
        return torch.device("cpu")

    def serves(self, device: torch.device) -> bool:
        """Whether the mode asks for replays of a model on `device`."""
        if self.mode == "captured" and not CudaGraphs.serves(device):
            raise ValueError(f'mode is "captured", but {_needs_cuda(device)}. Use "auto".')
        return self.mode == "padded" or (self.mode != "eager" and CudaGraphs.serves(device))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The caller has asked `serves`."""
        if _needs_plain_call() or not self._lock.acquire(blocking=False):  # another thread has it, or this one, above
            return self.function(*args, **kwargs)
        try:
            return self._call(Inputs((args, kwargs)))
        finally:
            self._lock.release()

    def _call(self, inputs: Inputs) -> Any:
        entry = self._entry(inputs)
        entry.calls += 1
        if entry.refusal is not None and self.mode != "auto":
            raise entry.refusal.with_traceback(None)
        if entry.refusal is not None or entry.plain_because:
            return self._plain(inputs)
        given = entry.varying.values(inputs.numbers) if entry.recordings else None
        if given is None:
            entry.varying.widen(inputs.numbers)
            entry.variants = []
            return (
                self._observe(entry, inputs)
                if entry.executed is None
                else self._record(entry, inputs, "its sizes keep changing in new ways")
            )
        misses: list[tuple[Variant, Miss]] = []
        try:
            for variant in entry.variants:
                if not isinstance(result := variant.replay(inputs, given), Miss):
                    entry.replays, entry.unused = entry.replays + 1, 0
                    entry.credit = min(entry.credit + 1 / _REPLAYS_PER_RECORDING, MOST_RECORDINGS)
                    if misses:
                        entry.variants.sort(key=lambda other: other is not variant)
                    return result
                misses.append((variant, result))
                if result not in (Miss.STATE, Miss.GUARD):  # another recording would do no better
                    entry.misses[result.value] += 1
                    break
            else:
                entry.misses.update(miss.value for _, miss in misses[:1])
                cause = lambda: misses[0][0].cause(misses[0][1]) if misses else "it could not be recorded"  # noqa: E731
                return self._record(entry, inputs, cause)
        except CannotReplay as error:
            self._refuse(entry, error)
            return self._plain(inputs)
        result = self._plain(inputs)
        with contextlib.suppress(CannotReplay, torch.OutOfMemoryError):
            misses[-1][0].grow()
        return result

    def _entry(self, inputs: Inputs) -> Entry:
        casts = tuple([torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")])
        modes = self.model.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = modes, casts, dispatch.global_settings(), *inputs.key
        if (entry := self.entries.pop(key, None)) is None:
            if len(self.entries) >= MOST_KEYS:
                dropped = self.entries.pop(min(self.entries, key=lambda other: bool(self.entries[other].variants)))
                self._forgotten += dropped.calls - dropped.replays
                if self._forgotten > 4 * MOST_KEYS:
                    self._warn(
                        "Many calls of the model are plain, since its arguments keep changing in structure, or in a "
                        "value that is no tensor. Pass a number that changes as a tensor."
                    )
            name = ("training" if modes[0] else "evaluation") + ("" if modes[1] else " without gradients")
            entry = Entry(inputs, name + (" under autocast" if any(casts) else ""))
        self.entries[key] = entry  # the latest comes last
        return entry

    def _plain(self, inputs: Inputs) -> Any:
        return self.function(*inputs.arguments[0], **inputs.arguments[1])

    def _observe(self, entry: Entry, inputs: Inputs) -> Any:
        """The first call shows which code runs. It also gives lazy parameters their shapes, and fills caches."""
        executed = Executed()
        with executed.observing():
            result = self._plain(inputs)
        entry.executed = executed
        self._watch_backward(entry, inputs, result)
        return result

    def _record(self, entry: Entry, inputs: Inputs, cause: str | Callable[[], str]) -> Any:
        if entry.unused >= _MOST_UNUSED:
            entry.credit, entry.unused = 0, _MOST_UNUSED - 1
        if entry.credit < 1 or self._forgotten > 64 * MOST_KEYS:
            if entry.credit < 1 and not entry.stopped_because:
                entry.stopped_because = cause if isinstance(cause, str) else cause()
                self._warn(
                    f"The model is no longer recorded anew, since {entry.stopped_because}. Such calls are plain."
                )
            entry.credit += 1 / _PLAIN_CALLS_PER_RECORDING
            return self._plain(inputs)
        assert entry.executed is not None
        trial = Trial(self.function, self.roots, inputs, entry.varying, entry.executed)
        result = trial.call()
        self._watch_backward(entry, inputs, result)
        entry.executed, failure = trial.executed, trial.failure
        if failure is None:
            try:
                self._adopt(entry, trial)
            except torch.OutOfMemoryError:
                failure = CannotReplay("needs more memory than the device has")
            except CannotReplay as error:
                failure, entry.failures = error, _MOST_FAILURES
        if failure is not None:
            entry.failures += 1
            if entry.variants:  # others still serve, so this counts as a recording that is never replayed
                entry.credit, entry.unused = entry.credit - 1, entry.unused + 1
            elif entry.failures >= _MOST_FAILURES:
                self._refuse(entry, failure)
        return result

    def _adopt(self, entry: Entry, trial: Trial) -> None:
        def give_up(reason: str) -> None:
            self._give_up(entry, reason)

        recording = trial.recording
        variant = Variant(recording, trial.results, trial.states, entry.varying.is_steady, self._setting, give_up)
        variant.capacities.choose(list(recording.given.values()))  # so that a call with no rule shows now
        entry.variants = [variant, *entry.variants][:MOST_VARIANTS]
        entry.credit, entry.unused, entry.recordings, entry.failures = (
            entry.credit - 1,
            entry.unused + 1,
            entry.recordings + 1,
            0,
        )

    def _watch_backward(self, entry: Entry, inputs: Inputs, result: Any) -> None:
        """The backward passes of plain calls show whether the loop takes a second derivative, which needs them."""

        def look(_: Any) -> None:
            if torch.is_grad_enabled():
                self._give_up(entry, autograd.SECOND_DERIVATIVE)

        given = set(map(id, inputs.tensors))
        for output in Inputs([result]).tensors:
            if output.grad_fn is not None and id(output) not in given:
                output.grad_fn.register_prehook(look)

    def _give_up(self, entry: Entry, reason: str) -> None:
        entry.plain_because, entry.variants = reason, []
        self._warn(f"The model's calls are plain, since {reason}.")

    def _refuse(self, entry: Entry, error: CannotReplay) -> None:
        entry.refusal, entry.variants = CannotReplay(error.fault, error.remedy, error.line), []  # without its frames
        if self.mode != "auto":
            raise error
        self._warn(f"{error} It runs as a plain model instead.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def explain(self) -> str:
        """What is replayed, at which capacities, or why not."""
        if self.mode == "eager":
            return 'Calls are plain, since mode is "eager".'
        if not self.entries:
            is_served = self.mode == "padded" or CudaGraphs.serves(device := self.device())
            return "Nothing has run yet." if is_served else f"Calls are plain, since {_needs_cuda(device)}."
        return "\n".join(line for entry in self.entries.values() for line in _describe(entry))


def _describe(entry: Entry) -> list[str]:
    lines = [
        f"{entry.name.capitalize()}: {entry.calls} calls, {entry.replays} of them replays, "
        f"from {entry.recordings} recording{'s' * (entry.recordings != 1)}."
    ]
    for variant in entry.variants:
        real, padded = variant.capacities.rows
        capacities = " and ".join(
            str(list(runner.program.capacities.values())) for runner in variant.capacities.runners
        )
        lines.append(
            f"  Capacities: {capacities}." + (f" Padding adds {padded / real - 1:.1%} to the inputs." if real else "")
        )
    lines += [f"  {count} calls were plain, since {reason}." for reason, count in entry.misses.items()]
    lines += [f"  Recording has stopped, since {entry.stopped_because}."] if entry.stopped_because else []
    lines += [f"  Calls are plain, since {entry.plain_because}."] if entry.plain_because else []
    return lines + ([f"  {entry.refusal}"] if entry.refusal else [])


def _needs_cuda(device: torch.device) -> str:
    return f"the model is on {device}, and CUDA graphs need a CUDA device"


def _needs_plain_call() -> bool:
    if dispatch.is_running_other_tracer() or thread.observer is not None:  # the latter: within a captured model
        return True
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return dispatch.may_be_recomputed() or is_capturing or torch.is_anomaly_enabled() or dispatch.has_function_mode()
