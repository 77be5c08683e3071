"""`TrainStep`: which program a batch gets, and when it gets the plain loop."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Batch

from tdgraph.batch import GraphBatch
from tdgraph.internals import pyg
from tdgraph.internals.training import tree_flatten, tree_unflatten
from tdgraph.ops.errors import LateErrors
from tdgraph.packed.keys import GRAPH
from tdgraph.training.buffers import Buffers
from tdgraph.training.capture import Recorder
from tdgraph.training.checks import Refusal
from tdgraph.training.job import Job
from tdgraph.training.layout import Counts, Layout
from tdgraph.training.passes import Prediction, Training
from tdgraph.training.program import Program
from tdgraph.training.update import Update

MODES = ("auto", "eager", "padded", "captured")
_MOST_LAYOUTS, _MOST_PROGRAMS = 4, 64
_ELSEWHERE = object()


def _set_training(modules: list[torch.nn.Module]) -> None:
    for each in modules:
        each.training = True


class TrainStep:
    """A step of training on ordinary batches, which a GPU replays as one CUDA graph.

    A replay cannot see Python state, such as a loss weight in a closure: call `reset` when you change any.

    Args:
        loss_fn: takes the model's output and the batch, with their real rows only.
        mode: "eager" is the plain loop. "padded" pads each batch to one of a few sizes, and "captured" also replays
            it. "auto" captures where it can, and is eager elsewhere.
        forward: `forward(model, batch)` calls a model that does not take a batch.
        max_grad_norm: the norm that the gradients of the optimizer's parameters are clipped to.
        autocast: the dtype of autocast, around the model and the loss.
        compile: pass the model through `torch.compile`.

    >>> import torch
    >>> from torch_geometric.data import Batch, Data
    >>> from tdgraph import TrainStep
    >>> model, batch = torch.nn.Linear(1, 1), Batch.from_data_list([Data(x=torch.ones(3, 1))] * 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> step = TrainStep(model, lambda out, _: out.square().mean(), optimizer, "padded", forward=lambda m, b: m(b.x))
    >>> bool(step(batch) > step(batch)), step.predict(batch).shape
    (True, torch.Size([6, 1]))
    """

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        optimizer: torch.optim.Optimizer,
        mode: str = "auto",
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        max_grad_norm: float | None = None,
        autocast: torch.dtype | None = None,
        compile: bool = False,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(MODES)}")
        if not isinstance(model, torch.nn.Module) or not callable(loss_fn) or not hasattr(optimizer, "param_groups"):
            raise TypeError("TrainStep takes a model, a loss function and an optimizer, in that order")
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {max_grad_norm}")
        self._job, self._mode = Job(model, loss_fn, Update(optimizer, max_grad_norm), forward, autocast, compile), mode
        self.reset()

    def reset(self) -> None:
        """Forget the sizes, the checks and all that was captured."""
        job = self._job
        job.update.release()
        job.update = Update(job.update.optimizer, job.update.max_grad_norm)
        self._sizes: dict[Layout, list[Buffers]] = {}
        self._programs: dict[Any, Program] = {}
        self._refusals: dict[type, str] = {}
        self._eager: collections.Counter[str] = collections.Counter()
        self._rows = [0, 0]  # real, and with padding
        self._recorder: Recorder | None = None
        self._device: torch.device | None = None
        self._members: Any = None

    def __call__(self, batch: Any) -> Tensor:
        """Zero the gradients, run forward and backward, clip, and step. Returns the loss, detached."""
        loss = self._padded(Training, batch)
        return self._job.plain_step(batch) if loss is _ELSEWHERE else loss

    def predict(self, batch: Any) -> Any:
        """The model's output in eval mode, detached, with the real rows only."""
        job = self._job
        with contextlib.ExitStack() as stack:
            if training := [each for each in job.model.modules() if each.training]:
                stack.callback(_set_training, training)
                job.model.eval()
            stack.enter_context(torch.inference_mode(False))  # the buffers are kept for training too
            if (out := self._padded(Prediction, batch)) is not _ELSEWHERE:
                return out
            leaves, structure = tree_flatten(job.plain_output(batch, job.plain_call))
            return tree_unflatten([each.detach() if isinstance(each, Tensor) else each for each in leaves], structure)

    def _why_eager(self) -> str:
        """Why no batch is padded, or ""."""
        if self._mode == "eager":
            return 'mode is "eager"'
        if self._mode != "padded" and not Recorder.serves(self._job.device):
            return f"the model is on {self._job.device}, and CUDA graphs need a CUDA device"
        is_distributed = any(isinstance(each, DistributedDataParallel) for each in self._job.model.children())
        if is_distributed or isinstance(self._job.model, DistributedDataParallel):
            return "the model is a DistributedDataParallel"
        return ""

    def _padded(self, kind: type[Program], batch: Any) -> Any:
        if self._mode in ("auto", "captured") and not Recorder.serves(self._job.device):
            if self._mode == "auto":
                return _ELSEWHERE
            raise ValueError(f'mode is "captured", but {self._why_eager()}. Use "auto".')
        if kind in self._refusals or self._why_eager():
            return _ELSEWHERE
        try:
            return self._run(kind, batch)
        except Refusal as refusal:
            if self._mode != "auto":
                raise
            self._refusals[kind] = str(refusal)
            if kind is Training:
                self._job.update.release()
            self._programs = {key: each for key, each in self._programs.items() if type(each) is not kind}
            warnings.warn(f"{refusal} TrainStep takes eager steps instead.", stacklevel=3)
            return _ELSEWHERE

    def _run(self, kind: type[Program], given: Any) -> Any:
        job, pools = self._job, isinstance(given, GraphBatch)
        batch = given.to_pyg() if pools else given
        if not isinstance(batch, Batch):
            raise Refusal(f"Only a Batch or a GraphBatch can be padded, and this is a {type(given).__name__}.")
        job.look()
        if job.device != self._device:
            self.reset()
            self._device, self._recorder = job.device, None if self._mode == "padded" else Recorder(job.device)
        if job.members != self._members or len(self._programs) > _MOST_PROGRAMS:
            self._programs, self._members = {}, job.members
        found = self._place(batch)
        if isinstance(found, str):
            self._eager[found] += 1
            return _ELSEWHERE
        buffers, counts = found
        key = kind, buffers, job.modes, pools, kind is Training and counts[GRAPH] + 1 == buffers.size[GRAPH]
        if key not in self._programs:
            self._programs[key] = kind(job, buffers, self._recorder, pools)
        LateErrors.raise_any()  # a replay runs none of the calls that would
        premises = job.addresses(), job.half_type(), kind is Training and job.update.prepare(job.device)
        self._rows = [self._rows[0] + sum(counts.values()), self._rows[1] + sum(buffers.size.values())]
        return self._programs[key](given, lambda: buffers.fill(batch, counts), premises)

    def _place(self, batch: Any) -> tuple[Buffers, Counts] | str:
        """The buffers that take `batch`, or why it takes the plain loop."""
        job = self._job
        if any(map(torch.nn.parameter.is_lazy, job.parameters)):
            return "the model's lazy parameters had no shapes yet"
        if any(getattr(each, "requires_grad", False) for own in pyg.mappings(batch).values() for each in own.values()):
            return "a field of the batch required a gradient"
        layout, counts = next(((own, found) for own in self._sizes if (found := own.measure(batch))), (None, None))
        if layout is None or counts is None:
            if len(self._sizes) >= _MOST_LAYOUTS or not batch.num_graphs:
                return "the batch was empty, or its fields were unlike those of earlier ones"
            try:
                layout = Layout(batch)
            except (TypeError, ValueError, IndexError) as error:
                raise Refusal(f"The batch cannot be padded: {error}") from error
            if (counts := layout.measure(batch)) is None:
                raise Refusal("The batch cannot be padded, since its fields disagree on its size.")
        known = self._sizes.setdefault(layout, [])
        if min(counts.values()) < 2 and any(
            isinstance(each, torch.nn.BatchNorm1d) and each.training for each in job.modules
        ):
            return "a set had fewer than two rows, which batch norm treats apart"
        if (size := layout.choose(counts, [each.size for each in known])) is None:
            return "the batch was larger than all sizes"
        if not any(each.size is size for each in known):
            known.append(Buffers(layout, size, job.device))
        return next(each for each in known if each.size is size), counts

    def explain(self) -> str:
        """What runs, at which sizes, and why any batch took the plain loop."""
        if reason := self._why_eager():
            return f"Steps are eager, since {reason}."
        lines = [f"{kind.__name__} is eager. {reason}" for kind, reason in self._refusals.items()]
        for each in self._programs.values():
            parts = "" if getattr(each, "is_whole", True) else ", with the loss between two passes"
            lines.append(
                f"{type(each).__name__} padded to {each.buffers}{parts}: "
                f"{each.calls} calls, {each.replays} of them replays."
            )
        if self._rows[1]:
            lines.append(f"{1 - self._rows[0] / self._rows[1]:.1%} of all rows were padding.")
        if any(isinstance(each, Training) for each in self._programs.values()) and not self._job.update.is_inside:
            lines.append("The optimizer steps outside the graph, since it is of another kind or its settings vary.")
        lines += [f"{count} calls were eager, since {reason}." for reason, count in self._eager.items()]
        return "\n".join(lines) or "Nothing has run yet."
