"""Operators that are recorded as other operators, so that they need no rule of their own.

Each function takes the arguments by name, and may return `NotImplemented` to leave a call as it is. They run on fake
tensors, so a comparison of sizes becomes a guard.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals import dispatch
from tdgraph.internals.symbolic import SYMBOLIC
from tdgraph.static.errors import no_rule
from tdgraph.static.graph import as_list, unbind

aten = torch.ops.aten
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decompose(op: Any, args: dict[str, Any], has_rule: bool) -> Any:
    """The result of a call by ours, or else by torch's decomposition if `op` has no rule."""
    name = dispatch.schema(op).name
    if name in DECOMPOSITIONS and (result := DECOMPOSITIONS[name](op, **args)) is not NotImplemented:
        return result
    if dispatch.is_composite(op):
        positional, named = unbind(op, args)
        return op.decompose(*positional, **named)
    return NotImplemented if has_rule else _by_torch(op, args)


def _by_torch(op: Any, args: dict[str, Any]) -> Any:
    positional, named = unbind(op, args)
    return NotImplemented if (function := dispatch.decomposition(op)) is None else function(*positional, **named)


def decomposes(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_symbolic(*sizes: Any) -> bool:
    return any(isinstance(size, SYMBOLIC) for size in sizes)


# Constants. Only the shape of `self` counts, so the graph shows no use of it.


@decomposes("""zeros ones empty zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full
    empty_strided new_empty_strided empty_permuted scalar_tensor _efficientzerotensor fill""")
def _constant(op: Any, self: Any = None, size: Any = (), dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
    name = dispatch.schema(op).name
    fill = next((rest[key] for key in ("fill_value", "s", "value") if key in rest), int("ones" in name))
    if rest.get("layout") not in (None, torch.strided):
        raise no_rule(str(op))
    if self is not None:
        size, dtype, device = size if "new" in name else self.shape, dtype or self.dtype, device or self.device
    if isinstance(fill, Tensor):
        return fill.to(device, dtype).expand(size).clone()
    return aten.full.default(size, fill, dtype=dtype or torch.get_default_dtype(), device=device)


@decomposes("copy")
def _copy(op: Any, self: Tensor, src: Tensor, **_: Any) -> Tensor:
    return src.to(self).expand(self.shape).clone()


@decomposes("lift_fresh lift_fresh_copy")
def _lifted(op: Any, self: Tensor) -> Tensor:
    return self.clone()


# Slices. Rules get a dimension and a start that are not negative.


def _bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    def clamped(place: Any) -> Any:
        if place < 0:
            return place + size if place + size >= 0 else 0
        return size if (not is_symbolic(place) and place >= 1 << 62) or place > size else place

    start, end = 0 if start is None else clamped(start), size if end is None else clamped(end)
    return start, end if end >= start else start


def _is_same(given: tuple[Any, ...], wanted: tuple[Any, ...]) -> bool:
    return all(str(first) == str(second) for first, second in zip(given, wanted))


@decomposes("slice slice_scatter")
def _slice(op: Any, self: Tensor, dim: int, start: Any, end: Any, step: int, **source: Tensor) -> Any:
    wanted = dim % self.dim(), *_bounds(self.shape[dim], start, end)
    if _is_same((dim, start, end), wanted):
        return NotImplemented
    return op(self, *source.values(), *wanted, step)


@decomposes("select")
def _select(op: Any, self: Tensor, dim: int, index: Any) -> Any:
    if dim < 0 or index < 0:
        return op(self, dim % self.dim(), index + self.shape[dim] if index < 0 else index)
    return NotImplemented


@decomposes("select_scatter")
def _select_scatter(op: Any, self: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    index = index + self.shape[dim] if index < 0 else index
    return aten.slice_scatter.default(self, src.unsqueeze(dim), dim, index, index + 1)


@decomposes("slice_backward select_backward diagonal_backward")
def _spread(op: Any, grad_output: Tensor, input_sizes: Any, **place: Any) -> Tensor:
    scatter = getattr(aten, dispatch.schema(op).name.replace("backward", "scatter")).default
    return scatter(grad_output.new_zeros(input_sizes), grad_output, *place.values())


@decomposes("split unsafe_split")
def _split(op: Any, self: Tensor, split_size: Any, dim: int) -> Any:
    if isinstance(split_size, list):
        return _split_with_sizes(op, self, split_size, dim)
    count = int((self.shape[dim] + split_size - 1) // split_size) if self.shape[dim] > 0 else 1
    return [aten.slice.Tensor(self, dim, at * split_size, (at + 1) * split_size) for at in range(count)]


@decomposes("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(op: Any, self: Tensor, split_sizes: Any, dim: int) -> list[Tensor]:
    ends = list(itertools.accumulate(split_sizes))
    if ends[-1] != self.shape[dim]:
        raise ValueError("the sizes of a split do not add up")
    return [aten.slice.Tensor(self, dim, start, end) for start, end in zip([0, *ends], ends)]


@decomposes("unbind")
def _unbind(op: Any, self: Tensor, dim: int) -> list[Tensor]:
    return [self.select(dim, at) for at in range(self.shape[dim])]


@decomposes("stack")
def _stack(op: Any, tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@decomposes("_reshape_alias")
def _reshape_alias(op: Any, self: Tensor, size: Any, stride: Any) -> Tensor:
    return self.view(size)


@decomposes("view")
def _view(op: Any, self: Tensor, **how: Any) -> Any:
    if "dtype" in how:
        raise no_rule("view with a dtype")
    return NotImplemented


@decomposes("constant_pad_nd")
def _pad(op: Any, self: Tensor, pad: Any, value: Any) -> Tensor:
    for dim, before, after in zip(range(self.dim() - 1, -1, -1), pad[::2], pad[1::2]):
        if before < 0 or after < 0:
            cut = [-width if width < 0 else 0 for width in (before, after)]
            self, before, after = (
                aten.slice.Tensor(self, dim, cut[0], self.shape[dim] - cut[1]),
                before + cut[0],
                after + cut[1],
            )
        ends = [self.new_full([*self.shape[:dim], width, *self.shape[dim + 1 :]], value) for width in (before, after)]
        parts = [
            part for part, width in zip((ends[0], self, ends[1]), (before, 1, after)) if is_symbolic(width) or width
        ]
        self = torch.cat(parts, dim)
    return self


@decomposes("roll")
def _roll(op: Any, self: Tensor, shifts: Any, dims: Any) -> Tensor:
    if not dims:
        return _roll(op, self.reshape(-1), shifts, [0]).view(self.shape)
    for shift, dim in zip(shifts, dims):
        size = self.shape[dim]
        self = self.index_select(dim, (torch.arange(size, device=self.device) - shift) % torch.sym_max(size, 1))
    return self


# Masks and other sizes that the data gives.


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _check_broadcast(shape: Any, target: Any) -> None:
    """torch leaves this out for fake tensors, and a rule needs to know which sizes are equal."""
    for size, wanted in zip(shape[::-1], target[::-1]):
        if size != wanted and size != 1:
            raise ValueError("the shapes of an indexed write do not fit")


@decomposes("index_add index_copy index_reduce")
def _by_rows(op: Any, self: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Any:
    if source.dim():
        _check_broadcast(
            source.shape, [index.numel() if at == dim % self.dim() else size for at, size in enumerate(self.shape)]
        )
    return NotImplemented


@decomposes("index _unsafe_index index_put _unsafe_index_put")
def _index(op: Any, self: Tensor, indices: list[Any], values: Any = None, accumulate: bool = False) -> Any:
    plain = aten.index.Tensor if values is None else aten.index_put.default
    given = [index for index in indices if index is not None]
    if op is plain and not any(map(_is_mask, given)):
        if values is not None:
            _check_broadcast(values.shape, aten.index.Tensor(self, indices).shape)
        return NotImplemented
    columns: list[Any] = []
    for index in indices:
        if _is_mask(index) and index.shape != self.shape[len(columns) : len(columns) + index.dim()]:
            raise IndexError("the shape of a mask does not fit")
        if _is_mask(index) and len(given) == 1 and values is not None and not (accumulate or values.dim()):
            mask = index.bool().view([*index.shape, *[1] * (self.dim() - len(columns) - index.dim())])
            return torch.where(mask, values.to(self), self)
        columns += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return plain(self, columns) if values is None else plain(self, columns, values, accumulate)


@decomposes("repeat_interleave")
def _repeat_interleave(op: Any, repeats: Any, output_size: Any, **rest: Any) -> Any:
    if rest:
        return NotImplemented
    total = repeats.sum()
    dispatch.ASSERT((repeats >= 0).all() if output_size is None else (repeats >= 0).all() & (total == output_size))
    places = torch.arange(total.item() if output_size is None else output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@decomposes("bincount")
def _bincount(op: Any, self: Tensor, weights: Tensor | None, minlength: Any) -> Tensor:
    size: Any = torch.cat([self.long() + 1, self.new_full((1,), minlength, dtype=torch.int64)]).max().item()
    if weights is None or weights.dtype is not torch.float32:
        weights = torch.ones_like(self, dtype=torch.int64) if weights is None else weights.double()
    return weights.new_zeros(size).index_add(0, self.long(), weights)


@decomposes("_unique _unique2 unique_consecutive")
def _unique(op: Any, self: Tensor, dim: Any = None, return_inverse: bool = False, **rest: Any) -> Any:
    if dim is not None and self.dim() > 1:
        return NotImplemented
    values, places = self.reshape(-1), torch.arange(self.numel(), device=self.device)
    values, order = (values, places) if "sorted" not in rest else values.sort(stable=True)
    is_first = (places == 0) | (values != values.index_select(0, (places - 1).clamp(min=0)))
    starts, groups = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    inverse = places.scatter(0, order, groups).view(self.shape) if return_inverse else places.new_zeros(0)
    if "return_counts" not in rest:
        return values[starts], inverse
    counts = torch.zeros_like(starts).index_add(0, groups, torch.ones_like(groups))
    return values[starts], inverse, counts if rest["return_counts"] else places.new_zeros(0)


@decomposes("_is_all_true _is_any_true")
def _truth(op: Any, self: Tensor) -> Tensor:
    return self.all() if "all" in op.name() else self.any()


@decomposes("equal")
def _equal(op: Any, self: Tensor, other: Tensor) -> Any:
    return self.shape == other.shape and (self == other).all().item()


@decomposes("allclose")
def _allclose(op: Any, self: Tensor, other: Tensor, **tolerances: Any) -> Any:
    return torch.isclose(self, other, **tolerances).all().item()


@decomposes("isin")
def _isin(op: Any, assume_unique: bool, invert: bool, **pair: Any) -> Any:
    elements, candidates = pair.values()
    if not (isinstance(elements, Tensor) and isinstance(candidates, Tensor)):
        raise no_rule("isin with a number")
    ordered = candidates.reshape(-1).sort()[0]
    is_in = torch.searchsorted(ordered, elements, right=True) > torch.searchsorted(ordered, elements)
    return (is_in & (elements == elements)) ^ invert


# Statistics along dimensions that may be padded.


@decomposes("var std var_mean std_mean")
def _variance(
    op: Any, self: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False, **rest: Any
) -> Any:
    dims, name = as_list(dim) if dim else list(range(self.dim())), dispatch.schema(op).name
    if rest or not is_symbolic(count := math.prod(self.shape[at] for at in dims)):
        return NotImplemented
    wide = self.to(torch.promote_types(self.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    freedom = (wide.new_full((), count) - (1 if correction is None else correction)).clamp(min=0)
    spread = (wide - mean).square().sum(dims, keepdim) / freedom
    spread = (spread.sqrt() if name.startswith("std") else spread).to(self.dtype)
    return (spread, mean.view(spread.shape).to(self.dtype)) if name.endswith("mean") else spread


@decomposes("aminmax")
def _aminmax(op: Any, self: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return self.amin(dims, keepdim), self.amax(dims, keepdim)


@decomposes("max min")
def _extreme(op: Any, self: Tensor, **rest: Any) -> Any:
    """Their overloads with two tensors are pointwise operators by another name."""
    return getattr(torch, f"{dispatch.schema(op).name}imum")(self, rest["other"]) if "other" in rest else NotImplemented


@decomposes("normal")
def _normal(op: Any, mean: Any, std: Any, size: Any = None, generator: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return aten.randn.default(size, **options) * std + mean
    if isinstance(std, Tensor):
        dispatch.ASSERT((std >= 0).all())
    return torch.randn_like(mean + std) * std + mean
