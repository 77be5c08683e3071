"""Sizes as formulas, on torch's private `ShapeEnv`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import sympy
from torch import SymBool, SymFloat, SymInt
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv as FloorDiv
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

SYMBOLIC = (SymInt, SymFloat, SymBool)
MAXIMA, MINIMA = (Max, sympy.Max), (Min, sympy.Min)


def formula(number: Any) -> Any:
    """A symbolic number as a sympy formula, and any other as it is."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def example(number: Any) -> Any:
    """The value that a number has in the call that is being recorded. This assumes nothing."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def as_python(expr: Any) -> str:
    """Source code for a formula, which may name `math` and `torch`."""
    return PythonPrinter().doprint(expr) if isinstance(expr, sympy.Basic) else repr(expr)


@functools.lru_cache(maxsize=4096)
def _for_large_sizes(condition: Any) -> Any:
    """sympy's true or false, if `condition` has that value whenever all sizes are at least 2. Else None."""
    if isinstance(condition, (sympy.And, sympy.Or)):
        decisive = sympy.S(isinstance(condition, sympy.Or))
        parts = [_for_large_sizes(part) for part in condition.args]
        return decisive if decisive in parts else None if None in parts else ~decisive
    if isinstance(condition, sympy.Not):
        return None if (inner := _for_large_sizes(condition.args[0])) is None else ~inner
    if not isinstance(condition, sympy.core.relational.Relational):
        return condition if condition in (sympy.true, sympy.false) else None
    gap = condition.lhs - condition.rhs
    gap = gap.xreplace({symbol: symbol + 2 for symbol in gap.free_symbols if symbol.is_integer})
    gap = gap.replace(lambda part: isinstance(part, MAXIMA), lambda part: sympy.Max(*map(sympy.expand, part.args)))
    verdict = type(condition)(gap.expand(), 0)
    return verdict if verdict in (sympy.true, sympy.false) else None


class SizeEnv(ShapeEnv):
    """Answers each question about a size from an example, and keeps what it assumed.

    torch asks whether a size is 0 or 1 all the time, only to choose between paths with the same result. Those
    questions are answered as for a large size, and assume nothing, so an empty set needs no recording of its own.
    What Python code asks is always answered exactly.

    Args:
        is_exact: answer torch exactly too, as a size of 1 needs where it is broadcast.

    Attributes:
        symbols: in the order in which they were made.
        assumed: each guard, with the result of `locate` at that time.
    """

    def __init__(self, is_exact: bool, locate: Callable[[], Any]) -> None:
        super().__init__()
        self.symbols: list[sympy.Symbol] = []
        self.assumed: dict[Any, Any] = {}
        self._is_exact, self._in_kernel, self._locate = is_exact, False, locate

    def symbol(self, value: float) -> Any:
        """A new `SymInt`, which is never negative, or a new finite `SymFloat`."""
        name = f"s{len(self.symbols)}"
        if isinstance(value, int):
            symbol, wrap = sympy.Symbol(name, integer=True, nonnegative=True), SymInt
        else:
            symbol, wrap = sympy.Symbol(name, real=True), SymFloat  # type: ignore[assignment]
        self.symbols.append(symbol)
        self.backed_var_to_val[symbol] = sympy.sympify(value)
        return wrap(SymNode(symbol, self, type(value), value))

    @contextlib.contextmanager
    def in_kernel(self, is_exact: bool) -> Iterator[None]:
        """For torch's own functions that work out a result's shape, some of which are written in Python."""
        before = self._is_exact, self._in_kernel
        self._is_exact, self._in_kernel = is_exact or self._is_exact, True
        try:
            yield
        finally:
            self._is_exact, self._in_kernel = before

    def _answer(self, expr: Any, value: Any, is_exact: bool) -> Any:
        if not expr.free_symbols:
            return expr
        if not isinstance(value, bool):
            self.assumed.setdefault(sympy.Eq(expr, value, evaluate=False), self._locate())
            return sympy.sympify(value)
        if not is_exact and (known := _for_large_sizes(expr)) is not None:
            return known
        guard = expr if value else sympy.Not(expr)
        # Where two sizes differ, torch takes its general path, which is also right for equal ones.
        if (is_exact or not isinstance(guard, sympy.Ne)) and guard not in self.assumed:
            self.assumed[guard] = self._locate()
        return sympy.true if value else sympy.false

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, **kwargs: Any) -> Any:
        # `bool(size > 0)` comes through `bool_`, `guard_bool` and `evaluate`. C++ calls the second of them.
        is_python = not self._in_kernel and sys._getframe(3).f_code is SymNode.bool_.__code__
        return self._answer(sym_node.expr, sym_node.hint, self._is_exact or is_python)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        value = orig_expr.xreplace(self.backed_var_to_val)
        kind = int if value.is_Integer else float if value.is_number else bool
        return self._answer(orig_expr, kind(value), self._is_exact)

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        return bool(self.evaluate_expr(orig_expr))

    def _maybe_evaluate_static(self, expr: Any, *, compute_hint: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        if compute_hint or not expr.free_symbols:
            return expr.xreplace(self.backed_var_to_val)
        return None if self._is_exact else _for_large_sizes(expr)

    def bound_sympy(self, expr: Any, *args: Any, **kwargs: Any) -> Any:
        return ValueRanges(0, sympy.oo) if expr.is_nonnegative else ValueRanges.unknown()
