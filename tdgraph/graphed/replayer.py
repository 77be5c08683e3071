"""`Replayer`: decides for each call whether it is replayed, recorded or plain."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tdgraph.graphed import autograd
from tdgraph.graphed.cuda_graphs import CudaGraphs
from tdgraph.graphed.entry import Entry
from tdgraph.graphed.executed import Executed, thread
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.trial import Trial
from tdgraph.graphed.variant import Miss, Setting, Variant
from tdgraph.internals import dispatch
from tdgraph.static.errors import CannotReplay

MODES = ("auto", "eager", "padded", "captured")
MOST_KEYS = 16
_MOST_FORGOTTEN = 1024  # plain calls with keys that were dropped, after which nothing more is recorded


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(MODES)}")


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
            return self._observe(entry, inputs) if entry.executed is None else self._record(entry, inputs, None)
        first_miss = None
        for variant in entry.variants:
            try:
                result = variant.replay(inputs, given)
            except CannotReplay as error:
                self._refuse(entry, error)
                return self._plain(inputs)
            if not isinstance(result, Miss):
                entry.note_replay(variant)
                return result
            if result not in (Miss.STATE, Miss.GUARD):  # another recording would do no better
                entry.misses[result.value] += 1
                result = self._plain(inputs)
                with contextlib.suppress(CannotReplay, torch.OutOfMemoryError):
                    variant.grow()
                return result
            first_miss = first_miss or result
        entry.misses.update([first_miss.value] if first_miss else [])
        return self._record(entry, inputs, first_miss)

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

    def _record(self, entry: Entry, inputs: Inputs, miss: Miss | None) -> Any:
        """`miss` is that of the first variant, if there is one."""
        if self._forgotten > _MOST_FORGOTTEN:
            return self._plain(inputs)
        if not entry.may_record():
            if not entry.stopped_because:
                entry.stopped_because = entry.variants[0].cause(miss) if miss else "its sizes keep varying in new ways"
                self._warn(
                    f"The model is no longer recorded anew, since {entry.stopped_because}. Such calls are plain."
                )
            return self._plain(inputs)
        assert entry.executed is not None
        trial = Trial(self.function, self.roots, inputs, entry.varying, entry.executed)
        variant = self._variant(entry, trial)  # before the plain call, whose activations would add to its memory
        result = trial.call()
        self._watch_backward(entry, inputs, result)
        entry.executed = trial.executed
        if trial.failure is None and variant is not None:
            entry.note_recording(variant)
        elif trial.failure is not None and entry.note_failure():
            self._refuse(entry, trial.failure)
        return result

    def _variant(self, entry: Entry, trial: Trial) -> Variant | None:
        if trial.failure is not None:
            return None
        give_up, recording = functools.partial(self._give_up, entry), trial.recording
        try:
            variant = Variant(recording, trial.results, trial.states, entry.varying.is_steady, self._setting, give_up)
            variant.capacities.choose(list(recording.given.values()))  # so that a call with no rule shows now
        except (CannotReplay, torch.OutOfMemoryError) as error:
            trial.failure = error if isinstance(error, CannotReplay) else CannotReplay("needs too much memory")
            return None
        return variant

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
        return "\n".join(line for entry in self.entries.values() for line in entry.describe())


def _needs_cuda(device: torch.device) -> str:
    return f"the model is on {device}, and CUDA graphs need a CUDA device"


def _needs_plain_call() -> bool:
    if dispatch.is_running_other_tracer() or thread.observer is not None:  # the latter: within a captured model
        return True
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return dispatch.may_be_recomputed() or is_capturing or torch.is_anomaly_enabled() or dispatch.has_function_mode()
