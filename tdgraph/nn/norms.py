"""torch's norms, reductions and scatters over the real rows alone.

Each takes the tracker and then the arguments of the function that it stands in for. It returns None where that
function is right as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph.kernels.statistics import accumulator
from tdgraph.nn.masks import Tracker, refuse_lost
from tdgraph.nn.provenance import UNRELATED, Axis


def real_values(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """A mask that broadcasts to `x`, and is False for the padding along `axes`."""
    masks = (axis.mask(x.shape[axis.dim]).view(-1, *[1] * (x.dim() - 1 - axis.dim)) for axis in axes)
    return functools.reduce(torch.logical_and, masks).to(x.device)


def _moments(x: Tensor, real: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, with zeros for padding; that mean; and the number of values in each mean."""
    wide = torch.where(real, x.to(accumulator(x.dtype)), 0)
    count = real.expand([size if dim in dims else 1 for dim, size in enumerate(x.shape)]).sum().to(wide.dtype)
    mean = wide.sum(dims, keepdim=True) / count.clamp(min=1)
    return torch.where(real, wide - mean, 0), mean, count


def batch_norm(
    tracker: Tracker, input: Tensor, running_mean: Tensor | None = None, running_var: Tensor | None = None,
    weight: Tensor | None = None, bias: Tensor | None = None, training: bool = False, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:  # fmt: skip
    tag, dims = tracker.tag(input), [0, *range(2, input.dim())]
    if not training or tag.lost or not tag.on(dims):  # the tracker refuses one that is lost
        return None
    with tracker.paused():
        real = real_values(input, tag.on(dims))
        centred, mean, count = _moments(input, real, dims)
        var = centred.square().sum(dims, keepdim=True) / count.clamp(min=1)
        with torch.no_grad():
            for running, value in ((running_mean, mean), (running_var, var * count / (count - 1).clamp(min=1))):
                if running is not None:  # as in torch, a batch without rows leaves it as it is
                    running.lerp_(torch.where(count > 0, value.flatten().to(running.dtype), running), momentum)
        scale = (var + eps).rsqrt()
        scale = scale if weight is None else scale * weight.view(scale.shape)
        out = centred * scale if bias is None else torch.addcmul(bias.view(scale.shape), centred, scale)
        out = torch.where(real, out, out.detach()).to(input.dtype)
    return tracker.mark(out, tag)


def instance_norm(
    tracker: Tracker, input: Tensor, running_mean: Tensor | None = None, running_var: Tensor | None = None,
    weight: Tensor | None = None, bias: Tensor | None = None, use_input_stats: bool = True, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:  # fmt: skip
    if len(input) == 1:
        return batch_norm(tracker, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if use_input_stats and running_mean is not None and tracker.tag(input).on([0]):
        raise ValueError("ignore_padding cannot leave the padding out of the running statistics of 'instance_norm'.")
    return None


def _reduction(
    name: str, tracker: Tracker, input: Tensor, dim: Any = None, *args: Any, keepdim: bool = False, **options: Any
) -> Any:
    if isinstance(dim, Tensor) or "other" in options or not (input.is_floating_point() and input.numel()):
        return None
    is_spread = name in ("var", "std")
    if is_spread and isinstance(dim, bool):
        dim, args = None, (dim,)
    given = dict(zip(("unbiased", "keepdim") if is_spread else ("keepdim",), args)) | options
    dim, keepdim = given.pop("axis", dim), given.pop("keepdim", given.pop("keepdims", keepdim))
    dims = [d % input.dim() for d in ([dim] if isinstance(dim, int) else dim or range(input.dim()))]
    tag = tracker.tag(input)
    if 0 in dims and (keepdim or is_spread or name == "mean"):
        refuse_lost(tag, name)
    if not tag.on(dims):
        return None
    with tracker.paused():
        real = real_values(input, tag.on(dims))
        if is_spread or name == "mean":
            centred, out, count = _moments(input, real, dims)
            if is_spread:
                correction = given.get("correction")
                correction = int(given.get("unbiased", True)) if correction is None else correction
                out = centred.square().sum(dims, keepdim=True) / (count - correction)
            out = (out.sqrt() if name == "std" else out).to(given.get("dtype") or input.dtype)
            out = out if keepdim else out.squeeze(dims)
            out = out if given.get("out") is None else given["out"].copy_(out)
        else:
            filled = torch.where(real, input, 0 if name == "sum" else math.inf if "min" in name else -math.inf)
            out = getattr(torch, name)(filled, **({} if dim is None else {"dim": dim, "keepdim": keepdim}), **given)
    rest = tag.moved(lambda d: None if d in dims else d if keepdim else d - sum(gone < d for gone in dims))
    for part in out if isinstance(out, tuple) else [out]:
        tracker.mark(part, rest)
    return out


def _scatter(name: str, tracker: Tracker, input: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Any:
    """Where `index` may put padding in one group with real rows, as a vector of types does, a spare row takes it."""
    dim, tag = dim % input.dim(), tracker.tag(index)
    source = args[0] if args else options.get("src", options.get("source"))
    axes = tag.on([dim if index.dim() > 1 else 0])
    if tag is UNRELATED and tracker.tag(source).on([dim]) and not tracker.tag(input).on([dim]):
        raise ValueError(
            f"'{name}' groups padded rows by an index that does not come from the batch, so ignore_padding cannot "
            "tell what its groups count. Make the index a field of the graphs, or compute it within the block."
        )
    if tag.targets or not axes:
        return None
    size = input.shape[dim]
    with tracker.paused():
        wider = torch.cat([input, input.new_zeros((*input.shape[:dim], 1, *input.shape[dim + 1 :]))], dim)
        diverted = torch.where(real_values(index, axes), index, size)
        out = getattr(wider, name.removesuffix("_"))(dim, diverted, *args, **options).narrow(dim, 0, size)
        out = input.copy_(out) if name.endswith("_") else out.contiguous()
    before = tracker.tag(input)
    return tracker.mark(out, before if before.on([dim]) else before._replace(lost=name))


def _unique(tracker: Tracker, input: Tensor, *args: Any, **options: Any) -> Any:
    """`HeteroBatchNorm` updates the running statistics of the types that occur."""
    tag = tracker.tag(input)
    if input.dim() != 1 or tag.targets or not tag.axes or any(args[1:]) or options.get("return_inverse"):
        return None
    with tracker.paused():
        return torch.unique(input[real_values(input, tag.axes)], *args, **options)


STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.batch_norm: batch_norm,
    torch.nn.functional.instance_norm: instance_norm,
    torch.unique: _unique,
    Tensor.unique: _unique,
}
for _name in ("sum", "mean", "var", "std", "max", "min", "amax", "amin"):
    for _owner in (torch, Tensor):
        STAND_INS[getattr(_owner, _name)] = functools.partial(_reduction, _name)
for _name in ("scatter_add", "scatter_reduce", "index_add", "index_reduce"):
    for _owner, _form in ((torch, _name), (Tensor, _name), (Tensor, _name + "_")):
        STAND_INS[getattr(_owner, _form)] = functools.partial(_scatter, _form)
