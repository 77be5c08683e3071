"""Keeps sizes symbolic through `int(t)`, `len(t)`, `max(a, b)` and `math.sqrt(n)`, which would fix them for good.

While a model is recorded, its functions run a copy of their code in which those calls go to the functions here. On
anything but a recording's values these do what the builtins do, so other threads notice nothing. Other uses of the
names, as in `dtype=int`, are left alone. Code that is missed only fixes a size, which a guard then checks.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import gc
import math
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch_geometric.data import Batch

from tdgraph.graphed.executed import Executed, nested_code, thread
from tdgraph.graphed.graph_batch import GraphBatchView, SegmentsView
from tdgraph.internals.dispatch import FakeTensor
from tdgraph.internals.symbolic import SYMBOLIC, example

_PREFIX = "<tdgraph> "  # no identifier begins so
_OURS = (
    "tdgraph.ops.",
    "tdgraph.nn.",
    "tdgraph.scatter",
    "tdgraph.neighbors",
    "tdgraph.compat.",
)  # other paths run there
_HAS_CALL_FLAG = sys.version_info >= (3, 11)  # the lowest bit of LOAD_GLOBAL's argument says that a call follows


def _is_recorded(value: Any) -> bool:
    return isinstance(value, (*SYMBOLIC, torch.Tensor)) and thread.observer is not None


def _conversion(plain: type, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not _is_recorded(args[0]):
            return plain(*args, **kwargs)
        number = args[0].item() if isinstance(args[0], torch.Tensor) else args[0]
        return symbolic(number) if isinstance(number, (torch.SymInt, torch.SymFloat)) else plain(number)

    return convert


def _len(sized: Any) -> Any:
    if isinstance(sized, FakeTensor) and sized.dim():
        return sized.shape[0]
    return sized.__len__() if isinstance(sized, (Batch, GraphBatchView, SegmentsView)) else len(sized)


def _extreme(plain: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        numbers = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
        kinds = {type(example(number)) for number in numbers}
        if kwargs or kinds not in ({int}, {float}) or not any(map(_is_recorded, numbers)):
            return plain(*args, **kwargs)
        return functools.reduce(symbolic, numbers)

    return choose


def _lookup(plain: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(owner: Any, name: str, *default: Any) -> Any:
        if thread.observer is not None:
            thread.observer.looked_up.add(name)
        return plain(owner, name, *default)

    return look_up


def _sqrt(number: Any) -> Any:
    return torch.sym_sqrt(number) if isinstance(number, SYMBOLIC) and number >= 0 else math.sqrt(number)  # type: ignore[operator]


_STAND_INS: dict[str, Any] = {
    "int": _conversion(int, torch.sym_int),
    "float": _conversion(float, torch.sym_float),
    "len": _len,
    "max": _extreme(max, torch.sym_max),
    "min": _extreme(min, torch.sym_min),
    "isinstance": lambda value, kinds: isinstance(value, kinds) or isinstance(example(value), kinds),
    "type": lambda *args: type(*map(example, args)),
    "getattr": _lookup(getattr),
    "hasattr": _lookup(hasattr),
    "math": SimpleNamespace(**{**vars(math), "sqrt": _sqrt}),
    "sqrt": _sqrt,
}


def _is_called(steps: list[dis.Instruction], at: int) -> bool:
    """Whether the global that `steps[at]` loads is called at once."""
    if _HAS_CALL_FLAG:
        return bool(steps[at].arg & 1) and steps[at + 1].opname != "LOAD_ATTR"  # type: ignore[operator]
    depth = 1
    for step in steps[at + 1 :]:
        if step.opname == "CALL_FUNCTION" and step.arg == depth - 1:
            return True
        change = dis.stack_effect(step.opcode, step.arg)
        is_push = step.opname.startswith("LOAD") and step.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        if step.opcode in (*dis.hasjabs, *dis.hasjrel) or (not is_push and min(depth, depth + change) <= 1):
            break
        depth += change
    return False


@functools.lru_cache(maxsize=1024)
def _rewritten(code: CodeType, names: frozenset[str], place: Any) -> CodeType:
    """`code` with the stand-ins for `names`. Equal code objects may come from different files, hence `place`."""
    raw, table, steps = bytearray(code.co_code), list(code.co_names), list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.opname != "LOAD_GLOBAL" or step.argval not in names or step.arg > 0xFF:  # type: ignore[operator]
            continue
        if step.argval == "math" or _is_called(steps, at):
            table += [] if _PREFIX + step.argval in table else [_PREFIX + step.argval]
            argument = table.index(_PREFIX + step.argval)
            argument = argument << 1 | step.arg & 1 if _HAS_CALL_FLAG else argument  # type: ignore[operator]
            raw[step.offset + 1] = argument if argument <= 0xFF else step.arg  # type: ignore[assignment]
    constants = [_rewritten(part, names, place) if isinstance(part, CodeType) else part for part in code.co_consts]
    return code.replace(co_code=bytes(raw), co_names=tuple(table), co_consts=tuple(constants))


def _standard_names(function: FunctionType) -> frozenset[str]:
    """The names that `function` uses, and that mean to it what they mean to everybody."""
    names = _STAND_INS.keys() & {name for code in nested_code(function.__code__) for name in code.co_names}
    found = {name: function.__globals__.get(name, getattr(builtins, name, None)) for name in names}
    return frozenset(
        name
        for name in names
        if found[name] is {"math": math, "sqrt": math.sqrt}.get(name, getattr(builtins, name, None))
    )


@contextlib.contextmanager
def symbolic_builtins(known: Executed, observer: Executed) -> Iterator[None]:
    """Rewrites the functions whose code is `known` to run, and tells `observer` what each copy stands for."""
    vars(builtins).update({_PREFIX + name: stand_in for name, stand_in in _STAND_INS.items()})
    files = {
        code.co_filename
        for code, names in known.code.items()
        if not str(names.get("__name__")).startswith("torch.") or names["__name__"] == "torch.nn.modules.batchnorm"
    }

    def may_run(function: FunctionType) -> bool:
        code = function.__code__
        return (code.co_filename in files and code in known.code) or str(function.__module__).startswith(_OURS)

    with contextlib.ExitStack() as stack:
        for function in [thing for thing in gc.get_objects() if type(thing) is FunctionType and may_run(thing)]:
            code = function.__code__
            if function.__builtins__ is vars(builtins) and (names := _standard_names(function)):  # type: ignore[attr-defined]
                copy = _rewritten(code, names, code.co_filename)
                observer.originals.update(zip(nested_code(copy), nested_code(code)))
                stack.callback(setattr, function, "__code__", code)
                function.__code__ = copy
        yield
