"""The user's model, loss and optimizer, and the plain loop on them."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch

from tdgraph.batch import GraphBatch
from tdgraph.internals import pyg
from tdgraph.internals.training import count_hooks, tree_flatten, walk
from tdgraph.training.checks import copied
from tdgraph.training.update import Update


def _call(forward: Any, model: Any, batch: Any) -> Any:
    return model(batch) if forward is None else forward(model, batch)


class Job:
    """`look` takes stock of the model, and the other attributes that describe it are as of its last call."""

    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[[Any, Any], Tensor], update: Update, forward: Any,
        autocast: torch.dtype | None, compile: bool,
    ) -> None:  # fmt: skip
        self.model, self.loss_fn, self.update, self.forward = model, loss_fn, update, forward
        self.autocast, self.compiles = autocast, compile
        self.roots = [model, *([loss_fn] if isinstance(loss_fn, torch.nn.Module) else [])]
        self.plain_call = self.caller(None)
        self.is_checking = self._is_exact = False
        self.seen: list[Any] = []  # the outputs that the loss got last, in a check
        self.needs_grad = False  # even to predict, as for forces

    @property
    def device(self) -> torch.device:
        return self.update.optimizer.param_groups[0]["params"][0].device

    def look(self) -> None:
        self.modules, own, self.buffers = walk(self.roots)
        self.parameters = list({id(each): each for each in (*own, *self.update.parameters())}.values())
        self.members = (
            list(map(id, (*self.modules, *self.parameters))),
            list(map(type, self.modules)),
            count_hooks(self.modules),
        )
        self.modes = (
            tuple([each.training for each in self.modules]),
            tuple([each.requires_grad for each in self.parameters]),
        )

    def addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, [*self.parameters, *(each for _, _, each in self.buffers)]))

    def caller(self, dynamic: bool | None) -> Callable[[Any, Any, Any], Any]:
        """`_call`. torch.compile limits the compilations of each code object, so each caller gets its own."""
        if not self.compiles:
            return _call
        return torch.compile(types.FunctionType(_call.__code__.replace(), globals()), dynamic=dynamic)

    def run(self, batch: Any, call: Any) -> Any:
        """The model's output. A check compiles nothing."""
        with self._casting():
            return (_call if self.is_checking else call)(self.forward, self.model, batch)

    def loss(self, out: Any, batch: Any) -> Tensor:
        with self._casting():
            self.seen = copied(tree_flatten(out)[0]) if self.is_checking else []
            loss = self.loss_fn(out, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"loss_fn must return a tensor of one value, and gave {found}")
        return loss

    def half_type(self) -> torch.dtype | None:
        """That of autocast, which may also be the caller's own."""
        kind = self.device.type
        return self.autocast or (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)

    def _casting(self) -> contextlib.AbstractContextManager[Any]:
        if (dtype := self.half_type()) is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, dtype, not self._is_exact, cache_enabled=False)  # a replay casts again

    @contextlib.contextmanager
    def checking(self, is_exact: bool) -> Iterator[None]:
        """For passes that update nothing. If `is_exact`, autocast is off, so that a small difference shows."""
        self.is_checking, self._is_exact = True, is_exact
        try:
            yield
        finally:
            self.is_checking = self._is_exact = False

    def moved(self, batch: Any) -> Any:
        """`batch` on the model's device. The caller's stays where it is."""
        device = self.device
        if isinstance(batch, GraphBatch):
            return batch if batch.device == device else batch.to(device)
        if isinstance(batch, Batch):
            values = (each for fields in pyg.mappings(batch).values() for each in fields.values())
            if any(isinstance(each, Tensor) and each.device != device for each in values):
                return copy.copy(batch).to(device, non_blocking=device.type == "cuda")
        return batch

    def plain_step(self, batch: Any) -> Tensor:
        batch = self.moved(batch)
        self.update.optimizer.zero_grad()
        loss = self.loss(self.run(batch, self.plain_call), batch)
        loss.backward()
        self.update.clip()
        self.update.optimizer.step()
        return loss.detach()

    def plain_output(self, batch: Any, call: Any) -> Any:
        """With no gradients, unless the model turns out to take one itself."""
        try:
            with torch.set_grad_enabled(self.needs_grad):
                return self.run(self.moved(batch), call)
        except RuntimeError as error:
            if self.needs_grad or "does not require grad" not in str(error):
                raise
        self.needs_grad = True
        return self.plain_output(batch, call)
