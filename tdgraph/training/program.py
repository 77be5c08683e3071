"""What runs at one padded size: when it is checked, run directly, captured and replayed."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdgraph.internals import pyg
from tdgraph.internals.training import tree_flatten
from tdgraph.nn.masks import Masks, guarded_result
from tdgraph.nn.padding import masking
from tdgraph.training.buffers import Buffers
from tdgraph.training.capture import Recorder
from tdgraph.training.checks import Outcome, Refusal, awakened, copied, difference, host_chance, untouched
from tdgraph.training.job import Job
from tdgraph.training.watch import Watch

AUDIT_EVERY = 500  # calls of one program
_ADVICE = (
    "Look for a mean, a maximum or a count over all nodes, edges or graphs; for another tensor with as many rows as a "
    "padded set; and for a value that reaches loss_fn through the model or the batch, and not as an output."
)
Runner = Callable[[str, Callable[[], Any]], Any]  # runs a named pass, or replays it


def directly(name: str, function: Callable[[], Any]) -> Any:
    return function()


def _own_copy(batch: Any) -> Any:
    """For a pass that must not count, since a model may edit its batch."""
    return batch.clone() if hasattr(batch, "pool") else copy.copy(batch).apply(Tensor.clone)


class OtherRoots(Exception):
    """The loss depends on other outputs or parameters than when the backward pass was captured."""


class Program:
    """The first call checks it and runs it directly, which warms up. With a `recorder`, later calls are replays."""

    def __init__(self, job: Job, buffers: Buffers, recorder: Recorder | None, pools: bool) -> None:
        self.job, self.buffers, self.recorder, self.pools = job, buffers, recorder, pools
        self.call: Any = job.caller(False)
        self.calls = self.replays = 0
        self._recorded: dict[str, tuple[Callable[[], None], Any]] = {}
        self._premises: Any = None
        self._is_loud = False

    def __call__(self, batch: Any, fill: Callable[[], None], premises: Any) -> Any:
        """`fill` puts `batch` into the buffers. A recording holds for as long as its `premises` stay the same."""
        is_due = self.calls % AUDIT_EVERY == 0
        if is_due and (self.recorder is None or self.calls <= AUDIT_EVERY):  # an untrained model may hide a leak
            with self._warming_up():
                self.check(batch, fill)
        self.calls += 1
        if self.recorder is None or premises != self._premises:
            return self._afresh(batch, fill, premises)
        if not self._recorded or is_due:
            if fault := self._audit(batch, fill):
                warnings.warn(
                    f"A replay differs from an eager pass: {fault}. So the step depends on Python state that has "
                    f"changed, and up to {AUDIT_EVERY} earlier steps may have missed that. It is captured anew. Keep "
                    "such a value in a tensor and change it in place, or call step.reset() after a change.",
                    stacklevel=4,
                )
                self.calls, self._premises = 0, None
                return self(batch, fill, premises)
            if not self._recorded:
                return self._afresh(batch, fill, premises)
        fill()
        try:
            result = self.run(batch, self._replay)
        except OtherRoots:
            with untouched(self.job.buffers, (), self.job.device):  # the replayed forward pass has updated them
                return self._afresh(batch, fill, premises)
        self.replays += 1
        return result

    def _afresh(self, batch: Any, fill: Callable[[], None], premises: Any) -> Any:
        self._recorded, self._premises = {}, premises
        with self._warming_up():
            fill()
            result = self.run(batch, directly)
        return result

    def _warming_up(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.recorder is None else self.recorder.warming_up()

    def _replay(self, name: str, function: Callable[[], Any]) -> Any:
        assert self.recorder is not None
        if name not in self._recorded:
            try:
                self._recorded[name] = self.recorder.record(function)
            except RuntimeError as error:
                raise Refusal(f"The model cannot be captured: {error}") from error
        replay, result = self._recorded[name]
        replay()
        return result

    def _audit(self, batch: Any, fill: Callable[[], None]) -> str:
        """How a replay differs from a direct pass with the same random draws. It captures what is not yet."""
        job, outcomes, is_new = self.job, [], not self._recorded
        for runner in (directly, self._replay):
            with untouched(job.buffers, [*job.parameters, *job.update.state()], job.device):
                try:
                    with self._warming_up() if runner is directly else contextlib.nullcontext():
                        fill()
                        outcomes.append(self.outcome(self.run(_own_copy(batch), runner, is_trial=True)))
                except OtherRoots:
                    self._recorded = {}
                    return ""
        fault = difference(outcomes[1], outcomes[0], job.half_type() is not None)
        if fault and is_new:
            raise Refusal(f"The model cannot be captured: a new replay differs from an eager pass, {fault}.")
        return fault

    def check(self, batch: Any, fill: Callable[[], None]) -> None:
        """Raise a `Refusal` unless any padding gives the plain loop's result, and a recorder could capture it."""
        job, has_halves = self.job, any(each.is_floating_point() and each.itemsize < 4 for each in self.buffers.tensors)
        with job.checking(not has_halves), awakened(job.parameters, job.device):
            with untouched(job.buffers, (), job.device):
                own = job.moved(_own_copy(batch))
                with Watch(job.device):
                    result = self.plainly(own)
                expected = self.outcome(result)
            self.compare(batch, fill, expected)

    def compare(self, batch: Any, fill: Callable[[], None], expected: Outcome) -> None:
        for is_loud in (True, False):
            self._compare(batch, fill, expected, is_loud)

    def _compare(self, batch: Any, fill: Callable[[], None], expected: Outcome, is_loud: bool) -> None:
        job, self.watch, own = self.job, Watch(self.job.device), self.job.moved(_own_copy(batch))
        fill()
        with untouched(job.buffers, (), job.device):
            chance, self._is_loud = host_chance(), is_loud
            try:
                with self.watch:
                    result = self.run(own, directly, is_trial=True)
            except Exception as error:
                raise Refusal(
                    f"The model sees the padding, or needs what a padded batch lacks. It raised {error!r}. {_ADVICE}"
                ) from error
            got, obstacle = self.outcome(result), self.watch.obstacle
            if host_chance() != chance:
                obstacle = "it draws from Python's or NumPy's generator. Draw from torch's."
            if replaced := [name for holder, name, each in job.buffers if holder[name] is not each]:
                obstacle = f"it replaces its buffer {replaced[0]!r}. Change that in place."
        if self.recorder is not None and obstacle:
            raise Refusal(f"The model cannot be captured: {obstacle}")
        if fault := difference(got, expected):
            raise Refusal(f"The model sees the padding to {self.buffers}, which changes {fault}. {_ADVICE}")

    def forward(self) -> tuple[list[Any], Any, Masks]:
        """The leaves of the padded output, its structure, and the masks."""
        batch, masks = self.buffers.padded(self.pools)
        masks.is_loud = self.job.is_checking and self._is_loud
        with masking(masks):
            for fields in pyg.mappings(batch).values() if masks.is_loud else ():
                fields.update({name: guarded_result(value) for name, value in fields.items()})
            leaves, structure = tree_flatten(self.job.run(batch, self.call))
        if odd := [each for each in leaves if not isinstance(each, (Tensor, int, float, str, type(None)))]:
            raise TypeError(
                f"The output holds a {type(odd[0]).__name__}, and may hold only tensors, in tuples, lists and dicts"
            )
        return leaves, structure, masks

    def outcome(self, result: Any) -> Outcome:
        return {
            "outputs": copied(tree_flatten(result)[0]),
            "buffers": copied([own[name] for own, name, _ in self.job.buffers]),
        }

    def plainly(self, batch: Any) -> Any:
        """What `run` gives, from the batch as it is."""
        raise NotImplementedError

    def run(self, batch: Any, runner: Runner, is_trial: bool = False) -> Any:
        """A trial leaves out the optimizer's step if no replay holds that."""
        raise NotImplementedError
