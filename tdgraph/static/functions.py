"""The calls that Python makes to torch, above autograd: they are logged, and while recording some are replaced."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdgraph.internals import encoder
from tdgraph.internals.symbolic import example
from tdgraph.static.composites import COMPOSITES, opened
from tdgraph.static.errors import CannotReplay, Line, current_line, package_of
from tdgraph.static.graph import as_list
from tdgraph.static.recorder import Recorder

_KEEP_IN_TORCH = "Keep the computation in torch, or move it out of the model's forward."
_REFUSED: dict[Any, tuple[str, str]] = {
    **dict.fromkeys([Tensor.numpy, Tensor.__array__], ("hands a tensor to NumPy", _KEEP_IN_TORCH)),
    **dict.fromkeys([Tensor.data_ptr, Tensor.__dlpack__], ("hands a tensor's memory to other code", _KEEP_IN_TORCH)),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward], ("calls `backward`", "Use `torch.autograd.grad`.")),
    Tensor.data.__set__: ("assigns to `.data`", "Write in place, by `tensor.copy_(value)` under `torch.no_grad()`."),  # type: ignore[attr-defined]
    Tensor.grad.__get__: ("reads `.grad`", "Pass what it needs of the gradient as an input."),  # type: ignore[union-attr]
    Tensor.retain_grad: ("calls `retain_grad`", "Take that gradient by `torch.autograd.grad` within the forward."),
    **dict.fromkeys([Tensor.__repr__, Tensor.__format__], ("prints a tensor", "Return it, and print it outside.")),
}


class Call(NamedTuple):
    name: str
    arguments: list[Any]  # flat, with each tensor as its type and its sizes
    line: Line


def _flat(argument: Any) -> list[Any]:
    if isinstance(argument, Tensor):
        return [argument.dtype, *(() if argument.is_nested else map(example, argument.shape))]
    if isinstance(argument, slice):
        return _flat([argument.start, argument.stop, argument.step])
    if isinstance(argument, (list, tuple)):
        return [leaf for part in argument for leaf in _flat(part)]
    argument = example(argument)
    return [argument if isinstance(argument, (int, float, str, torch.dtype)) else type(argument).__name__]


def _is_model_code() -> bool:
    """tdgraph's own functions take other paths for fake tensors, and so does torch within them. Those do not count."""
    frame: Any = sys._getframe(2)
    while frame.f_back is not None and (
        package_of(frame) in ("torch", "tensordict", "triton") or frame.f_globals is globals()
    ):
        if frame.f_globals.get("__name__", "").startswith("torch._subclasses"):
            return False
        frame = frame.f_back
    return package_of(frame) != "tdgraph"


class CallLog(TorchFunctionMode):
    """Lists the calls that give or change a tensor. Two runs with equal lists took the same path through Python."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is encoder.IS_LEFT_ALIGNED:
            return encoder.answer_as_nested(*args)
        result = self.run(function, args, kwargs)
        name = getattr(function, "__name__", "")
        has_effect = name == "__setitem__" or any(isinstance(part, Tensor) for part in as_list(result))
        if has_effect and name != "new" and _is_model_code():  # a fake tensor has a `new` of its own
            self.calls.append(Call(name, _flat([args, list(kwargs.values())]), current_line()))
        return result

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


def first_difference(first: Sequence[Call], second: Sequence[Call], compares_numbers: bool) -> Call | None:
    def agree(a: Any, b: Any) -> bool:
        if isinstance(a, (int, float)) and isinstance(b, (int, float)) and not compares_numbers:
            return True
        if isinstance(a, float) and isinstance(b, float):  # one that was read from a tensor may be rounded otherwise
            return math.isclose(a, b, rel_tol=1e-4) or (a != a and b != b)
        return bool(a == b)

    for one, other in zip(first, second):
        if one.name != other.name or len(one.arguments) != len(other.arguments):
            return other
        if not all(map(agree, one.arguments, other.arguments)):
            return other
    return None if len(first) == len(second) else max(first, second, key=len)[min(len(first), len(second))]


class Faking(CallLog):
    """Gives torch a fake tensor for each real one, so that autograd never touches a parameter or runs its hooks.

    Args:
        takes_derivatives: the code calls `torch.autograd.grad`, so that second derivatives may be needed.
    """

    def __init__(self, recorder: Recorder, takes_derivatives: bool) -> None:
        super().__init__()
        self.recorder, self.takes_derivatives = recorder, takes_derivatives

    def _faked(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._faked, argument))
        return self.recorder.faked(argument)

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if function in _REFUSED:
                raise CannotReplay(*_REFUSED[function])
            fakes, named = self._faked(args), {name: self._faked(argument) for name, argument in kwargs.items()}
        except CannotReplay as error:
            error.line = current_line()
            self.recorder.failure = self.recorder.failure or error
            raise
        if function is F.multi_head_attention_forward:  # to see the attention within
            count = len(self.calls)
            with self:
                result = opened(function)(*fakes, **named)
            del self.calls[count:]
            return result
        composite = COMPOSITES.get(function)
        result = NotImplemented if composite is None else composite(self.takes_derivatives, *fakes, **named)
        result = function(*fakes, **named) if result is NotImplemented else result
        return self.recorder.original(result)  # `self.count += 1` must keep its tensor
