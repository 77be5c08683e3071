"""torch functions that are recorded by formulas of ours, with autograd above them.

torch would choose a fused operator by the device, the strides or the sizes, such as cuDNN's, or one whose
derivatives fix a size. Each function here has torch's signature, after `twice`, which says whether the forward pass
takes a derivative. It may return `NotImplemented`.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdgraph.internals.dispatch import ASSERT, BATCH_NORM_IN_EVAL, INDEX_TO_OFFSETS, SEGMENT_REDUCE, WEIGHT_NORM
from tdgraph.internals.symbolic import example
from tdgraph.ops.batch_norm import batch_norm
from tdgraph.static.attention import scaled_dot_product_attention
from tdgraph.static.decompositions import is_symbolic

COMPOSITES: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: scaled_dot_product_attention}


def stands_for(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(composite: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(functions, composite))
        return composite

    return register


@functools.cache
def opened(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` whose inner calls a function mode sees, in place of the call itself."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


# Norms.


def _affine(normed: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int, dtype: torch.dtype) -> Tensor:
    """`weight` and `bias` are followed by so many dimensions of `normed`."""
    normed = normed if weight is None else normed * weight[(..., *[None] * trailing)]
    return (normed if bias is None else normed + bias[(..., *[None] * trailing)]).to(dtype)


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    x, dims = x.to(torch.promote_types(x.dtype, torch.float32)), list(dims)
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _norm_dtype(x: Tensor) -> torch.dtype:
    """CUDA's autocast runs these norms in float32."""
    return torch.promote_types(x.dtype, torch.float32) if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype


@stands_for(F.batch_norm)
def _batch_norm(
    twice: bool, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if training:
        rows = input if input.dim() == 2 else input.movedim(1, -1).flatten(0, -2)
        if rows.shape[0] < 2:
            raise ValueError("batch norm needs more than one row")
        if is_symbolic(momentum):  # a plain average, as for `momentum=None`
            latest = [torch.zeros_like(running) for running in (running_mean, running_var)]
            out = batch_norm(rows, latest[0], latest[1], weight, bias, 1.0, eps)
            for running, value in zip((running_mean, running_var), latest):
                running.data.add_((value - running) * momentum)
        else:
            out = batch_norm(rows, running_mean, running_var, weight, bias, float(momentum), eps)
        return out if input.dim() == 2 else out.view(input.movedim(1, -1).shape).movedim(-1, 1).contiguous()
    if not (torch.is_grad_enabled() and any(getattr(part, "requires_grad", False) for part in (input, weight, bias))):
        return BATCH_NORM_IN_EVAL(input, weight, bias, running_mean, running_var, momentum, eps)[0]
    scale, trailing = (running_var + eps).rsqrt(), input.dim() - 2
    centred = input - running_mean[(..., *[None] * trailing)]
    return _affine(centred, scale if weight is None else scale * weight, bias, trailing, input.dtype)


@stands_for(F.layer_norm)
def _layer_norm(
    twice: bool, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    dims = range(-len(normalized_shape), 0)
    if not (twice or is_symbolic(*input.shape[dims.start :])) or input.shape[dims.start :] != tuple(normalized_shape):
        return NotImplemented
    return _affine(_standardized(input, dims, eps), weight, bias, 0, _norm_dtype(input))


@stands_for(F.group_norm)
def _group_norm(
    twice: bool, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if not (twice or is_symbolic(*input.shape[1:])):
        return NotImplemented
    normed = _standardized(input.unflatten(1, (num_groups, -1)), range(2, input.dim() + 1), eps).flatten(1, 2)
    return _affine(normed, weight, bias, input.dim() - 2, _norm_dtype(input))


@stands_for(F.instance_norm)
def _instance_norm(
    twice: bool, input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return _batch_norm(twice, input, running_mean, running_var, weight, bias, False, momentum, eps)
    dims = list(range(2, input.dim()))
    if math.prod(input.shape[2:]) < 2:
        raise ValueError("instance norm needs more than one entry")
    for running, statistic in ((running_mean, torch.mean), (running_var, torch.var)):
        if running is not None:
            running.data.lerp_(statistic(input.detach(), dims).mean(0).to(running.dtype), momentum)
    return _affine(_standardized(input, dims, eps), weight, bias, len(dims), input.dtype)


# Recurrent cells and layers.


@stands_for(torch.gru_cell)
def _gru_cell(
    twice: bool, x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    width = hx.shape[-1]
    (gates, new), (hidden_gates, hidden) = (
        F.linear(*layer).split([2 * width, width], -1) for layer in ((x, w_ih, b_ih), (hx, w_hh, b_hh))
    )
    reset, keep = (gates + hidden_gates).sigmoid().chunk(2, -1)
    new = (new + reset * hidden).tanh()
    return new + keep * (hx.to(new.dtype) - new)


@stands_for(torch.lstm_cell)
def _lstm_cell(twice: bool, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    enter, forget, new, leave = (F.linear(x, w_ih, b_ih) + F.linear(hx[0], w_hh, b_hh)).chunk(4, -1)
    cell = forget.sigmoid() * hx[1].to(new.dtype) + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _recurrent(
    cell: Callable[..., Any], twice: bool, x: Tensor, hx: Any, weights: Any, has_biases: Any, layers: Any,
    dropout: Any, train: Any, bidirectional: Any, batch_first: Any,
) -> Any:  # fmt: skip
    """The steps are unrolled, so their number is fixed by a guard."""
    directions, count, is_pair = 1 + bool(bidirectional), 4 if has_biases is True else 2, not isinstance(hx, Tensor)
    if not isinstance(has_biases, bool) or len(weights) != layers * directions * count:  # packed, or projected
        return NotImplemented
    steps, finals = list(x.unbind(int(batch_first))), []
    for layer in range(layers):
        steps, sweeps = [F.dropout(step, dropout, train) for step in steps] if layer else steps, []
        for at in range(layer * directions, (layer + 1) * directions):
            state, outs, order = (hx[0][at], hx[1][at]) if is_pair else hx[at], [], -1 if at % directions else 1
            for step in steps[::order]:
                state = cell(twice, step, state, *weights[at * count : (at + 1) * count])
                outs.append(state[0] if is_pair else state)
            sweeps.append(outs[::order])
            finals.append(state if is_pair else (state,))
        steps = [torch.cat(parts, -1) for parts in zip(*sweeps)]
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*finals))


COMPOSITES[torch.gru] = functools.partial(_recurrent, _gru_cell)
COMPOSITES[torch.lstm] = functools.partial(_recurrent, _lstm_cell)
COMPOSITES[torch.rnn_tanh] = functools.partial(_recurrent, lambda _, *args: torch.rnn_tanh_cell(*args))
COMPOSITES[torch.rnn_relu] = functools.partial(_recurrent, lambda _, *args: torch.rnn_relu_cell(*args))


# Functions whose own form for fake tensors skips a check, or fixes a size.


@stands_for(F.one_hot)
def _one_hot(twice: bool, tensor: Tensor, num_classes: Any = -1) -> Tensor:
    classes: Any = tensor.max().item() + 1 if num_classes == -1 else num_classes
    return tensor.new_zeros((*tensor.shape, classes)).scatter(-1, tensor.unsqueeze(-1), 1)


@stands_for(F.binary_cross_entropy)
def _binary_cross_entropy(twice: bool, input: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    for chances in (input, target):
        ASSERT(((chances >= 0) & (chances <= 1)).all())
    return NotImplemented


@stands_for(F.bilinear)
def _bilinear(twice: bool, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    out = (F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2]) * input1[..., None, :]).sum(-1)
    return out if bias is None else out + bias


@stands_for(torch.masked_scatter, Tensor.masked_scatter)
def _masked_scatter(twice: bool, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    places = mask.nonzero()
    return input.index_put(places.unbind(1), source.reshape(-1).narrow(0, 0, places.shape[0]))


@stands_for(torch.masked_select, Tensor.masked_select)
def _masked_select(twice: bool, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(torch.atleast_1d(input), mask)
    return input[mask]


def _subscript(twice: bool, tensor: Tensor, index: Any, *value: Any) -> Any:
    """Python's indexing turns a position or a bound into a plain integer, where that is a tensor or a symbol."""

    def number(part: Any) -> Any:
        return part.item() if isinstance(part, Tensor) and part.dtype in (torch.int64, torch.int32) else part

    parts = list(index) if isinstance(index, tuple) else [index]
    parts = [
        slice(number(part.start), number(part.stop), part.step) if isinstance(part, slice) else part for part in parts
    ]
    if parts and isinstance(parts[0], Tensor) and not parts[0].dim() and parts[0].dtype is torch.int64:
        parts[0] = parts[0].item()
    if parts and isinstance(parts[0], torch.SymInt):
        tensor, parts = tensor.select(0, parts[0]), parts[1:] or [...]
    index = tuple(parts) if isinstance(index, tuple) else parts[0]
    return tensor.__setitem__(index, *value) if value else tensor[index]


COMPOSITES[Tensor.__getitem__] = COMPOSITES[Tensor.__setitem__] = _subscript


@stands_for(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(twice: bool, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1).gather(0, indices.reshape(-1))
    pairs = enumerate(zip(input.shape, indices.shape))
    shape = [-1 if at == dim % input.dim() else second if first == 1 else first for at, (first, second) in pairs]
    return input.expand(shape).gather(dim, indices.expand(shape))


@stands_for(INDEX_TO_OFFSETS)
def _offsets(twice: bool, index: Tensor, size: Any, *, out_int32: bool = False) -> Tensor:
    return torch.searchsorted(
        index, torch.arange(size + 1, device=index.device, dtype=index.dtype), out_int32=out_int32
    )


@stands_for(WEIGHT_NORM)
def _weight_norm(twice: bool, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


@stands_for(F.embedding_bag)
def _embedding_bag(twice: bool, input: Tensor, weight: Tensor, *, mode: str, **options: Any) -> Any:
    """For bags of one size."""
    if input.dim() != 2 or mode == "max" or any(options[name] for name in ("scale_grad_by_freq", "sparse")):
        return NotImplemented
    if any(options[name] is not None for name in ("offsets", "max_norm", "per_sample_weights", "padding_idx")):
        return NotImplemented
    return getattr(F.embedding(input, weight), mode)(1)


def _numbers(data: Any) -> list[Any]:
    return [number for part in data for number in _numbers(part)] if isinstance(data, (list, tuple)) else [data]


@stands_for(torch.tensor, torch.as_tensor)
def _tensor(
    twice: bool, data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False, **_: Any
) -> Any:
    numbers = _numbers(data)
    if not isinstance(data, Tensor) and any(is_symbolic(number) or isinstance(number, Tensor) for number in numbers):
        kinds = [
            number.dtype if isinstance(number, Tensor) else torch.tensor(example(number)).dtype for number in numbers
        ]
        dtype = dtype or functools.reduce(torch.promote_types, kinds)

        def stacked(part: Any) -> Tensor:
            if isinstance(part, (list, tuple)):
                return torch.stack(list(map(stacked, part)))
            if isinstance(part, Tensor):
                return part.detach().reshape(()).to(device or "cpu", dtype)
            return torch.full((), part, dtype=dtype, device=device)

        return stacked(data).requires_grad_(requires_grad)
    return NotImplemented


@stands_for(Tensor.new_tensor)
def _new_tensor(twice: bool, like: Tensor, data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    return _tensor(twice, data, dtype or like.dtype, device or like.device, **rest)


@stands_for(SEGMENT_REDUCE)
def _segment_reduce(
    twice: bool, data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0,
    initial: Any = None, **_: Any,
) -> Any:  # fmt: skip
    """PyG's `segment` and `softmax` call it when they are given `ptr`."""
    lengths, reduce = offsets.diff() if lengths is None else lengths, {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if axis or lengths.dim() != 1 or (initial is not None and reduce != "mean") or initial:
        return NotImplemented
    rows = [-1] + [1] * (data.dim() - 1)
    index = torch.repeat_interleave(lengths, output_size=data.shape[0]).long().view(rows).expand_as(data)
    empty = {"sum": 0, "mean": math.nan if initial is None else 0, "max": -math.inf, "min": math.inf, "prod": 1}[reduce]
    start, name = data.new_full((lengths.shape[0], *data.shape[1:]), empty), {"max": "amax", "min": "amin"}
    return start.scatter_reduce(0, index, data, name.get(reduce, reduce), include_self=False)


def _cofactors(matrices: Tensor) -> Tensor:
    a, b, c = matrices.unbind(-2)
    return torch.stack([torch.linalg.cross(b, c), torch.linalg.cross(c, a), torch.linalg.cross(a, b)], -2)


@stands_for(torch.det, Tensor.det, torch.linalg.det)
def _determinant(twice: bool, cells: Tensor) -> Any:
    """Of 3 × 3 matrices, as for a cell's volume. A GPU's solver waits for the host."""
    if cells.shape[-2:] != (3, 3):
        return NotImplemented
    a, b, c = cells.unbind(-2)
    return (a * torch.linalg.cross(b, c)).sum(-1)


@stands_for(torch.inverse, Tensor.inverse, torch.linalg.inv)
def _inverse(twice: bool, cells: Tensor) -> Any:
    if (determinant := _determinant(twice, cells)) is NotImplemented:
        return NotImplemented
    ASSERT((determinant != 0).all())
    return _cofactors(cells).mT / determinant[..., None, None]
