"""Operators that move entries about. Where padding would come between real rows, those are gathered instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from tdgraph.static.graph import Node, Size, Value, varies
from tdgraph.static.padder import Padder, along, rule
from tdgraph.static.sizes import Grid, normal, product


def take(pad: Padder, tensor: Tensor, dim: int, places: Tensor) -> Tensor:
    """`index_select` for computed places, of which only the real ones need be in range."""
    return tensor.index_select(dim, places.clamp(0, tensor.shape[dim] - 1))


@rule("t transpose permute unsqueeze diagonal")
def permute(pad: Padder, node: Node) -> Tensor:
    return pad.run(node)


@rule("squeeze")
def squeeze(pad: Padder, node: Node) -> Tensor:
    """The recording says which dimensions went, as a capacity may be 1 by chance."""
    return pad[node["self"]].reshape(pad.shape(node.out.shape))


@rule("expand")
def expand(pad: Padder, node: Node) -> Tensor:
    x, shape = node["self"], node.out.shape
    kept = [1 if size == 1 else wanted for size, wanted in zip(x.shape, shape[len(shape) - len(x.shape) :])]
    return pad.fit(pad[x], kept).expand(pad.shape(shape))


def _strides_of_padding(shape: Sequence[Size]) -> set[Size]:
    """For each padded dimension, the number of entries from there on."""
    shape = [normal(part) for size in shape for part in (size.args if isinstance(size, Grid) else [size])]
    return {product(shape[dim:]) for dim, size in enumerate(shape) if varies(size)}


def is_plain_reshape(before: Sequence[Size], after: Sequence[Size]) -> bool:
    """Whether the padded tensor can be reshaped as it is, as from [N, 4, 8] to [4 * N, 8]."""
    return _strides_of_padding(before) == _strides_of_padding(after)


@rule("view _unsafe_view")
def view(pad: Padder, node: Node) -> Tensor:
    x, before, after = pad[node["self"]], list(node["self"].shape), list(node.out.shape)
    capacities = pad.shape(after)
    if is_plain_reshape(before, after) and x.numel() == product(capacities):
        return x.reshape(capacities)
    # Whole rows are moved: the longest fixed tail that both shapes end in.
    tails = [
        {product(shape[dim:]): dim for dim in range(len(shape), -1, -1) if not any(map(varies, shape[dim:]))}
        for shape in (before, after)
    ]
    width = max(tails[0].keys() & tails[1].keys())
    if not x.numel():
        return x.new_zeros(capacities)
    places = _reshaped_places(pad, tuple(before[: tails[0][width]]), tuple(after[: tails[1][width]]))
    return take(pad, x.reshape(-1, width), 0, places).view(capacities)


def _reshaped_places(pad: Padder, before: tuple[Size, ...], after: tuple[Size, ...]) -> Tensor:
    """For each entry of the padded shape `after`, its flat place in the padded shape `before`."""
    real: Any = torch.zeros((), dtype=torch.int64, device=pad.device)
    for dim, size in enumerate(after):
        positions = along(pad.positions(size), dim, len(after))
        real = real * pad.count(size) + positions if dim else positions
    real, places, stride = real.reshape(-1), [], 1
    for size in before[:0:-1]:
        divisor = pad.count(size).clamp(min=1) if varies(size) else size
        places.append(real % divisor if stride == 1 else real % divisor * stride)
        real, stride = real // divisor, stride * pad.capacity(size)
    return sum(places, real if stride == 1 else real * stride)


def rows(pad: Padder, x: Value, dim: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """`length` rows of `x`, from `start`, which is not negative."""
    if varies(start):
        return take(pad, pad[x], dim, pad.positions(length) * step + pad.count(start))
    return torch.ops.aten.slice(pad[x], dim, start, start + pad.capacity(length) * step, step)


@rule("slice")
def slice_(pad: Padder, node: Node) -> Tensor:
    return rows(pad, node["self"], node["dim"], node["start"], node.out.shape[node["dim"]], node["step"])


@rule("select")
def select(pad: Padder, node: Node) -> Tensor:
    x, dim, place = node["self"], node["dim"], node["index"]
    pad.require(place >= 0)
    pad.require(place < x.shape[dim])
    return pad.fit(rows(pad, x, dim, place, 1), [*x.shape[:dim], 1, *x.shape[dim + 1 :]]).squeeze(dim)


@rule("slice_scatter")
def slice_scatter(pad: Padder, node: Node) -> Tensor:
    x, part, dim, start, step = node["self"], node["src"], node["dim"], node["start"], node["step"]
    values = pad.fit(pad[part], [*x.shape[:dim], part.shape[dim], *x.shape[dim + 1 :]])
    if not any(map(varies, (x.shape[dim], part.shape[dim], start))):
        return pad.run(node, src=values)
    if not values.shape[dim]:
        return pad[x]
    offsets = pad.positions(x.shape[dim]) - pad.count(start)
    places = offsets if step == 1 else offsets // step
    is_inside = (offsets >= 0) & (places < pad.count(part.shape[dim]))
    is_inside = is_inside if step == 1 else is_inside & (offsets % step == 0)
    return torch.where(along(is_inside, dim, len(x.shape)), take(pad, values, dim, places), pad[x])


@rule("diagonal_scatter")
def diagonal_scatter(pad: Padder, node: Node) -> Tensor:
    diagonal = pad[node["self"]].diagonal(node["offset"], node["dim1"], node["dim2"])
    return pad.run(node, src=pad.fit(pad[node["src"]], diagonal.shape))


@rule("cat")
def cat(pad: Padder, node: Node) -> Tensor:
    shape = node.out.shape
    dim = node["dim"] % len(shape)
    parts = [part for part in node["tensors"] if len(part.shape) == len(shape)]  # torch skips those of the shape [0]
    joined = torch.cat([pad.fit(pad[part], [*shape[:dim], part.shape[dim], *shape[dim + 1 :]]) for part in parts], dim)
    places, end = pad.positions(shape[dim]), sympy.S.Zero
    for part in parts[:-1]:
        end += (size := part.shape[dim])
        if varies(size):  # the rows that follow skip this part's padding
            gap = pad.count(normal(pad.capacity(size) - size))
            places = torch.addcmul(places, (pad.positions(shape[dim]) >= pad.count(end)).long(), gap)
    return joined if places is pad.positions(shape[dim]) else take(pad, joined, dim, places)


@rule("flip")
def flip(pad: Padder, node: Node) -> Tensor:
    x = pad[node["self"]]
    for dim in node["dims"] if x.dim() else ():
        size = node.out.shape[dim]
        x = take(pad, x, dim, pad.count(size - 1) - pad.positions(size)) if varies(size) else x.flip(dim)
    return x


@rule("repeat")
def repeat(pad: Padder, node: Node) -> Tensor:
    shape = node.out.shape
    before = (1,) * (len(shape) - len(node["self"].shape)) + node["self"].shape
    x = pad[node["self"]].reshape(pad.shape(before))
    for dim, (size, wanted) in enumerate(zip(before, shape)):
        if size not in (wanted, 1):
            x = take(pad, x, dim, pad.positions(wanted) % pad.count_tensor(size).clamp(min=1))
    return x.expand(pad.shape(shape))
