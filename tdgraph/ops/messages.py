"""The two steps that all fused message passing is made of, under DGL's names. Neither keeps a tensor of messages.

    gspmm     out[target end] += gate * weight * x[source end]
    gsddmm    out[edge] = the sum of gate * x[source end] * y[target end] over the columns of each head

Their gradients are again these two, with the ends exchanged, so they have derivatives of any order. See
kernels/edges.py for ends, weights and gates. `index` is from `checked_index`, and all values have one floating type.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_batched, is_traced, needs_plain_ops
from tdgraph.kernels.edges import EDGE, EQUAL, POSITIVE, RECTIFIED, Gate
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, needs_grad
from tdgraph.ops.derived import derived_from, is_within_one_capture
from tdgraph.ops.errors import LateErrors
from tdgraph.ops.grouping import sorted_index_to_ptr

_NO_GATE = Gate()
_LATE = LateErrors(["'edge_index' points outside the nodes at edge {count}"], IndexError)


def checked_index(edge_index: Tensor) -> Tensor:
    """Contiguous int64 [2, E]. The kernels check its values."""
    edge_index = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index
    if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"edge_index must be integers [2, edges], not {edge_index.dtype} {list(edge_index.shape)}")
    if edge_index.dtype is torch.int64 and edge_index.is_contiguous():
        return edge_index
    return derived_from(edge_index, "int64", (), lambda: edge_index.long().contiguous())


def gspmm(
    x: Tensor, weight: Tensor | None, index: Tensor, source: int, target: int, size: int, gate: Gate = _NO_GATE
) -> Tensor:
    """The generalized sparse-dense product: x [rows, F], weight [E, H] and index [2, E] -> [size, F]."""
    if not _has_kernel(x, weight):
        values = _messages(x, weight, index, source, gate)
        if target == EDGE:
            return values.to(x.dtype)
        return values.new_zeros((size, x.shape[1])).index_add(0, index[target], values).to(x.dtype)
    if is_traced(x):
        return gspmm_op(x, weight, index, source, target, size, "sum", *gate)
    other = gate.edge if gate.mode == RECTIFIED else weight
    if torch.is_grad_enabled() and (x.requires_grad or (other is not None and other.requires_grad)):
        return _gspmm_eagerly(x, weight, index, source, target, size, "sum", *gate)
    return _gspmm(x, weight, index, source, target, size, "sum", *gate)


def gspmm_with_loops(x: Tensor, weight: Tensor | None, loops: Tensor, index: Tensor, source: int) -> Tensor:
    """`gspmm` among the rows of `x`, plus `loops * x`. `loops` is [rows or 1, 1]."""
    is_learned = loops.requires_grad or (weight is not None and weight.requires_grad)
    kernel = _has_kernel(x, weight) and not is_learned and kernels.eager_kernel("messages", x)
    if kernel and not kernel.NEEDS_ADJACENCY and x.numel():
        return (_loop_eagerly if needs_grad(x) else _with_loops)(x, weight, loops, index, source, kernel)
    return torch.addcmul(gspmm(x, weight, index, source, 1 - source, x.shape[0]), loops, x)


def gather(x: Tensor, index: Tensor, end: int) -> Tensor:
    """`x[index[end]]`, with a gradient that is the same on every run."""
    return gspmm(x, None, index, end, EDGE, index.shape[1])


def gsddmm(x: Tensor, y: Tensor, index: Tensor, source: int, target: int, heads: int, gate: Gate = _NO_GATE) -> Tensor:
    """The sampled dense-dense product: x [rows, F], y [rows, F] and index [2, E] -> [E, heads]."""
    if not _has_kernel(x, y):
        values = _messages(x, None, index, source, gate) * _take(y, index, target)
        return values.reshape(values.shape[0], heads, x.shape[1] // heads).sum(2).to(x.dtype)
    if is_traced(x):
        return gsddmm_op(x, y, index, source, target, heads, *gate)
    is_tracked = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
    return (_gsddmm_eagerly if is_tracked else _gsddmm)(x, y, index, source, target, heads, *gate)


def gspmm_max_or_min(
    x: Tensor, weight: Tensor | None, index: Tensor, source: int, target: int, size: int, name: str
) -> Tensor:
    """As `gspmm`, with "max" or "min" in place of the sum, and with no gradient. A row without edges gets 0."""
    x, weight = x.detach(), weight if weight is None else weight.detach()
    if _has_kernel(x, weight):
        return (gspmm_op if is_traced(x) else _gspmm)(x, weight, index, source, target, size, name, *_NO_GATE)
    values = _messages(x, weight, index, source, _NO_GATE)
    rows = index[target, :, None].expand_as(values)
    # ONNX has no `include_self=False`, so each row starts from any one of its messages.
    return (
        values.new_zeros((size, x.shape[1]))
        .scatter(0, rows, values)
        .scatter_reduce(0, rows, values, "a" + name)
        .to(x.dtype)
    )


def _has_kernel(x: Tensor, other: Tensor | None) -> bool:
    if needs_plain_ops() or x.dtype not in FLOATS or not kernels.supports("messages", x):
        return False
    return is_traced(x) or not (is_batched(x) or (other is not None and is_batched(other)))


# The formulas.


def _take(x: Tensor, index: Tensor, end: int) -> Tensor:
    x = x.to(accumulator(x.dtype)) if x.dtype in FLOATS else x
    return x if end == EDGE else x.index_select(0, index[end])


def _messages(x: Tensor, weight: Tensor | None, index: Tensor, source: int, gate: Gate) -> Tensor:
    values = _take(x, index, source)
    if weight is not None:
        by_head = values.reshape(values.shape[0], weight.shape[1], x.shape[1] // weight.shape[1])
        values = (by_head * weight.unsqueeze(2)).reshape(values.shape)
    if gate.a is None:
        return values
    if gate.mode == RECTIFIED and gate.edge is not None:
        return (values + gate.edge).relu()
    a, b = _take(gate.a, index, gate.end), 0 if gate.b is None else _take(gate.b, index, 1 - gate.end)
    if gate.mode == EQUAL:
        a = a if gate.edge is None else a * gate.edge
        return torch.where((a == b) | a.isnan(), values, 0)
    is_shut = a + b + (0 if gate.edge is None else gate.edge) <= 0
    return torch.where(is_shut, values * gate.slope if gate.slope else 0, values)


# The kernels.


def _adjacency(index: Tensor, end: int, size: int) -> tuple[Tensor, Tensor]:
    """The edges in the order of one end, and that end's offsets. They are worked out once for each `index`."""

    def compute() -> Tensor:
        keys, order = index[end].sort(stable=True)
        return torch.cat([order, sorted_index_to_ptr(keys, size)])

    both = derived_from(index, ("adjacency", end, size), (), compute)
    return both[: index.shape[1]], both[index.shape[1] :]


@contextlib.contextmanager
def edge_index_errors(index: Tensor, operands: list[tuple[int, int]], gate: Gate = _NO_GATE) -> Iterator[None]:
    """Rewords a CPU kernel's error. Each operand is an end, and the rows that it may point to."""
    try:
        yield
    except IndexError:
        operands += [(end, len(term)) for end, term in ((gate.end, gate.a), (1 - gate.end, gate.b)) if term is not None]
        for end, size in operands:
            if end != EDGE and (outside := (index[end] < 0) | (index[end] >= size)).any():
                edge = int(outside.nonzero()[0])
                fault = f"holds {int(index[end, edge])} at edge {edge}, which is none of the {size} nodes"
                raise IndexError(f"'edge_index' {fault}") from None
        raise


def _collect_faults(x: Tensor) -> None:
    if not is_within_one_capture(x):  # there the index is safe, and each replay would pay for a copy to the host
        _LATE.collect(x.device)


def _gspmm(
    x: Tensor, weight: Tensor | None, index: Tensor, source: int, target: int, size: int, reduce: str,
    a: Tensor | None, b: Tensor | None, edge: Tensor | None, mode: int, end: int, slope: float,
) -> Tensor:  # fmt: skip
    if not (index.shape[1] and x.shape[1]):
        return x.new_zeros(size, x.shape[1])
    kernel, gate, index = kernels.kernel_for("messages", x), Gate(a, b, edge, mode, end, slope), index.contiguous()
    if not kernel.NEEDS_ADJACENCY:
        with edge_index_errors(index, [(source, x.shape[0]), (target, size)], gate):
            return kernel.gspmm(x, weight, index, source, target, size, reduce, gate)
    adjacency = None if target == EDGE else _adjacency(index, target, size)
    out = kernel.gspmm(x, weight, index, source, target, size, reduce, gate, adjacency, _LATE.flags(x.device))
    _collect_faults(x)
    return out


def _with_loops(x: Tensor, weight: Tensor | None, loops: Tensor, index: Tensor, source: int, kernel: Any) -> Tensor:
    size = x.shape[0]
    with edge_index_errors(index, [(0, size), (1, size)]):
        return kernel.gspmm(x, weight, index.contiguous(), source, 1 - source, size, "sum", _NO_GATE, loops)


def _gsddmm(
    x: Tensor, y: Tensor, index: Tensor, source: int, target: int, heads: int,
    a: Tensor | None, b: Tensor | None, edge: Tensor | None, mode: int, end: int, slope: float,
) -> Tensor:  # fmt: skip
    if not (index.shape[1] and x.shape[1]):
        return x.new_zeros(index.shape[1], heads)
    kernel, gate, index = kernels.kernel_for("messages", x), Gate(a, b, edge, mode, end, slope), index.contiguous()
    if not kernel.NEEDS_ADJACENCY:
        with edge_index_errors(index, [(source, x.shape[0]), (target, y.shape[0])], gate):
            return kernel.gsddmm(x, y, index, source, target, heads, gate)
    out = kernel.gsddmm(x, y, index, source, target, heads, gate, _LATE.flags(x.device))
    _collect_faults(x)
    return out


# Autograd. The first six arguments of both are two operands, the index, two ends and a size; the gate comes last.


def _save(ctx: Any, inputs: Any, output: Any = None) -> None:
    x, other, index, source, target = inputs[:5]
    ctx.call = source, target, x.shape[0], other is not None and other.shape, inputs[-3:], len(inputs)
    # Each operand is needed only for the other's gradient.
    kept = x if ctx.needs_input_grad[1] else None, other if ctx.needs_input_grad[0] else None
    ctx.save_for_backward(*kept, index, *inputs[-6:-3])


def _gspmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, index, *tensors), (source, target, rows, shape, numbers, count) = ctx.saved_tensors, ctx.call
    gate, to_edge = Gate(*tensors, *numbers), None
    if gate.mode == RECTIFIED:
        gate = gate._replace(edge=tensors[2].detach(), mode=POSITIVE)
        if ctx.needs_input_grad[-4]:
            to_edge = gspmm(grad, None, index, target, EDGE, index.shape[1], gate)
    to_x = gspmm(grad, weight, index, target, source, rows, gate) if ctx.needs_input_grad[0] else None
    to_weight = gsddmm(x, grad, index, source, target, shape[1], gate) if ctx.needs_input_grad[1] else None
    return to_x, to_weight, *[None] * (count - 6), to_edge, None, None, None


def _gsddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, y, index, *tensors), (source, target, rows, shape, numbers, count) = ctx.saved_tensors, ctx.call
    gate = Gate(*tensors, *numbers)
    to_x = gspmm(y, grad, index, target, source, rows, gate) if ctx.needs_input_grad[0] else None
    to_y = gspmm(x, grad, index, source, target, shape[0], gate) if ctx.needs_input_grad[1] else None
    return to_x, to_y, *[None] * (count - 2)


class _GSpMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _gspmm(*inputs)

    backward = staticmethod(_gspmm_backward)  # type: ignore[assignment]


class _GSDDMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _gsddmm(*inputs)

    backward = staticmethod(_gsddmm_backward)  # type: ignore[assignment]


class _GSpMMWithLoops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, loops: Tensor, index: Tensor, source: int, kernel: Any) -> Tensor:
        ctx.source = source
        ctx.save_for_backward(weight, loops, index)
        return _with_loops(x, weight, loops, index, source, kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, loops, index = ctx.saved_tensors
        return gspmm_with_loops(grad, weight, loops, index, 1 - ctx.source), *[None] * 5


_gspmm_eagerly, _gsddmm_eagerly, _loop_eagerly = map(bare_apply, (_GSpMM, _GSDDMM, _GSpMMWithLoops))
gspmm_op = torch.library.custom_op("tdgraph::scatter_messages", _gspmm, mutates_args=())
gsddmm_op = torch.library.custom_op("tdgraph::dot_along_edges", _gsddmm, mutates_args=())
gspmm_op.register_fake(lambda x, weight, index, source, target, size, *_: x.new_empty(size, x.shape[1]))
gsddmm_op.register_fake(lambda x, y, index, source, target, heads, *_: x.new_empty(index.shape[1], heads))
gspmm_op.register_autograd(_gspmm_backward, setup_context=_save)
gsddmm_op.register_autograd(_gsddmm_backward, setup_context=_save)
