"""Arithmetic on the runs of simd.py, with `+`, `-` and `*`, so that a kernel reads as its formula does."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from tdgraph.kernels.cpu.simd import RUN, Run, lanes, splat

_INDEX = ir.IntType(32)


def _masked(builder: Any, action: str, kind: Any, *args: Any) -> Any:
    """Calls LLVM's masked "load" or "store", which touches no memory in the lanes that are off."""
    name = f"llvm.masked.{action}.v{RUN}f{32 if isinstance(kind.element, ir.FloatType) else 64}.p0"
    signature = ir.FunctionType(kind if action == "load" else ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", lanes(range(RUN)), splat(builder, builder.trunc(count, _INDEX)))


@intrinsic
def load(context: Any, items: Any, at: Any, end: Any) -> Any:
    """items[at : min(at + RUN, end)], followed by zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        address, run = (
            builder.bitcast(builder.gep(args[0], [args[1]]), kind.as_pointer()),
            cgutils.alloca_once(builder, kind),
        )
        count = builder.sub(args[2], args[1])
        with builder.if_else(builder.icmp_signed(">=", count, count.type(RUN)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1, typ=kind), run)
            with part:
                mask = _first_lanes(builder, count)
                builder.store(_masked(builder, "load", kind, address, _INDEX(1), mask, ir.Constant(kind, None)), run)
        return builder.load(run)

    return Run(items.dtype)(items, types.int64, types.int64), generate


@intrinsic
def store(context: Any, items: Any, at: Any, end: Any, run: Any) -> Any:
    """items[at : min(at + RUN, end)] = as much of `run`"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), args[3].type.as_pointer())
        count = builder.sub(args[2], args[1])
        with builder.if_else(builder.icmp_signed(">=", count, count.type(RUN)), likely=True) as (whole, part):
            with whole:
                builder.store(args[3], address, align=1)
            with part:
                _masked(builder, "store", args[3].type, args[3], address, _INDEX(1), _first_lanes(builder, count))

    return types.void(items, types.int64, types.int64, Run(items.dtype)), generate


@intrinsic
def full(context: Any, value: Any) -> Any:
    """`value` in every lane."""
    return Run(value)(value), lambda context, builder, signature, args: splat(builder, args[0])


@intrinsic
def gated(context: Any, run: Any, gate: Any) -> Any:
    """0 where gate <= 0, and else `run`. A NaN leaves the gate open, as in torch's ReLU."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered("<=", args[1], zeros), zeros, args[0])

    return run(run, run), generate


def _define(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda one, other: one if isinstance(one, Run) and one == other else None

    @lower_builtin(operation, Run, Run)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
