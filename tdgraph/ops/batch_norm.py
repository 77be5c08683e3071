"""Batch norm in training, over the first `count` rows, with an optional ReLU after it.

A back end's module has `forward` and `backward`, with the arguments and the results of the two operators here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, formula_gradients, is_count, is_first_derivative


def batch_norm(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    """`F.batch_norm` in training, for x: [N, C] with N > 1."""
    out, statistics = batch_norm_op(x, None, weight, bias, running_mean, running_var, momentum, eps, False)
    with torch.no_grad():
        for running, row in ((running_mean, 2), (running_var, 3)):
            if running is not None:
                running.data.copy_(statistics[row])  # torch's own kernel does not count this write either
    return out


def eager_batch_norm(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    momentum: float, eps: float, relu: bool,
) -> Tensor:  # fmt: skip
    """`batch_norm` and perhaps a ReLU, on the numba kernel and without an operator's overhead.

    The caller has checked the shapes, that all tensors are raw, on the CPU and either float32 or float64, and that the
    running statistics are contiguous.
    """
    return _apply(x, weight, bias, (running_mean, running_var, momentum, eps, relu))


def _kernel(x: Tensor, count: Tensor | None, *operands: tuple[Tensor | None, tuple[int, ...]]) -> Any:
    """None unless a kernel can read each operand, in the shape that stands beside it."""
    fits = x.dim() == 2 and x.numel() > 0 and x.dtype in FLOATS and (count is None or is_count(count, x))
    for operand, shape in operands:
        fits = fits and (operand is None or (operand.shape == shape and operand.device == x.device))
    return kernels.kernel_for("batch_norm", x) if fits else None


@torch.library.custom_op("tdgraph::batch_norm", mutates_args=())
def batch_norm_op(
    x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Normalizes x: [N, C]. The other tensors are [C], of any floating type, but for `count`.

    Args:
        count: int64 [], the number of real rows, clamped to `[0, N]`; None for all. The others may hold anything.

    Returns:
        [N, C], with zeros after the real rows; and [4, C] in the accumulator's type: the mean, the reciprocal of the
        standard deviation, and the next running mean and running variance, from zeros if there are none.
    """
    kernel = _kernel(x, count, *((vector, x.shape[1:]) for vector in (weight, bias, running_mean, running_var)))
    return (kernel.forward if kernel else _formula)(
        x, count, weight, bias, running_mean, running_var, momentum, eps, relu
    )


@torch.library.custom_op("tdgraph::batch_norm_backward", mutates_args=())
def batch_norm_backward_op(
    grad: Tensor, x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, statistics: Tensor,
    relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of `x`, with zeros after the real rows; and [2, C]: those of the weight and of the bias."""
    row = x.shape[1:]
    kernel = _kernel(x, count, (grad, x.shape), (weight, row), (bias, row), (statistics, (4, *row)))
    return (kernel.backward if kernel else _backward_formula)(grad, x, count, weight, bias, statistics, relu)


def _real_rows(x: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
    """bool [N, 1], and their number, at least 1."""
    is_real = torch.arange(x.shape[0], device=x.device)[:, None] < (x.shape[0] if count is None else count)
    return is_real, is_real.sum().clamp(min=1)


def _affine(normed: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


def _formula(
    x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    is_real, rows = _real_rows(x, count)
    wide = torch.where(is_real, x.to(accumulator(x.dtype)), 0)
    mean = wide.sum(0) / rows
    centred = torch.where(is_real, wide - mean, 0)
    squares = centred.square().sum(0)
    scale = (squares / rows + eps).rsqrt()
    out = _affine(centred * scale, weight, bias)
    following = [
        momentum * now + (0 if running is None else (1 - momentum) * running.to(now.dtype))
        for running, now in ((running_mean, mean), (running_var, squares / (rows - 1).clamp(min=1)))
    ]
    out = torch.where(is_real, out.relu() if relu else out, 0)
    return out.to(x.dtype).contiguous(), torch.stack([mean, scale, *following])


def _backward_formula(
    grad: Tensor, x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, statistics: Tensor,
    relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    is_real, rows = _real_rows(x, count)
    normed = torch.where(is_real, (x - statistics[0]) * statistics[1], 0)
    passes = is_real & ~(_affine(normed, weight, bias) <= 0) if relu else is_real
    wide = torch.where(passes, grad.to(statistics.dtype), 0)
    to_weight, to_bias = (wide * normed).sum(0), wide.sum(0)
    to_x = _affine((wide - (to_bias + normed * to_weight) / rows) * statistics[1], weight, None)
    return torch.where(is_real, to_x, 0).to(x.dtype).contiguous(), torch.stack([to_weight, to_bias])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.eps, ctx.relu = inputs[-2:]


def _like(grad: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else grad if grad.dtype is parameter.dtype else grad.to(parameter.dtype)


def _gradients(ctx: Any, grad: Tensor, first_derivative: Any) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of x, the weight and the bias: by the function `first_derivative`, or by the formula if that is None."""
    x, count, weight, bias, statistics = ctx.saved_tensors
    if first_derivative is None:

        def normed(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return _formula(x, count, weight, bias, None, None, 0.0, ctx.eps, ctx.relu)[0]

        to_x, to_weight, to_bias = formula_gradients(normed, (x, weight, bias), grad)
    else:
        to_x, both = first_derivative(grad, x, count, weight, bias, statistics, ctx.relu)
        to_weight, to_bias = map(_like, both.unbind(), (weight, bias))
    return to_x, to_weight, to_bias


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    to_x, to_weight, to_bias = _gradients(ctx, grad, None if torch.is_grad_enabled() else batch_norm_backward_op)
    return to_x, None, to_weight, to_bias, *[None] * 5


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Any) -> Tensor:
        ctx.eps, ctx.relu = call[-2:]
        out, statistics = kernels.load("numba", "batch_norm").forward(x, None, weight, bias, *call, advance=True)
        ctx.save_for_backward(x, None, weight, bias, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        kernel = kernels.load("numba", "batch_norm").backward if is_first_derivative(grad) else None
        return *_gradients(ctx, grad, kernel), None


_apply = bare_apply(_BatchNorm)


def _shapes(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((rows, x.shape[1]), dtype=accumulator(x.dtype))


batch_norm_op.register_fake(lambda x, *_: _shapes(x, 4))
batch_norm_backward_op.register_fake(lambda grad, x, *_: _shapes(x, 2))
batch_norm_op.register_autograd(_backward, setup_context=_save)
