"""The weights of attention along edges. The formula is made of the primitives of messages.py, on any back end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply
from tdgraph.kernels.edges import EDGE
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.aggregation import promoted
from tdgraph.ops.checks import formula_gradients, is_first_derivative
from tdgraph.ops.messages import edge_index_errors, gather, gspmm, gspmm_max_or_min


def edge_softmax(
    terms: dict[int, Tensor], index: Tensor, target: int, size: int, slope: float = 1.0, replaced: int = 0
) -> Tensor:
    """[E, H]: the softmax of scores, over the edges that share the end `target`.

    A score is the leaky ReLU of the sum of `terms`, each [rows, H] and taken at its end. The self-loops among the
    first `replaced` edges get no weight.
    """
    given = promoted(*terms.values())
    wide = {end: term.to(accumulator(term.dtype)) for end, term in zip(terms, given)}
    ordered, call = [wide.get(end) for end in (0, 1, EDGE)], (target, size, float(slope), replaced)
    if all(kernels.eager_kernel("edge_softmax", term) and term.numel() for term in wide.values()):
        return _apply(*ordered, index, call).to(given[0].dtype)
    return _formula(ordered, index, *call).to(given[0].dtype)


def _formula(terms: Sequence[Any], index: Tensor, target: int, size: int, slope: float, replaced: int) -> Tensor:
    first, *rest = (
        term if end == EDGE else gather(term, index, end) for end, term in enumerate(terms) if term is not None
    )
    scores = sum(rest, first) if slope == 1 else F.leaky_relu(sum(rest, first), slope)
    if replaced:
        is_early = torch.arange(index.shape[1], device=index.device) < replaced
        scores = scores.masked_fill((is_early & (index[0] == index[1]))[:, None], -math.inf)
    weights = (scores - gather(gspmm_max_or_min(scores, None, index, EDGE, target, size, "max"), index, target)).exp()
    return weights / gather(gspmm(weights, None, index, EDGE, target, size), index, target)


class _EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *terms, index, ctx.call = inputs
        ctx.kernel = kernels.kernel_for("edge_softmax", index)
        rows = [(end, len(term)) for end, term in enumerate(terms) if term is not None]
        with edge_index_errors(index, [*rows, ctx.call[:2]]):
            weights = ctx.kernel.forward(terms, index, *ctx.call)
        ctx.save_for_backward(*terms, index, weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        *terms, index, weights = ctx.saved_tensors
        if is_first_derivative(grad):
            return *ctx.kernel.backward(terms, index, *ctx.call[:3], weights, grad), None, None
        return *formula_gradients(lambda *aliases: _formula(aliases, index, *ctx.call), terms, grad), None, None


_apply = bare_apply(_EdgeSoftmax)
