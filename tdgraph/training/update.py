"""Clipping and the optimizer's step, in a form that a CUDA graph can replay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals.training import has_step_hooks, mark_stepped

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_MOST_CHANGES = 3


class Update:
    """A replay reads each learning rate from a tensor. Any other setting is a constant of the graph.

    So an optimizer whose other settings keep changing, as under `OneCycleLR`, steps after the replay. So does any
    optimizer but torch's SGD, Adam and AdamW.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.is_inside, self._changes = False, 0
        self._settings: Any = None
        self._has_moved_steps = False
        self._rates: dict[tuple[int, torch.device], tuple[Tensor, Any]] = {}  # and the value that each has

    def parameters(self) -> list[Tensor]:
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def state(self) -> list[Tensor]:
        return [each for own in self.optimizer.state.values() for each in own.values() if isinstance(each, Tensor)]

    def prepare(self, device: torch.device) -> Any:
        """Call this before each step. It returns what must stay the same for a replay to hold."""
        groups, parameters = self.optimizer.param_groups, self.parameters()
        settings = [
            repr([item for item in group.items() if item[0] not in ("params", "lr", "param_names")]) for group in groups
        ]
        self._changes += self._settings is not None and settings != self._settings and self.is_inside
        self._settings = settings
        self.is_inside = (
            type(self.optimizer) in _FUSED
            and device.type in ("cpu", "cuda")
            and self._changes < _MOST_CHANGES
            and not (has_step_hooks(self.optimizer) or any(group["differentiable"] for group in groups))
            and all(each.dtype in (torch.float32, torch.float64) and each.device == device for each in parameters)
        )
        members = [list(map(id, group["params"])) for group in groups], list(map(Tensor.data_ptr, parameters))
        if not self.is_inside:
            self.release()
            return members
        for at, group in enumerate(groups):
            dtype = torch.float32 if device.type == "cuda" else torch.float64  # as the fused kernels read it
            rate, before = self._rates.get((at, device)) or (torch.zeros((), dtype=dtype, device=device), None)
            if isinstance(group["lr"], Tensor) or isinstance(before, Tensor) or group["lr"] != before:
                self._rates[at, device] = rate.fill_(group["lr"]), group["lr"]
        for own in self.optimizer.state.values():
            if isinstance(step := own.get("step"), Tensor) and (step.device != device or step.dtype != torch.float32):
                own["step"], self._has_moved_steps = step.to(device, torch.float32), True
        mark_stepped(self.optimizer)
        return members, settings, list(map(Tensor.data_ptr, self.state()))

    def release(self) -> None:
        """The ordinary step reads its counts on the host, so they go back there."""
        for group in self.optimizer.param_groups if self._has_moved_steps else ():
            for own in map(self.optimizer.state.get, group["params"]):
                if own and "step" in own and not (group.get("fused") or group.get("capturable")):
                    own["step"] = own["step"].cpu()
        self._has_moved_steps = False

    def clip(self) -> None:
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm)

    def step_inside(self, device: torch.device) -> None:
        """A step that must first make its state is the ordinary one. A program is captured only after that."""
        if not self.is_inside:
            return
        is_ready = all(
            each.grad is None
            or (not each.grad.is_sparse and (self.optimizer.state.get(each) or group.get("momentum") == 0))
            for group in self.optimizer.param_groups
            for each in group["params"]
        )
        with self._fused(device) if is_ready else contextlib.nullcontext():
            self.optimizer.step()

    @contextlib.contextmanager
    def _fused(self, device: torch.device) -> Iterator[None]:
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        with contextlib.ExitStack() as stack:
            for at, group in enumerate(self.optimizer.param_groups):
                changed = {
                    "lr": self._rates[at, device][0],
                    "fused": True,
                    "foreach": False,
                    "capturable": is_capturing,
                }
                stack.callback(group.update, {name: group[name] for name in changed if name in group})
                group.update({name: value for name, value in changed.items() if name in group})
            yield
