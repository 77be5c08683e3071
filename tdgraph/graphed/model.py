"""`capture`."""

from __future__ import annotations

import functools
import types
from typing import Any, TypeVar

import torch

from tdgraph.graphed.replayer import Replayer, check_mode
from tdgraph.internals.torch import calling_module

Model = TypeVar("Model", bound=torch.nn.Module)


class CapturedForward:
    """Takes the place of a model's `forward`. A copy or a pickle of the model gets a fresh one.

    Args:
        plain: the `forward` that the model had as an attribute of its own, if any.
    """

    def __init__(self, model: torch.nn.Module, plain: Any, mode: str, compile: bool) -> None:
        self.model, self.plain, self.mode, self.compile = model, plain, mode, compile

    @functools.cached_property
    def replayer(self) -> Replayer:
        return Replayer(self._call_plainly, {"model": self.model, "forward": self.plain}, self.mode, self.compile)

    @property
    def __wrapped__(self) -> Any:  # for `inspect.signature`
        return self.plain or types.MethodType(type(self.model).forward, self.model)

    def _call_plainly(self, *args: Any, **kwargs: Any) -> Any:
        return (
            type(self.model).forward(self.model, *args, **kwargs) if self.plain is None else self.plain(*args, **kwargs)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_plainly(*args, **kwargs)
        caller = calling_module(1)
        if caller is not self.model and getattr(caller, "forward", None) is self and self.plain is None:
            return type(caller).forward(caller, *args, **kwargs)  # a shallow copy, as DataParallel makes
        if not self.replayer.serves(self.replayer.device((args, kwargs))):
            return self._call_plainly(*args, **kwargs)
        return self.replayer(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "replayer"}

    def explain(self) -> str:
        return self.replayer.explain()


def capture(model: Model, mode: str = "auto", *, compile: bool = False) -> Model:
    """Have the calls of `model` replayed as CUDA graphs, in place. Its results and gradients stay as they are.

    Args:
        model: any module. It is also what is returned.
        mode: "captured" uses CUDA graphs, and "padded" runs the same computation on any device without them. For
            both, a model that cannot be replayed is an error. "auto" is "captured" on CUDA, and the model as it is
            elsewhere, or if it cannot be replayed. "eager" undoes an earlier `capture`.
        compile: pass each graph through `torch.compile` first.

    >>> import torch
    >>> import tdgraph
    >>> model = tdgraph.capture(torch.nn.Linear(4, 2), "padded")
    >>> [list(model(torch.ones(rows, 4)).shape) for rows in (5, 7, 6)]
    [[5, 2], [7, 2], [6, 2]]
    >>> print(tdgraph.nn.explain(model).splitlines()[0])
    Training: 3 calls, 1 of them replays, from 1 recording.
    """
    check_mode(mode)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"capture takes a torch.nn.Module that is not scripted, not a {type(model).__name__}")
    if isinstance(model, torch.nn.DataParallel):
        raise TypeError("A DataParallel cannot be captured. Use DistributedDataParallel.")
    inner = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    plain = vars(inner).pop("forward", None)
    plain = plain.plain if isinstance(plain, CapturedForward) else plain
    if mode != "eager" or plain is not None:
        vars(inner)["forward"] = plain if mode == "eager" else CapturedForward(inner, plain, mode, compile)
    return model
