"""`Runner`: one `Program` with its fixed buffers, run as it is or replayed as CUDA graphs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.graphed.cuda_graphs import CudaGraphs
from tdgraph.internals import dispatch
from tdgraph.static import sizes
from tdgraph.static.errors import CannotReplay
from tdgraph.static.graph import Value
from tdgraph.static.program import Program

Used = tuple[int, ...]  # the outputs that a backward pass has gradients for


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The real entries of a padded tensor."""
    return tensor.as_strided(shape, tensor.stride(), tensor.storage_offset())


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """Of floating tensors, in one launch where their layouts allow it."""
    return list(dispatch.multiply_all(tensors, 1)) if tensors else []


class Runner:
    """What it returns lasts until any runner of the same model runs again.

    Args:
        graphs: None to run the program's functions themselves.
        backwards: the backward passes that have been asked for. The runners of a recording share it.

    Attributes:
        fits, holds: whether the program's own conditions on the given symbols hold, and those on all symbols.
    """

    def __init__(self, program: Program, graphs: CudaGraphs | None, backwards: set[Used]) -> None:
        self.program, self._graphs, self._backwards = program, graphs, backwards
        self.calls = self.overflows = 0
        recording = program.recording
        given, symbols = list(recording.given), [*recording.given, *recording.read]
        known = [guard for guard in program.guards if guard.free_symbols <= recording.given.keys()]
        self.fits = sizes.on_host(given, known, all_hold=True)
        self.holds = sizes.on_host(symbols, [guard for guard in program.guards if guard not in known], all_hold=True)
        self._count = sizes.on_host(given, program.counts)
        self._limits = [program.capacities.get(symbol, math.inf) for symbol in symbols]
        self._inputs = {at: self._buffer(value) for at, value in program.inputs.items()}
        self._tangents = {at: self._buffer(value) for at, value in program.tangents.items()}
        self._counts = torch.zeros(len(program.counts), dtype=torch.int64, device=recording.device)
        self._last_counts: list[int] = []
        self.bind()

    def _buffer(self, value: Value) -> Tensor:
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)

    def bind(self) -> None:
        """Take the captured tensors where they are now. One on another device is copied at each call."""
        self._captured, self._foreign = [], []
        for value, static in self.program.captured.items():
            tensor = self.program.recording.captured[value]
            self._captured.append(tensor.detach() if tensor.device == static.device else self._buffer(static))
            self._foreign += [] if tensor.device == static.device else [(self._captured[-1], tensor)]
        self._arguments = [*self._inputs.values(), *self._counts.unbind(), *self._captured]
        self._replays: dict[Used | None, tuple[Callable[[], None], list[Tensor]]] = {}

    def has_room(self, values: Sequence[Any]) -> bool:
        """Whether the first symbols, with these values, stay below their capacities."""
        return all(value < limit for value, limit in zip(values, self._limits))

    def forward(self, tensors: Sequence[Tensor], given: Sequence[int]) -> list[Tensor]:
        """The results of `Program.forward`. Autograd and autocast must be off."""
        for at, buffer in self._inputs.items():
            corner(buffer, tensors[at].shape).copy_(tensors[at])
        for buffer, tensor in self._foreign:
            buffer.copy_(tensor)
        if (counts := self._count(*given)) != self._last_counts:
            self._last_counts = []
            self._counts.copy_(torch.tensor(counts, device="cpu"), non_blocking=self._counts.is_cuda)
            self._last_counts = counts
        if self._graphs is None:
            return self.program.forward(*self._arguments)
        if len(self._replays) <= len(self._backwards):
            self._capture(self._graphs)
        return self._replay(None)

    def backward(
        self, used: Used, gradients: Sequence[Tensor], saved: list[Tensor], is_moved: bool
    ) -> dict[int, Tensor]:
        """The padded gradients by leaf. If `is_moved`, `saved` is a copy of what `forward` gave."""
        self._fill(used, gradients)
        self._backwards.add(used)
        if used not in self._replays:
            results = self._run_backward(used, saved)
        else:
            if is_moved and saved:
                self._last_counts = []
                dispatch.copy_all(self._replays[None][1][-len(saved) :], saved)
            results = self._replay(used)
        return dict(zip(self.program.backward(used)[1], results))

    def inner_gradients(self, at: int, gradient: Tensor, saved: list[Tensor]) -> dict[int, Tensor]:
        """What the `gradient` of one output gives the outputs that it is computed from. This is never captured."""
        self._fill((at,), [gradient])
        return dict(zip(self.program.backward((at,), True)[1], self._run_backward((at,), saved, True)))

    def _fill(self, used: Used, gradients: Sequence[Tensor]) -> None:
        for at, gradient in zip(used, gradients):
            if at in self._tangents:
                corner(self._tangents[at], gradient.shape).copy_(gradient)

    def _run_backward(self, used: Used, saved: Sequence[Tensor], is_inner: bool = False) -> list[Tensor]:
        tangents = [buffer for at, buffer in self._tangents.items() if at in used]
        return self.program.backward(used, is_inner)[0](*tangents, *saved, *self._captured)

    def _replay(self, used: Used | None) -> list[Tensor]:
        replay, results = self._replays[used]
        replay()
        return results

    def _capture(self, graphs: CudaGraphs) -> None:
        """The backward graphs are captured while the saved tensors are alive, so that none overwrites those.

        Then all results give their memory back to the pool, for the graphs of other capacities.
        """
        forward = functools.partial(self.program.forward, *self._arguments)

        def saved_of(results: list[Tensor]) -> list[Tensor]:
            return results[len(results) - len(self.program.saved) :]

        def run_all() -> None:
            saved = saved_of(forward())
            for used in self._backwards:
                self._run_backward(used, saved)

        with _as_refusal():
            graphs.warm_up(run_all)
            replays: dict[Used | None, Any] = {None: graphs.capture(forward)}
            for used in sorted(self._backwards):
                replays[used] = graphs.capture(functools.partial(self._run_backward, used, saved_of(replays[None][1])))
        self._replays = {
            used: (replay, list(map(dispatch.borrowed, results))) for used, (replay, results) in replays.items()
        }


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CannotReplay(f"could not be captured as a CUDA graph: {error}") from error
