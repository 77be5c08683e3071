"""A replayed forward pass in autograd's graph, with its replayed backward pass behind it.

A node that returned None for a parameter would still run that parameter's hooks. So each output has a node of its
own, which leads only to the leaves that the output depends on. It keeps the output's gradient, and the nodes of the
leaves then run the backward pass for all gradients that have come.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.graphed.python_state import PythonState
from tdgraph.graphed.runner import Runner, Used, copies, corner
from tdgraph.internals import dispatch
from tdgraph.internals.torch import bare_apply, is_batched, version
from tdgraph.static.backward import Derivative

SECOND_DERIVATIVE = "a second derivative of its outputs is taken outside its forward"


class NeedsPlainCall(RuntimeError):
    """The backward pass of a replay was asked for something that only the plain call's can give."""


class Memory:
    """The runners of a model share their memory, so only the latest forward pass has its saved tensors there."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._owner: Callable[[], Pending | None] = lambda: None

    def claim(self, owner: Pending | None = None) -> None:
        """Call this before a runner runs. A backward pass that is still to come gets copies of its tensors."""
        if (before := self._owner()) is not None and before is not owner and before.saved and not before.is_moved:
            before.saved, before.is_moved = [tensor.clone() for tensor in before.saved], True
        self._owner = (lambda: None) if owner is None else weakref.ref(owner)


class Plan:
    """The shape of the autograd graph: the leaves in groups, by the outputs that reach them."""

    def __init__(self, derivatives: Sequence[Derivative | None]) -> None:
        self.derivatives = {at: found for at, found in enumerate(derivatives) if found is not None}
        groups: dict[frozenset[int], list[int]] = {}
        for leaf in sorted({leaf for found in self.derivatives.values() for leaf in found.leaves}):
            groups.setdefault(
                frozenset(at for at, found in self.derivatives.items() if leaf in found.leaves), []
            ).append(leaf)
        self.groups = list(groups.values())
        self.order = sorted(self.derivatives, key=lambda at: len(self.derivatives[at].sources))
        self.reached = {at: [group for group, outputs in enumerate(groups) if at in outputs] for at in self.derivatives}
        self.open = frozenset(at for at, found in self.derivatives.items() if found.leaves and not found.error)


class Pending:
    """The backward pass of one replay.

    Args:
        watched: the captured tensors that it reads.
        states: the Python values that it reads.
        give_up: takes the reason for which later calls must be plain.
    """

    def __init__(
        self, plan: Plan, runner: Runner, memory: Memory, saved: list[Tensor], watched: list[Tensor],
        states: Sequence[PythonState], give_up: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.plan, self.runner, self.memory, self.saved, self.is_moved = plan, runner, memory, saved, False
        self._watched, self._versions, self._give_up = watched, list(map(version, watched)), give_up
        self._open, self._states = plan.open, states
        self._tangents: dict[int, dict[int, Tensor]] = {}  # by backward pass, and by output
        self._shares: dict[tuple[int, int], list[Tensor]] = {}  # likewise
        self._gradients: dict[tuple[int, Used], dict[int, Tensor]] = {}

    def attach(self, outputs: list[Tensor], leaves: Sequence[Tensor]) -> None:
        """Put the outputs that need a gradient into autograd's graph, in place."""
        plan, self._likes = self.plan, leaves
        self._token = torch.empty(0, device=self.runner.program.recording.device)
        tokens = [_leaves(self, group, *[leaves[at] for at in group]) for group in plan.groups]
        for at in plan.order:
            reached = [tokens[group] for group in plan.reached[at]] or [self._token.detach().requires_grad_()]
            sources = [outputs[other] for other in plan.derivatives[at].sources]
            outputs[at] = _output(self, at, [outputs[at], sources], *reached, *sources)

    def keep(self, at: int, gradient: Tensor, sources: list[Tensor]) -> list[Tensor | None]:
        """Takes an output's gradient. Returns what autograd passes on to the outputs that it is computed from.

        The backward pass covers those paths by itself. So they get their share only if the user may see their
        gradient, and that share is taken out again when it arrives.
        """
        if torch.is_grad_enabled():
            self._refuse(SECOND_DERIVATIVE)
        if dispatch.is_running_other_tracer() or is_batched(gradient):
            self._refuse("its backward pass is vectorized")
        found = self.plan.derivatives[at]
        if found.error or (found.leaves and at not in self._open):
            raise RuntimeError(
                found.error or "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        if not found.leaves:
            return []
        if (number := dispatch.backward_pass_number()) not in self._tangents:
            retains = dispatch.retains_graph()
            dispatch.after_backward_pass(lambda: self._finish(number, retains))
        for share in self._shares.pop((number, at), ()):
            gradient = gradient - share
        self._tangents.setdefault(number, {})[at] = gradient
        if not sources or (dispatch.is_full_backward() and not any(map(dispatch.count_gradient_hooks, sources))):
            return [None] * len(sources)
        with self._running():
            padded = self.runner.inner_gradients(at, gradient, self.saved)
            shares = {
                other: corner(padded[other], like.shape).to(like.device, copy=True)
                for other, like in zip(found.sources, sources)
                if other in padded
            }
        for other, share in shares.items():
            self._shares.setdefault((number, other), []).append(share)
        return list(map(shares.get, found.sources))

    def _refuse(self, reason: str) -> None:
        self._give_up(reason)
        raise NeedsPlainCall(f"This call of the model was replayed, but {reason}. Later calls will be plain.")

    def gradients(self, group: list[int]) -> list[Tensor | None]:
        number = dispatch.backward_pass_number()
        if not (tangents := self._tangents.get(number)):
            return [None] * len(group)
        used = tuple(sorted(tangents))
        if (number, used) not in self._gradients:
            self._gradients[number, used] = self._run(used, [tangents[at] for at in used])
        found = self._gradients[number, used]
        return [found.pop(leaf, None) for leaf in group]  # autograd copies a gradient that anything else holds

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if list(map(version, self._watched)) != self._versions:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation: a "
                "parameter or a buffer of the model, between its forward and its backward pass."
            )
        for state in self._states:
            if not state.holds():
                self._refuse(f"`{state.change()}` changes between its forward and its backward pass")
        with self.memory.lock, dispatch.without_autocast():
            self.memory.claim(self)
            yield

    def _run(self, used: Used, tangents: list[Tensor]) -> dict[int, Tensor]:
        with self._running():
            padded = self.runner.backward(used, tangents, self.saved, self.is_moved)
            likes = [self._likes[leaf] for leaf in padded]
            real = copies(
                [
                    part if part.shape == like.shape else corner(part, like.shape)
                    for part, like in zip(padded.values(), likes)
                ]
            )
        return {
            leaf: part if part.device == like.device else part.to(like.device)
            for leaf, part, like in zip(padded, real, likes)
        }

    def _finish(self, number: int, retains: bool) -> None:
        used = self._tangents.pop(number)
        self._gradients = {key: found for key, found in self._gradients.items() if key[0] != number}
        self._shares = {key: found for key, found in self._shares.items() if key[0] != number}
        if not retains:
            self._open = self._open.difference(*[self.plan.derivatives[at].spends for at in used])
        if not self._open:
            self.saved = []


class _Leaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending, group: list[int], *leaves: Tensor) -> Tensor:
        ctx.pending, ctx.group = pending, group
        return pending._token.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *ctx.pending.gradients(ctx.group)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending, at: int, parts: list[Any], *inputs: Tensor) -> Tensor:
        ctx.pending, ctx.at, ctx.sources, ctx.tokens = pending, at, parts[1], len(inputs) - len(parts[1])
        ctx.set_materialize_grads(False)
        return parts[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        shares = [None] * len(ctx.sources) if gradient is None else ctx.pending.keep(ctx.at, gradient, ctx.sources)
        return None, None, None, *[ctx.pending._token] * ctx.tokens, *shares


_leaves, _output = bare_apply(_Leaves), bare_apply(_Output)
