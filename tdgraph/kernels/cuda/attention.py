"""`segment_attention` on CUDA, with no atomics. A program takes one head of a block of rows, all of one segment.

The backward pass goes by queries, which first finds each one's normalizer again, and then by keys.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import draws
from tdgraph.kernels.cuda.search import as_bits
from tdgraph.kernels.cuda.tiles import INF
from tdgraph.kernels.memory import dense
from tdgraph.kernels.statistics import accumulator

WIDEST = 128
ROWS = tl.constexpr(16)
RESULT, TO_QUERIES, TO_KEYS = map(tl.constexpr, range(3))


@triton.jit
def _mixed(state: tl.tensor, number: tl.tensor) -> tl.tensor:
    """As in draws.py, whose function Triton cannot call."""
    state = (state ^ number) * 0x2C1B3C6D & 0x7FFFFFFF
    state = (state ^ state >> 15) * 0x297A2D39 & 0x7FFFFFFF
    state = (state ^ state >> 13) * 0x5BD1E995 & 0x7FFFFFFF
    return state ^ state >> 16


@triton.jit
def _place(row: tl.tensor, width: tl.tensor, at: tl.tuple) -> tl.tuple:
    stop, head, heads, lane = at
    return (row * heads + head)[:, None] * width + lane[None, :], (row < stop)[:, None] & (lane < width)[None, :]


@triton.jit
def _read(tensor: tl.tensor, row: tl.tensor, width: tl.tensor, at: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    place, live = _place(row, width, at)
    return tl.load(tensor + place, live, 0).to(wide)


@triton.jit
def _write(tensor: tl.tensor, value: tl.tensor, row: tl.tensor, width: tl.tensor, at: tl.tuple) -> None:
    place, live = _place(row, width, at)
    tl.store(tensor + place, value.to(tensor.dtype.element_ty), live)


@triton.jit
def _product(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.dot(one, other, input_precision="ieee", out_dtype=one.dtype)


@triton.jit
def _kept(values: tl.tensor, query: tl.tensor, key: tl.tensor, drop: tl.tuple) -> tl.tensor:
    state, threshold, gain = drop
    if threshold > 0:
        values = tl.where(_mixed(_mixed(state, query)[:, None], key[None, :]) >= threshold, values * gain, 0)
    return values


@triton.jit(do_not_specialize=["B", "threshold", "gain", "scale"])
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, out: tl.tensor, other_out: tl.tensor, notes: tl.tensor,
    bounds: tl.tensor, ends: tl.tensor, owners: tl.tensor, B: tl.tensor, heads: tl.tensor, width: tl.tensor,
    value_width: tl.tensor, seed: tl.tensor, threshold: tl.tensor, gain: tl.tensor, scale: tl.tensor,
    JOB: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """One head of a block of ROWS rows: its result, or its gradients.

    Args:
        q, k: [N, heads, width].
        v, grad: [N, heads, value_width]. `grad` is the result's gradient, and is not read for RESULT.
        out: to fill: the result [N, heads, value_width], or the gradient of q or of k [N, heads, width].
        other_out: [N, heads, value_width], to fill for TO_KEYS: the gradient of v.
        notes: [N, heads, 2]: the logarithm of a query's normalizer, and its mean slope. TO_QUERIES fills it for
            TO_KEYS.
        bounds: int64 [B + 1], the offsets, clamped to the rows.
        ends: int64 [B], the running sum of the segments' blocks.
        owners: int64 [blocks], the segment of each block, or B for a spare one.
        seed: int64 [], for the dropout.
        threshold: a weight is kept if its draw is at least this.
        gain, scale: the bits of a float64: the factor on a kept weight, and that on the scores.
        JOB: RESULT, TO_QUERIES or TO_KEYS.
        C: the lanes of a block, at least both widths.
    """
    wide: tl.constexpr = notes.dtype.element_ty
    block, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    segment = tl.load(owners + block)
    start, stop = tl.load(bounds + segment, segment < B, 0), tl.load(bounds + segment + 1, segment < B, 0)
    block_rows = start + (block - tl.load(ends + segment - 1, segment > 0, 0)) * ROWS + tl.arange(0, ROWS)
    at, factor = (stop, head, heads, tl.arange(0, C)), scale.to(tl.int64).to(tl.float64, bitcast=True).to(wide)
    drop = _mixed(tl.load(seed), head), threshold, gain.to(tl.int64).to(tl.float64, bitcast=True).to(wide)
    first, second = tl.zeros((ROWS, C), wide), tl.zeros((ROWS, C), wide)
    level, mean = tl.zeros((ROWS,), wide), tl.zeros((ROWS,), wide)
    if JOB != TO_KEYS:
        top, total, done = level - INF, level, start
        queries = _read(q, block_rows, width, at, wide) * factor
        while done < stop:
            key = done + tl.arange(0, ROWS)
            scores = tl.where((key < stop)[None, :], _product(queries, tl.trans(_read(k, key, width, at, wide))), -INF)
            higher = tl.maximum(top, tl.max(scores, 1))
            base = tl.where(higher == -INF, 0, higher)
            weights, shrink = tl.exp(scores - base[:, None]), tl.exp(top - base)
            first = first * shrink[:, None] + _product(
                _kept(weights, block_rows, key, drop), _read(v, key, value_width, at, wide)
            )
            top, total, done = higher, total * shrink + tl.sum(weights, 1), done + ROWS
        first, level = first / total[:, None], top + tl.log(total)
    if JOB == RESULT:
        _write(out, first, block_rows, value_width, at)
    else:
        if JOB == TO_QUERIES:
            mean, first = tl.sum(first * _read(grad, block_rows, value_width, at, wide), 1), second
            tl.store(notes + (block_rows * heads + head) * 2, level, block_rows < stop)
            tl.store(notes + (block_rows * heads + head) * 2 + 1, mean, block_rows < stop)
        done = start
        while done < stop:
            query, key = block_rows, done + tl.arange(0, ROWS)
            if JOB == TO_KEYS:
                query, key = key, block_rows
                level = tl.load(notes + (query * heads + head) * 2, query < stop, 0)
                mean = tl.load(notes + (query * heads + head) * 2 + 1, query < stop, 0)
            rows, keys = _read(q, query, width, at, wide) * factor, _read(k, key, width, at, wide)
            given, live = _read(grad, query, value_width, at, wide), (query < stop)[:, None] & (key < stop)[None, :]
            weights = tl.where(live, tl.exp(_product(rows, tl.trans(keys)) - level[:, None]), 0)
            slopes = _kept(_product(given, tl.trans(_read(v, key, value_width, at, wide))), query, key, drop)
            slopes = weights * (slopes - mean[:, None])
            if JOB == TO_KEYS:
                first += _product(tl.trans(slopes), rows)
                second += _product(tl.trans(_kept(weights, query, key, drop)), given)
            else:
                first += _product(slopes, keys) * factor
            done += ROWS
        _write(out, first, block_rows, width, at)
        if JOB == TO_KEYS:
            _write(other_out, second, block_rows, value_width, at)


def _launcher(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float
) -> Callable[..., list[Tensor]]:
    """The number of blocks is a bound that needs no look at `ptr`. Spare blocks belong to no segment."""
    tensors, (count, heads, width) = [dense(tensor) for tensor in (q, k, v, grad)], q.shape
    bounds = ptr.long().clamp(0, count).cummax(0)[0]
    ends = ((bounds.diff() + ROWS.value - 1) // ROWS.value).cumsum(0)
    blocks = min(count // ROWS.value + len(ends), count)
    owners = torch.searchsorted(ends, torch.arange(blocks, device=ptr.device), right=True)
    notes = q.new_empty(count, heads, 2, dtype=accumulator(q.dtype))
    drop = seed, draws.threshold(dropout), as_bits(draws.gain(dropout))
    rest = notes, bounds, ends, owners, len(ends), heads, width, v.shape[2], *drop, as_bits(scale)
    lanes = max(triton.next_power_of_2(max(width, v.shape[2])), 16)
    options = {"num_warps": 4 if lanes < 64 else 8}
    if torch.version.hip is None:  # Triton refuses this option on ROCm
        options["maxnreg"] = 255

    def launch(job: tl.constexpr, *likes: Tensor) -> list[Tensor]:
        outs = [like.new_zeros(like.shape) for like in likes]
        with torch.cuda.device_of(q):
            attention_kernel[(blocks * heads,)](*tensors, outs[0], outs[-1], *rest, job.value, lanes, **options)
        return outs

    return launch


def forward(q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float) -> Tensor:
    return _launcher(v, q, k, v, ptr, seed, dropout, scale)(RESULT, v)[0]


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, seed: Tensor, dropout: float, scale: float
) -> list[Tensor]:
    launch = _launcher(grad, q, k, v, ptr, seed, dropout, scale)
    return launch(TO_QUERIES, q) + launch(TO_KEYS, k, v)
