"""ops/head_scores.py on the CPU, for heads that are whole vectors wide. The number of threads changes no bit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import THREADED_ELEMENTS, ZERO
from tdgraph.kernels.cpu.simd import LINE, add_line, dot_line, scale_line
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import inline, kernel, pointer, size_of
from tdgraph.kernels.memory import dense, empty

BLOCK = 64  # rows


def can_run(values: Tensor, span: int) -> bool:
    return values.dtype in ZERO and span % LINE == 0 and values.numel() > 0


@inline
def _at(address: int, place: int, zero: Any) -> Any:
    return pointer(address + place * size_of(zero), zero)


@kernel
def _scores(
    values: int,  # [N, H * C]
    vectors: Any,  # each [H * C]
    outs: Any,  # each [N, H], to fill
    sizes: Any,  # N, H and C
    zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    rows, heads, span = sizes
    for row in range(low * BLOCK, min(high * BLOCK, rows)):
        features = _at(values, row * heads * span, zero)
        for which in range(len(vectors)):
            vector, out = pointer(vectors[which], zero), _at(outs[which], row * heads, zero)
            for head in range(heads):
                total = dot_line(features, vector, head * span)
                for line in range(1, span // LINE):
                    total += dot_line(features, vector, head * span + line * LINE)
                out[head] = total


@kernel
def _gradients(
    values: int,  # [N, H * C]
    vectors: Any,  # each [H * C]
    grads: Any,  # each [N, H]
    to_values: int,  # [N, H * C], to fill
    parts: int,  # [blocks, vectors, H * C], zeros: they get each block's share of the vectors' gradients
    sizes: Any,  # N, H and C
    zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    (rows, heads, span), width = sizes, sizes[1] * sizes[2]
    for row in range(low * BLOCK, min(high * BLOCK, rows)):
        features, out = _at(values, row * width, zero), _at(to_values, row * width, zero)
        for head in range(heads):
            for line in range(span // LINE):
                column = head * span + line * LINE
                for which in range(len(vectors)):
                    slope, vector = pointer(grads[which], zero)[row * heads + head], pointer(vectors[which], zero)
                    if which:
                        add_line(out, vector, column, slope)
                    else:
                        scale_line(out, vector, column, slope)
                    add_line(_at(parts, (row // BLOCK * len(vectors) + which) * width, zero), features, column, slope)


def _run(function: Any, values: Tensor, vectors: Sequence[Tensor], *others: Any) -> None:
    values, vectors, blocks = dense(values), list(map(dense, vectors)), -(-values.shape[0] // BLOCK)
    args = values.data_ptr(), _addresses(vectors), *others, (values.shape[0], *vectors[0].shape[1:]), ZERO[values.dtype]
    if values.numel() < THREADED_ELEMENTS or not run_threaded(function, np.arange(blocks), blocks, *args):
        function(*args, 0, blocks)


def _addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors))


def forward(values: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outs = tuple(values.new_empty(values.shape[0], vector.shape[1]) for vector in vectors)
    _run(_scores, values, vectors, _addresses(outs))
    return outs


def backward(values: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of `values`, and then of each vector."""
    grads, to_values = [dense(grad, values.dtype) for grad in grads], empty(values.shape, values.dtype)
    parts = values.new_zeros(-(-values.shape[0] // BLOCK), len(vectors), *vectors[0].shape)
    _run(_gradients, values, vectors, _addresses(grads), to_values.data_ptr(), parts.data_ptr())
    return to_values, *parts.sum(0).unbind()
