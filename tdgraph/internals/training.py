"""What `TrainStep` needs of torch's private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten


def walk(roots: list[torch.nn.Module]) -> tuple[list[torch.nn.Module], list[Tensor], list[tuple[Any, str, Tensor]]]:
    """The modules, parameters and buffers within `roots`, perhaps with repeats, in one pass that builds no names.

    A buffer comes with the dict that holds it, and its name there.
    """
    modules, seen = list(roots), set(map(id, roots))
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    parameters: list[Tensor] = [each for module in modules for each in module._parameters.values() if each is not None]
    held = [module._buffers for module in modules if module._buffers]
    return modules, parameters, [(own, name, each) for own in held for name, each in own.items() if each is not None]


def count_hooks(modules: list[torch.nn.Module]) -> int:
    return sum(
        [len(each._forward_hooks) + len(each._forward_pre_hooks) + len(each._backward_hooks) for each in modules]
    )


def has_step_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless it has seen a call of `step`."""
    optimizer._opt_called = True


def argument_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


@contextlib.contextmanager
def capturing_older_nodes() -> Iterator[None]:
    """A kept output ties its parameters' autograd nodes to an earlier stream. torch 2.13 can undo that."""
    with contextlib.ExitStack() as stack:
        if override := getattr(torch.autograd.graph, "set_override_stale_capture_stream", None):
            stack.callback(override, torch._C._override_stale_capture_stream())
            override(True)
        yield
