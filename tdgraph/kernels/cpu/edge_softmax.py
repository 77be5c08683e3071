"""ops/edge_softmax.py on the CPU. The terms of a score are taken at the ends 0, 1 and EDGE, and some are absent."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.messages import edge_row, operand
from tdgraph.kernels.cpu.segment_loops import ZERO
from tdgraph.kernels.cpu.tools import cast, exp, inline, kernel, pointer, size_of
from tdgraph.kernels.edges import EDGE
from tdgraph.kernels.memory import dense


@inline
def _rows(terms: Any, index: Any, count: int, edge: int, pitch: int, blank: int, zero: Any) -> Any:
    first = edge_row(terms[0], 0, index, count, edge, pitch) if terms[0][0] else blank
    second = edge_row(terms[1], 1, index, count, edge, pitch) if terms[1][0] else blank
    edge_term = terms[EDGE][0] + edge * pitch if terms[EDGE][0] else blank
    return pointer(first, zero), pointer(second, zero), pointer(edge_term, zero)


@inline
def _forward(
    edges: Any, terms: Any, out: int, spare: Any, target: int, heads: int, slope: float, replaced: int, zero: Any
) -> None:
    """The softmax of the edges' scores at each of `size` targets.

    Args:
        edges: the address of int64 [2, E], and E.
        terms: for the ends 0, 1 and EDGE, the address of [rows, heads] or 0, and its rows.
        out: [E, heads], to fill.
        spare: the address of zeros [2 * size + 1, heads], and `size`: each target's maximum, its sum, and a blank
            row.
        target: the end that groups the edges.
        slope: of the leaky ReLU on the scores.
        replaced: loops among so many first edges get no weight.
    """
    index, count, pitch, weights = pointer(edges[0], np.int64(0)), edges[1], heads * size_of(zero), pointer(out, zero)
    tops, totals, blank = (
        pointer(spare[0], zero),
        pointer(spare[0] + spare[1] * pitch, zero),
        spare[0] + 2 * spare[1] * pitch,
    )
    leak, least = cast(slope, zero), cast(-np.inf, zero)
    for at in range(spare[1] * heads):
        tops[at] = least
    for edge in range(count):
        first, second, edge_term = _rows(terms, index, count, edge, pitch, blank, zero)
        top = pointer(edge_row(spare, target, index, count, edge, pitch), zero)
        is_replaced = edge < replaced and index[edge] == index[count + edge]
        for head in range(heads):
            score = first[head] + second[head] + edge_term[head]
            score = least if is_replaced else score * (leak if score <= 0 else cast(1, zero))
            weights[edge * heads + head], top[head] = score, score if score > top[head] else top[head]
    for edge in range(count):
        row = index[target * count + edge] * heads
        for head in range(heads):
            weights[edge * heads + head] -= tops[row + head]
    for at in range(count * heads):
        weights[at] = exp(weights[at])
    for edge in range(count):
        row = index[target * count + edge] * heads
        for head in range(heads):
            totals[row + head] += weights[edge * heads + head]
    for at in range(spare[1] * heads):
        totals[at] = cast(1, zero) / totals[at]
    for edge in range(count):
        row = index[target * count + edge] * heads
        for head in range(heads):
            weights[edge * heads + head] *= totals[row + head]


@inline
def _backward(
    edges: Any, terms: Any, outs: Any, given: Any, spare: Any, target: int, heads: int, slope: float, zero: Any
) -> None:
    """The gradients of the terms.

    Args:
        edges: the address of int64 [2, E], and E.
        terms: for the ends 0, 1 and EDGE, the address of [rows, heads] or 0, and its rows.
        outs: as `terms`, and zeros: they get the gradients.
        given: the addresses of the weights and of their gradient, each [E, heads].
        spare: the address of zeros [size + 2, heads], and `size`: a row for each target, a blank one, and one for
            absent terms.
    """
    index, count, pitch = pointer(edges[0], np.int64(0)), edges[1], heads * size_of(zero)
    weights, grad, blank = pointer(given[0], zero), pointer(given[1], zero), spare[0] + spare[1] * pitch
    for edge in range(count):
        mean = pointer(edge_row(spare, target, index, count, edge, pitch), zero)
        for head in range(heads):
            mean[head] += weights[edge * heads + head] * grad[edge * heads + head]
    for edge in range(count):
        mean = pointer(edge_row(spare, target, index, count, edge, pitch), zero)
        first, second, edge_term = _rows(terms, index, count, edge, pitch, blank, zero)
        to_first, to_second, to_edge_term = _rows(outs, index, count, edge, pitch, blank + pitch, zero)
        for head in range(heads):
            value = weights[edge * heads + head] * (grad[edge * heads + head] - mean[head])
            value *= cast(slope if first[head] + second[head] + edge_term[head] <= 0 else 1.0, zero)
            to_first[head] += value
            to_second[head] += value
            to_edge_term[head] = value


@functools.cache
def _kernels(heads: int) -> tuple[Any, Any]:
    """Both passes for this many heads, or for any number if that is 0. A loop over a few is fast only if unrolled."""

    def forward(edges: Any, terms: Any, out: int, spare: Any, target: int, given: int, *rest: Any) -> None:
        _forward(edges, terms, out, spare, target, heads or given, *rest)

    def backward(
        edges: Any, terms: Any, outs: Any, saved: Any, spare: Any, target: int, given: int, *rest: Any
    ) -> None:
        _backward(edges, terms, outs, saved, spare, target, heads or given, *rest)

    for function in (forward, backward):
        function.__name__ = function.__qualname__ = f"{function.__name__}_{heads}"  # names its cache
    return kernel(forward), kernel(backward)


def _for_heads(heads: int) -> tuple[Any, Any]:
    return _kernels(heads if heads in (1, 2, 4, 8) else 0)


def forward(terms: Sequence[Any], index: Tensor, target: int, size: int, slope: float, replaced: int) -> Tensor:
    terms, index = [term if term is None else dense(term) for term in terms], index.contiguous()
    like = next(term for term in terms if term is not None)
    out, spare = like.new_empty(index.shape[1], like.shape[1]), like.new_zeros(2 * size + 1, like.shape[1])
    tensors = (index.data_ptr(), index.shape[1]), tuple(map(operand, terms)), out.data_ptr(), (spare.data_ptr(), size)
    _for_heads(like.shape[1])[0](*tensors, target, like.shape[1], slope, replaced, ZERO[like.dtype])
    return out


def backward(
    terms: Sequence[Any], index: Tensor, target: int, size: int, slope: float, weights: Tensor, grad: Tensor
) -> list[Tensor | None]:
    terms = [term if term is None else dense(term) for term in terms]
    index, weights, grad = map(dense, (index, weights, grad))
    outs = [term if term is None else term.new_zeros(term.shape) for term in terms]
    spare = grad.new_zeros(size + 2, grad.shape[1])
    tensors = tuple(map(operand, terms)), tuple(map(operand, outs)), (weights.data_ptr(), grad.data_ptr())
    rest = (spare.data_ptr(), size), target, grad.shape[1], slope, ZERO[grad.dtype]
    _for_heads(grad.shape[1])[1]((index.data_ptr(), index.shape[1]), *tensors, *rest)
    return outs
