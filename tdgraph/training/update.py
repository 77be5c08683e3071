"""The optimizer's step in two launches for each group, with little Python around them."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals import training
from tdgraph.ops.derived import mark_written

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_GRAD, _LAYOUT = operator.attrgetter("grad"), operator.attrgetter("dtype", "device", "layout")
_SPECIAL = ("differentiable", "capturable", "fused", "amsgrad")


def zero_grad(optimizer: torch.optim.Optimizer) -> None:
    if type(optimizer) not in _FUSED or "zero_grad" in vars(optimizer):
        return optimizer.zero_grad()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, by torch's fused kernels where they are sure to agree with it.

    Nothing is kept between calls, and the state stays as torch's own step leaves it, with its counts on the host. A
    CUDA graph would save no launch here, and would freeze the settings.
    """
    is_stock = type(optimizer) in _FUSED and not training.has_own_step(optimizer)
    updates = [_prepare(optimizer, group) for group in optimizer.param_groups] if is_stock else [None]
    if None in updates:
        optimizer.step()
        return
    training.mark_stepped(optimizer)
    with torch.no_grad():
        for group, update in zip(optimizer.param_groups, updates):
            if update:
                (_sgd if type(optimizer) is torch.optim.SGD else _adam)(group, *update)
                mark_written(update[0])


def _prepare(optimizer: Any, group: dict[str, Any]) -> list[list[Tensor]] | None:
    """The parameters that have gradients, those, and each kind of state; or None if a fused kernel cannot take them."""
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not parameters:
        return []
    if any(map(group.get, _SPECIAL)) or any(
        isinstance(number, Tensor) for number in (*group.values(), *group.get("betas", ()))
    ):
        return None
    is_sgd = type(optimizer) is torch.optim.SGD
    names = ("exp_avg", "exp_avg_sq", "step") if not is_sgd else ("momentum_buffer",) * bool(group["momentum"])
    states = list(map(optimizer.state.get, parameters))
    try:
        lists = [parameters, list(map(_GRAD, parameters)), *([state[name] for state in states] for name in names)]
        tensors = [tensor for tensors in lists[:4] for tensor in tensors]
        ((dtype, device, layout),) = set(map(_LAYOUT, tensors))
    except (TypeError, KeyError, AttributeError, ValueError):  # the first step, or tensors of several kinds
        return None
    is_known = dtype in (torch.float32, torch.float64) and device.type in ("cpu", "cuda") and layout is torch.strided
    if not (is_known and all(map(Tensor.is_contiguous, tensors))) or set(map(type, parameters)) != {torch.nn.Parameter}:
        return None
    return lists if len(set(map(id, parameters))) == len(parameters) and (is_sgd or lists[4][0].is_cpu) else None


def _sgd(group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor], *momenta: list[Tensor]) -> None:
    settings = {name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    training.fused_sgd(parameters, gradients, momenta[0] if momenta else [], **settings, is_first_step=False)


def _adam(
    group: dict[str, Any], parameters: list[Tensor], gradients: list[Tensor], means: list[Tensor],
    squares: list[Tensor], steps: list[Tensor],
) -> None:  # fmt: skip
    counts = [count.item() + 1 for count in steps]
    on_device = {count: parameters[0].new_full((), count, dtype=torch.float32) for count in set(counts)}
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    update = training.fused_adamw if group["decoupled_weight_decay"] else training.fused_adam
    beta1, beta2 = group["betas"]
    update(
        parameters,
        gradients,
        means,
        squares,
        [],
        list(map(on_device.get, counts)),
        beta1=beta1,
        beta2=beta2,
        **settings,
    )  # type: ignore[arg-type]
    training.add_to_all(steps, [steps[0].new_ones(())] * len(steps))
