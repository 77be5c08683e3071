"""Formulas of sizes: which are equal, how large they can get, and their values on the host and on the device."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from tdgraph.internals.symbolic import MAXIMA, MINIMA, FloorDiv, as_python
from tdgraph.static.errors import no_rule
from tdgraph.static.graph import Size, varies


class Grid(sympy.Function):
    """The size of several dimensions that were flattened with their padding, which so lies between the real rows."""

    is_integer = is_nonnegative = True


_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def _exact_division(division: Any) -> Any:
    """A reshape works out a size of -1 by a division, which leaves no remainder."""
    if not all(part.is_polynomial() for part in division.args):
        return division
    if not (quotient := sympy.cancel(division.args[0] / division.args[1])).is_integer:
        return division
    return quotient if isinstance(division, FloorDiv) else sympy.S.Zero


@functools.lru_cache(maxsize=4096, typed=True)
def normal(expr: Any) -> Any:
    """One form for equal polynomials, and a Python number for a constant."""
    if not varies(expr):
        return expr
    if isinstance(expr, sympy.Expr):
        expr = (
            expr.replace(Grid, sympy.Mul)
            .replace(lambda part: type(part).__name__ in _DIVISIONS, _exact_division)
            .expand()
        )
    if expr.free_symbols:
        return expr
    return int(expr) if expr.is_Integer else float(expr) if expr.is_number else bool(expr)


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def solve(guards: Iterable[Any], symbols: Sequence[sympy.Symbol]) -> tuple[dict[Any, Any], dict[Size, Size]]:
    """What the equalities among `guards` say.

    Returns:
        Symbols as formulas of earlier ones; and pairs of formulas that are equal, but give no symbol away.
    """
    solved: dict[Any, Any] = {}
    pending = [guard for guard in guards if isinstance(guard, sympy.Eq) and guard.lhs.is_integer]
    for guard in pending * 2:  # one solution may make another equality simple
        gap = sympy.S(normal((guard.lhs - guard.rhs).xreplace(solved)))
        if not gap.free_symbols:
            continue
        last = max(gap.free_symbols, key=symbols.index)
        factor, rest = gap.coeff(last), (gap - gap.coeff(last) * last).expand()
        if factor.is_Integer and factor and not rest.has(last) and (root := (-rest / factor).expand()).is_integer:
            solved = {symbol: known.xreplace({last: root}) for symbol, known in solved.items()} | {last: root}
    equal: dict[Size, Size] = {}
    for guard in pending:
        sides = [normal(side.xreplace(solved)) for side in guard.args]
        simple, other = sorted(sides, key=lambda side: sympy.count_ops(side) if varies(side) else -1)
        if simple != other and varies(other) and not other.is_Symbol and simple not in equal:
            equal[other] = simple
    return solved, equal


def bounds(size: Size, capacities: Mapping[Any, int]) -> tuple[int, int]:
    """The least and the greatest value of `size`, with each symbol between 0 and its capacity."""
    if not varies(size) or size.is_Integer:
        return int(size), int(size)
    if size.is_Symbol and size.is_integer:
        return 0, capacities[size]
    name = type(size).__name__
    if name in ("CeilToInt", "FloorToInt", "TruncToInt", "RoundToInt") and _rises(size.args[0]):
        return 0, math.ceil(size.args[0].xreplace({key: sympy.Integer(top) for key, top in capacities.items()}))
    lows, highs = zip(*(bounds(part, capacities) for part in size.args)) if size.args else ((), ())
    if size.is_Add:
        return sum(lows), sum(highs)
    if size.is_Mul:
        corners = [1]
        for low, high in zip(lows, highs):
            corners = [corner * end for corner in (min(corners), max(corners)) for end in (low, high)]
        return min(corners), max(corners)
    if name in ("Pow", "PowByNatural") and lows[0] >= 0 and lows[1] >= 0:
        return lows[0] ** lows[1], highs[0] ** highs[1]
    if isinstance(size, (*MAXIMA, *MINIMA)):
        choose = max if isinstance(size, MAXIMA) else min
        return choose(lows), choose(highs)
    if isinstance(size, FloorDiv) and lows[1] >= 0:
        return min(lows[0], 0), max(highs[0], 0) // max(lows[1], 1)
    if name in ("Mod", "PythonMod") and lows[1] >= 0:
        return 0, highs[1]
    raise no_rule(f"a function whose result has the size {size}")


def _rises(expr: Any) -> bool:
    """Whether a formula of floats is never negative, and never falls as a size grows."""
    name = type(expr).__name__
    if name in ("Add", "Mul", "ToFloat", "OpaqueUnaryFn_sqrt"):
        return all(map(_rises, expr.args))
    if name in ("IntTrueDiv", "FloatTrueDiv", "FloatPow"):
        return _rises(expr.args[0]) and expr.args[1].is_number and bool(expr.args[1] > 0)
    return bool(expr.is_integer) if expr.is_Symbol else expr.is_number and bool(expr >= 0)


@functools.lru_cache(maxsize=1024)
def has_spare_row(size: Size) -> bool:
    """Whether `size` stays below its capacity, as each symbol does. So it does if it grows with all of them."""
    if not varies(size) or not size.is_polynomial():
        return False
    return all(factor > 0 for term, factor in size.as_coefficients_dict().items() if term != 1)


def on_host(symbols: Sequence[Any], formulas: Iterable[Any], all_hold: bool = False) -> Callable[..., Any]:
    """A function from the values of `symbols` to those of `formulas`, or to whether they are all true."""
    parts = [f"({as_python(expr)})" for expr in formulas]
    body = " and ".join(parts) or "True" if all_hold else f"[{', '.join(parts)}]"
    return eval(f"lambda {', '.join(map(str, symbols))}: {body}", {"math": math, "torch": torch})


def _fold(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *numbers: functools.reduce(combine, numbers)


def _real(number: Any) -> Any:
    return number.double() if isinstance(number, Tensor) else number


def _nonzero(number: Any) -> Any:
    """After a guard has failed a count may be anything, and a CPU traps on an integer division by 0."""
    return number + (number == 0)


# How each kind of formula is computed from its arguments, at least one of which is a tensor.
ON_DEVICE: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add),
    "Mul": _fold(operator.mul),
    "Max": _fold(lambda a, b: b.clamp(min=a) if isinstance(b, Tensor) else a.clamp(min=b)),
    "Min": _fold(lambda a, b: b.clamp(max=a) if isinstance(b, Tensor) else a.clamp(max=b)),
    "ToFloat": _real,
    "Abs": abs,
    "CeilToInt": lambda a: a.ceil().long(),
    "FloorToInt": lambda a: a.floor().long(),
    "RoundToInt": lambda a: a.round().long(),
    "TruncToInt": lambda a: a.long(),
    **dict.fromkeys(["Pow", "PowByNatural"], operator.pow),
    "FloatPow": lambda a, b: _real(a) ** _real(b),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // _nonzero(b)),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a % _nonzero(b)),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], lambda a, b: _real(a) / _real(b)),
    "OpaqueUnaryFn_sqrt": lambda a: a.double().sqrt(),
    "OpaqueUnaryFn_log2": lambda a: a.double().log2(),
}
