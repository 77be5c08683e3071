"""RUN values as one vector. LLVM does not vectorise a loop that is as short as a small graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

RUN = 32
_INDEX = ir.IntType(32)


def _lanes(numbers: Iterable[int]) -> Any:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_INDEX, len(numbers)), numbers)


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _INDEX(0))
    return builder.shuffle_vector(one, one, _lanes([0] * RUN))


@intrinsic
def fill_run(context: Any, items: Any, value: Any) -> Any:
    """items[:RUN] = value"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _splat(builder, args[1])
        builder.store(vector, builder.bitcast(args[0], vector.type.as_pointer()), align=1)

    return types.void(items, items.dtype), generate


@intrinsic
def sum_run(context: Any, items: Any, count: Any) -> Any:
    """The sum of items[:count], for a count of at most RUN. It reads all of items[:RUN]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = _splat(builder, context.get_constant(items.dtype, 0))
        wanted = builder.icmp_signed("<", _lanes(range(RUN)), _splat(builder, builder.trunc(args[1], _INDEX)))
        loaded = builder.load(builder.bitcast(args[0], zeros.type.as_pointer()), align=1, typ=zeros.type)
        vector = builder.select(wanted, loaded, zeros)
        while half := vector.type.count // 2:
            vector = builder.fadd(
                *(builder.shuffle_vector(vector, vector, _lanes(range(at, at + half))) for at in (0, half))
            )
        return builder.extract_element(vector, _INDEX(0))

    return items.dtype(items, types.int64), generate


@intrinsic
def stream_line(context: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes to an aligned address, past the cache, which spares reading them first. See `fence`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line = ir.VectorType(_INDEX, 16)
        target, source = (builder.inttoptr(address, line.as_pointer()) for address in args)
        store = builder.store(builder.load(source, align=1, typ=line), target, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INDEX(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def fence(context: Any) -> Any:
    """Let other threads see what was streamed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), generate
