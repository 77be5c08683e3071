"""RUN values as one vector. LLVM does not vectorise a loop that is as short as a small graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

RUN = 32
_INDEX = ir.IntType(32)


def _lanes(numbers: Iterable[int]) -> Any:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_INDEX, len(numbers)), numbers)


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _INDEX(0))
    return builder.shuffle_vector(one, one, _lanes([0] * RUN))


class _Run(types.Type):  # type: ignore[misc]
    """RUN values that stay in registers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Run({dtype})")


@register_model(_Run)
class _RunModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, run: _Run) -> None:
        super().__init__(manager, run, ir.VectorType(manager.lookup(run.dtype).get_value_type(), RUN))


def _load(builder: Any, items: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(items, kind.as_pointer()), align=1, typ=kind)


@intrinsic
def load_run(context: Any, items: Any) -> Any:
    """items[:RUN]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], context.get_value_type(signature.return_type))

    return _Run(items.dtype)(items), generate


@intrinsic
def add_run(context: Any, run: Any, items: Any) -> Any:
    """run + items[:RUN]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(args[0], _load(builder, args[1], args[0].type))

    return run(run, items), generate


@intrinsic
def scale_run(context: Any, run: Any, factor: Any) -> Any:
    """run * factor"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(args[0], _splat(builder, args[1]))

    return run(run, run.dtype), generate


@intrinsic
def store_run(context: Any, items: Any, run: Any) -> Any:
    """items[:RUN] = run"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return types.void(items, run), generate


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
        loaded = _load(builder, args[0], zeros.type)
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


@intrinsic
def bits_below(context: Any, items: Any, bound: Any) -> Any:
    """The uint64 whose bit i says whether items[i] < bound. It reads 2 * RUN items."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bounds, word, halves = _splat(builder, args[1]), ir.IntType(64), []
        for start in (0, RUN):
            flags = builder.fcmp_ordered(
                "<", _load(builder, builder.gep(args[0], [_INDEX(start)]), bounds.type), bounds
            )
            halves.append(builder.shl(builder.zext(builder.bitcast(flags, ir.IntType(RUN)), word), word(start)))
        return builder.or_(*halves)

    return types.uint64(items, items.dtype), generate


@intrinsic
def count_bits(context: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(context: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))
