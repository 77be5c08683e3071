"""The two kinds of program: a prediction, and a step of training."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals.training import tree_unflatten
from tdgraph.nn.masks import Masks
from tdgraph.nn.padding import masking
from tdgraph.packed.keys import GRAPH
from tdgraph.training.checks import Outcome, Refusal, copied
from tdgraph.training.program import OtherRoots, Program, Runner, directly


class Prediction(Program):
    def plainly(self, batch: Any) -> Any:
        return self.job.plain_output(batch, None)

    def run(self, batch: Any, runner: Runner, is_trial: bool = False) -> Any:
        leaves, structure = runner("forward", self._detached)
        return tree_unflatten(copied([self.buffers.real(each) for each in leaves]), structure)

    def _detached(self) -> tuple[list[Any], Any]:
        with torch.set_grad_enabled(self.job.needs_grad):
            leaves, structure, _ = self.forward()
        return [each.detach() if isinstance(each, Tensor) else each for each in leaves], structure


class Training(Program):
    """It is one pass if the loss has fixed shapes. Otherwise the loss runs directly, between two passes.

    Attributes:
        is_whole: it is one pass. That needs a full batch, and a loss that reads only the graphs' own rows.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_whole = False
        self._seeds: dict[bool, dict[int, Tensor]] = {}  # what the backward pass starts from: when direct, and when not

    def compare(self, batch: Any, fill: Callable[[], None], expected: Outcome) -> None:
        fill()
        self.is_whole = self.buffers.counts[GRAPH] + 1 == self.buffers.size[GRAPH]
        if self.is_whole:
            with contextlib.suppress(Refusal), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyG's, if the loss asks for the nodes
                return super().compare(batch, fill, expected)
        self.is_whole = False
        super().compare(batch, fill, expected)

    def outcome(self, result: Any) -> Outcome:
        gradients = copied([each.grad for each in self.job.parameters])
        own = {"outputs": self.job.seen, "losses": copied([result]), "gradients": gradients}
        return super().outcome(()) | own

    def plainly(self, batch: Any) -> Tensor:
        self._set_gradients()
        loss = self.job.loss(self.job.run(batch, None), batch)
        loss.backward()
        return loss.detach()

    def run(self, batch: Any, runner: Runner, is_trial: bool = False) -> Tensor:
        if self.is_whole:
            loss, gradients = runner("step", self._whole)
        else:
            loss, gradients = self._in_parts(batch, runner)
        self._set_gradients(gradients)
        if not (is_trial or self.job.update.is_inside):
            self.job.update.optimizer.step()
        return loss.clone()

    def _set_gradients(self, gradients: list[Any] | None = None) -> None:
        for at, each in enumerate(self.job.parameters):
            each.grad = None if gradients is None else gradients[at]

    def _whole(self) -> tuple[Tensor, list[Any]]:
        leaves, structure, masks = self.forward()
        if not all(
            self.buffers.follows_graphs(len(each)) for each in leaves if isinstance(each, Tensor) and each.dim()
        ):
            raise ValueError("The number of real rows varies")
        out = tree_unflatten([self.buffers.real(each) for each in leaves], structure)
        loss = self.job.loss(out, self.buffers.graph_fields())
        return loss.detach(), self._backward([loss], None, masks)

    def _backward(self, roots: list[Tensor], seeds: list[Tensor] | None, masks: Masks) -> list[Any]:
        self._set_gradients()
        with masking(masks):  # a checkpointed part runs forward again
            torch.autograd.backward(roots, seeds)
        if not self.job.is_checking:
            self.job.update.clip()
            self.job.update.step_inside(self.job.device)
        return [each.grad for each in self.job.parameters]

    def _in_parts(self, batch: Any, runner: Runner) -> tuple[Tensor, list[Any]]:
        pending: list[Any] = []  # the forward pass that autograd knows of, if it was no replay

        def first() -> tuple[list[Any], Any]:
            leaves, structure, masks = self.forward()
            pending[:] = [*leaves, *self.job.parameters], masks
            return [
                each.detach().requires_grad_(each.requires_grad) if isinstance(each, Tensor) else each
                for each in leaves
            ], structure

        leaves, structure = runner("forward", first)
        obstacle = self.watch.obstacle
        loss, found = self._loss_between(leaves, structure, batch)
        if self.job.is_checking and self.recorder is not None:
            try:
                self._loss_between(leaves, structure, batch)  # as after a replay
            except RuntimeError:
                obstacle = "loss_fn reads a tensor that the forward pass has stored. Return it as an output."
        self.watch.obstacle = obstacle  # the loss is not captured
        if pending:
            self._seeds[runner is directly] = {at: each.clone() for at, each in found.items()}
        seeds = self._seeds[runner is directly]
        if seeds.keys() != found.keys():
            raise OtherRoots
        for at, each in found.items():
            seeds[at].copy_(each)
        return loss, runner(
            "backward", lambda: self._backward([pending[0][at] for at in seeds], list(seeds.values()), pending[1])
        )

    def _loss_between(self, leaves: list[Any], structure: Any, batch: Any) -> tuple[Tensor, dict[int, Tensor]]:
        """The loss, and its gradients by the place of each leaf or parameter that it reads."""
        inputs = {
            at: each for at, each in enumerate([*leaves, *self.job.parameters]) if getattr(each, "requires_grad", False)
        }
        real = [self.buffers.real(each).clone() if isinstance(each, Tensor) else each for each in leaves]
        loss = self.job.loss(tree_unflatten(real, structure), self.job.moved(batch))
        found = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
        return loss.detach(), {at: each for at, each in zip(inputs, found) if each is not None}
