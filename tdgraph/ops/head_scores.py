"""The terms of GAT's scores. As a matmul they are so narrow that a CPU takes longer than for the layer's wide one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_raw
from tdgraph.ops.aggregation import promoted
from tdgraph.ops.checks import formula_gradients, is_first_derivative


def head_scores(values: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """values: [N, H * C], and vectors: [1, H, C] -> for each vector [N, H], its products with the rows in each head."""
    kernel = kernels.eager_kernel("head_scores", values)
    if kernel and _fits(values, vectors) and kernel.can_run(values, vectors[0].shape[2]):
        return _apply(kernel, values, *vectors)
    scores = _formula(values, *vectors)
    return (scores,) if len(vectors) == 1 else scores.chunk(len(vectors), 1)


def _fits(values: Tensor, vectors: Sequence[Tensor]) -> bool:
    shape = 1, *vectors[0].shape[1:]
    if (
        values.dim() != 2
        or len(shape) != 3
        or values.shape[1] != shape[1] * shape[2]
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    return all(
        is_raw(vector) and vector.is_cpu and vector.dtype is values.dtype and vector.shape == shape
        for vector in vectors
    )


def _formula(values: Tensor, *vectors: Tensor) -> Tensor:
    """[N, len(vectors) * H]"""
    eye = torch.eye(vectors[0].shape[1], dtype=vectors[0].dtype, device=values.device)[:, None]
    values, matrix = promoted(values, torch.cat([(vector[0, :, :, None] * eye).flatten(0, 1) for vector in vectors], 1))
    return values @ matrix


class _HeadScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, values: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel = kernel
        ctx.save_for_backward(values, *vectors)
        return kernel.forward(values, vectors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values, *vectors = ctx.saved_tensors
        if all(map(is_first_derivative, grads)):
            return None, *ctx.kernel.backward(values, vectors, grads)
        return None, *formula_gradients(_formula, (values, *vectors), torch.cat(grads, 1))


_apply = bare_apply(_HeadScores)
