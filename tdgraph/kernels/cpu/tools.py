"""What the numba kernels share: compilation with a cache, and raw memory access."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from tdgraph.internals.numba import cache_on_disk

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_HELPER = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_BYTES = ir.IntType(8).as_pointer()

# For helpers that take a constant which selects a branch: LLVM inlines them, then drops the other branches.
inline: Callable[[Callable[..., Any]], Any] = numba.njit(**_HELPER)
# For a large helper, which is compiled once and called.
helper: Callable[[Callable[..., Any]], Any] = numba.njit(**{**_HELPER, "forceinline": False})


@functools.cache
def _digest() -> str:
    """Of the source of all kernels, any of which may hold a helper or a constant of another."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call from Python, and keep the code on disk where that is possible."""
    compiled = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    cache_on_disk(compiled, _digest())

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except SystemError as error:
            # Returning an array runs Python code, and so the handler of a signal that came meanwhile, as Ctrl-C does.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from None

    call.compiled = compiled  # type: ignore[attr-defined]
    return call


@numba.njit(**{**_HELPER, "fastmath": {"reassoc", "contract"}})
def add_freely(total: Any, value: Any) -> Any:
    """In any order, so that a loop of these is vectorised. The order is still the same on every run."""
    return total + value


@intrinsic
def pointer(context: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to values of the type of `like`."""
    result = types.CPointer(types.unliteral(like))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), generate


@intrinsic
def cast(context: Any, value: Any, like: Any) -> Any:
    """`value` in the type of `like`. numba would otherwise widen float32 arithmetic to float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[0], value, like)

    return like(value, like), generate


@intrinsic
def size_of(context: Any, like: Any) -> Any:
    """The number of bytes in a value of the type of `like`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.int64, like.bitwidth // 8)

    return types.int64(like), generate


@intrinsic
def copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy between two addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, source = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. This is a hint: it reads nothing and cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), flag(0), flag(3), flag(1)])

    return types.void(types.int64), generate


@intrinsic
def _power_of_two(context: Any, rounded: Any) -> Any:
    """2 ** n, from the float32 whose lowest mantissa bits hold n."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        exponent = builder.add(builder.bitcast(args[0], word), word(127))
        return builder.bitcast(builder.shl(exponent, word(23)), ir.FloatType())

    return types.float32(types.float32), generate


def exp(value: Any) -> Any:
    """e ** value. LLVM cannot vectorise libm's, so compiled code uses a polynomial for float32."""
    return np.exp(value)


@overload(exp, jit_options=_HELPER)
def _compiled_exp(value: Any) -> Any:
    def single(value: Any) -> Any:
        f = np.float32
        rounded = value * f(1.4426950408889634) + f(12582912.0)  # adding 1.5 * 2**23 rounds to an integer
        n = rounded - f(12582912.0)
        r = value - n * f(0.693359375) + n * f(2.1219444e-4)  # ln 2 in two parts, so that r is exact
        series = f(1 / 720) + r * f(1 / 5040)
        series = f(1 / 24) + r * (f(1 / 120) + r * series)
        series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
        result = series * _power_of_two(rounded)
        result = f(0) if value < f(-87.3) else result
        return f(np.inf) if value > f(88.3) else result

    def double(value: Any) -> Any:
        return np.exp(value)

    return single if value == types.float32 else double
