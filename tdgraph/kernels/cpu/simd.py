"""RUN or LINE values as one vector. LLVM does not vectorise a loop that is as short as a small graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

RUN = 32
LINE = 16  # a shorter vector, as wide as a head of attention often is
LINES = 4  # the rows of a block in `add_product`
_INDEX = ir.IntType(32)


def lanes(numbers: Iterable[int]) -> Any:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_INDEX, len(numbers)), numbers)


def splat(builder: Any, value: Any, count: int = RUN) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _INDEX(0))
    return builder.shuffle_vector(one, one, lanes([0] * count))


def _total(builder: Any, vector: Any, join: Any = None) -> Any:
    while half := vector.type.count // 2:
        halves = (builder.shuffle_vector(vector, vector, lanes(range(at, at + half))) for at in (0, half))
        vector = (join or builder.fadd)(*halves)
    return builder.extract_element(vector, _INDEX(0))


class Run(types.Type):  # type: ignore[misc]
    """RUN values that stay in registers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Run({dtype})")


@register_model(Run)
class _RunModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, run: Run) -> None:
        super().__init__(manager, run, ir.VectorType(manager.lookup(run.dtype).get_value_type(), RUN))


def _load(builder: Any, items: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(items, kind.as_pointer()), align=1, typ=kind)


@intrinsic
def load_run(context: Any, items: Any) -> Any:
    """items[:RUN]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], context.get_value_type(signature.return_type))

    return Run(items.dtype)(items), generate


@intrinsic
def add_run(context: Any, run: Any, items: Any, factor: Any) -> Any:
    """run + items[:RUN] * factor"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fused(builder, args[0], _load(builder, args[1], args[0].type), splat(builder, args[2]))

    return run(run, items, run.dtype), generate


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
        vector = splat(builder, args[1])
        builder.store(vector, builder.bitcast(args[0], vector.type.as_pointer()), align=1)

    return types.void(items, items.dtype), generate


@intrinsic
def sum_run(context: Any, items: Any, count: Any) -> Any:
    """The sum of items[:count], for a count of at most RUN. It reads all of items[:RUN]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = splat(builder, context.get_constant(items.dtype, 0))
        wanted = builder.icmp_signed("<", lanes(range(RUN)), splat(builder, builder.trunc(args[1], _INDEX)))
        loaded = _load(builder, args[0], zeros.type)
        return _total(builder, builder.select(wanted, loaded, zeros))

    return items.dtype(items, types.int64), generate


def _line(builder: Any, items: Any, at: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(items, [at]), kind.as_pointer())


def _fused(builder: Any, total: Any, one: Any, other: Any) -> Any:
    return builder.fadd(total, builder.fmul(one, other, flags=["contract"]), flags=["contract"])


@intrinsic
def add_line(context: Any, totals: Any, items: Any, at: Any, factor: Any) -> Any:
    """totals[at : at + LINE] += items[at : at + LINE] * factor"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = splat(builder, args[3], LINE)
        target, source = (_line(builder, base, args[2], factors.type) for base in args[:2])
        total, values = (_load(builder, line, factors.type) for line in (target, source))
        builder.store(_fused(builder, total, values, factors), target, align=1)

    return types.void(totals, items, types.int64, items.dtype), generate


@intrinsic
def scale_line(context: Any, out: Any, items: Any, at: Any, factor: Any) -> Any:
    """out[at : at + LINE] = items[at : at + LINE] * factor"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = splat(builder, args[3], LINE)
        target, source = (_line(builder, base, args[2], factors.type) for base in args[:2])
        builder.store(builder.fmul(_load(builder, source, factors.type), factors), target, align=1)

    return types.void(out, items, types.int64, items.dtype), generate


@intrinsic
def dot_line(context: Any, one: Any, other: Any, at: Any) -> Any:
    """The sum of one[at : at + LINE] * other[at : at + LINE]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(one.dtype), LINE)
        lines = (_load(builder, builder.gep(base, [args[2]]), kind) for base in args[:2])
        return _total(builder, builder.fmul(*lines))

    return one.dtype(one, other, types.int64), generate


@intrinsic
def max_line(context: Any, items: Any, at: Any) -> Any:
    """The greatest of items[at : at + LINE]. It may miss a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line = _load(builder, builder.gep(args[0], [args[1]]), ir.VectorType(context.get_value_type(items.dtype), LINE))
        return _total(builder, line, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return items.dtype(items, types.int64), generate


@intrinsic
def add_product(context: Any, items: Any, c: Any, a: Any, b: Any, depth: Any) -> Any:
    """c[:LINES, :LINE] += a[:LINES, :depth] @ b[:depth, :LINE], in registers.

    Each matrix lies within `items`, and is its start and the step between its rows; `a` also has that of its columns.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.get_value_type(items.dtype)
        kind, (c, a, b) = ir.VectorType(scalar, LINE), (cgutils.unpack_tuple(builder, matrix) for matrix in args[1:4])

        def row(matrix: Any, number: Any) -> Any:
            return builder.add(matrix[0], builder.mul(matrix[1], number))

        numbers = [args[4].type(number) for number in range(LINES)]
        targets = [_line(builder, args[0], row(c, number), kind) for number in numbers]
        totals = [cgutils.alloca_once_value(builder, _load(builder, target, kind)) for target in targets]
        with cgutils.for_range(builder, args[4]) as loop:
            line = _load(builder, builder.gep(args[0], [row(b, loop.index)]), kind)
            for number, total in zip(numbers, totals):
                place = builder.gep(args[0], [builder.add(row(a, number), builder.mul(a[2], loop.index))])
                factors = splat(builder, builder.load(place, typ=scalar), LINE)
                builder.store(_fused(builder, builder.load(total), factors, line), total)
        for total, target in zip(totals, targets):
            builder.store(builder.load(total), target, align=1)

    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
    return types.void(items, pair, triple, pair, types.int64), generate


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
        bounds, word, halves = splat(builder, args[1]), ir.IntType(64), []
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
