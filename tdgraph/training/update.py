"""The optimizer's step in two launches for each group, with little Python around them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals import training
from tdgraph.ops.derived import mark_written

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_GRAD, _DTYPE, _IS_SPARSE = map(operator.attrgetter, ("grad", "dtype", "is_sparse"))
_SPECIAL = ("differentiable", "capturable", "fused", "amsgrad")


class Update:
    """`zero_grad` and `step` of an optimizer, by torch's fused kernels where they are sure to agree with its own.

    Settings are read at each step, and the state stays as torch's step leaves it, with its counts on the host. A CUDA
    graph would save no launch here, and would freeze the settings.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        # For each group: the tensor that its counts are views of, and those. It holds while the state has these views.
        self._counts: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}

    def zero_grad(self) -> None:
        if type(self.optimizer) not in _FUSED or "zero_grad" in vars(self.optimizer):
            return self.optimizer.zero_grad()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        optimizer = self.optimizer
        is_stock = type(optimizer) in _FUSED and not training.has_own_step(optimizer)
        updates = list(map(self._tensors, optimizer.param_groups)) if is_stock else [None]
        if None in updates:
            optimizer.step()
            return
        training.mark_stepped(optimizer)
        with torch.no_grad():
            for at, (group, update) in enumerate(zip(optimizer.param_groups, updates)):
                if update:
                    _sgd(group, *update) if type(optimizer) is torch.optim.SGD else self._adam(at, group, *update)
                    mark_written(update[0])

    def _tensors(self, group: dict[str, Any]) -> list[Any] | None:
        """The parameters that have gradients, those, their states, and each moment. None if no kernel takes them."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return []
        if any(map(group.get, _SPECIAL)) or Tensor in map(type, (*group.values(), *group.get("betas", ()))):
            return None
        names = ("exp_avg", "exp_avg_sq") if "betas" in group else ("momentum_buffer",) * bool(group["momentum"])
        gradients = list(map(_GRAD, parameters))
        states: list[Any] = list(map(self.optimizer.state.get, parameters))
        try:
            moments = [list(map(operator.itemgetter(name), states)) for name in names]
            tensors = list(itertools.chain(parameters, gradients, *moments))
            (dtype,), (_,) = set(map(_DTYPE, tensors)), set(map(Tensor.get_device, tensors))
            is_dense = all(map(Tensor.is_contiguous, tensors)) and not any(map(_IS_SPARSE, gradients))
        except (TypeError, KeyError, AttributeError, ValueError, RuntimeError):  # the first step, or several kinds
            return None
        is_known = dtype in (torch.float32, torch.float64) and (parameters[0].is_cuda or parameters[0].is_cpu)
        is_plain = set(map(type, parameters)) == {torch.nn.Parameter} and len(set(map(id, parameters))) == len(states)
        return [parameters, gradients, states, *moments] if is_dense and is_known and is_plain else None

    def _adam(
        self, at: int, group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor], states: list[Any],
        means: list[Tensor], squares: list[Tensor],
    ) -> None:  # fmt: skip
        steps, (counts, views) = [state["step"] for state in states], self._counts.get(at, (torch.empty(0), ()))
        if len(steps) != len(views) or not all(map(operator.is_, steps, views)):
            counts = torch.stack(steps).cpu()
            self._counts[at] = counts, (views := [view.detach() for view in counts])
            for state, view in zip(states, views):
                state["step"] = view
        following = counts.add_(1).tolist()
        on_device = {count: parameters[0].new_full((), count, dtype=torch.float32) for count in set(following)}
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
        settings["beta1"], settings["beta2"] = group["betas"]
        update = training.fused_adamw if group["decoupled_weight_decay"] else training.fused_adam
        update(parameters, gradients, means, squares, [], [on_device[count] for count in following], **settings)


def _sgd(group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor], _: Any, *momenta: Any) -> None:
    settings = {name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    training.fused_sgd(parameters, gradients, momenta[0] if momenta else [], **settings, is_first_step=False)
