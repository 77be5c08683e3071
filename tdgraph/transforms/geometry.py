"""Transforms of positions, and edge features that are made of them."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import transforms as pyg

from tdgraph.ops.periodic import edge_vectors
from tdgraph.packed.keys import EDGE, NODE, SetKey, own_set
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import rebuild
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import (
    CELL,
    EDGE_ATTR,
    EDGE_SHIFT,
    POS,
    broadcast,
    edges,
    floating,
    has,
    largest,
    node_stores,
    optional,
    per_graph,
    pool,
    positions,
    required,
    with_columns,
)
from tdgraph.transforms.rows import shuffle_within


def times_matrices(packed: Packed, values: Tensor, set_key: SetKey, matrices: Tensor) -> Tensor:
    """`values` [rows, ..., D] @ their graph's matrix of `matrices` [B, D, D]. Autocast leaves it exact."""
    size = matrices.shape[-1]
    own = broadcast(packed, matrices.to(values.dtype), set_key).view(-1, *[1] * (values.dim() - 2), size, size)
    result = values[..., :1] * own[..., 0, :]
    for axis in range(1, size):
        result = result.addcmul_(values[..., axis : axis + 1], own[..., axis, :])
    return result


def _centred(packed: Packed, pos: Tensor, set_key: SetKey = NODE) -> Tensor:
    return pos - broadcast(packed, pool(packed, pos, set_key, "mean"), set_key)


def _uniform(packed: Packed, low: float, high: float) -> Tensor:
    """[B]"""
    return torch.rand(len(packed), device=packed.device) * (high - low) + low


class Center(Replacement, pyg.Center):
    """Moves the mean of each graph's `pos` to the origin."""

    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        stores = [store for store in node_stores(packed) if has(packed, (store, "pos"))]
        return rebuild(
            packed, {(each, "pos"): _centred(packed, positions(packed, each), own_set(each)) for each in stores}
        )


class NormalizeScale(Replacement, pyg.NormalizeScale):
    """Centres each graph's `pos`, and scales it into (-1, 1)."""

    _ignores_shifts = True
    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        pos = _centred(packed, positions(packed))
        return rebuild(packed, {POS: pos * (1 / largest(packed, pos.abs(), NODE) * 0.999999)})


class NormalizeRotation(Replacement, pyg.NormalizeRotation):
    """Turns each graph's `pos`, and its `normal`, onto the principal axes."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        pos, nodes = floating(positions(packed)), packed.segments[NODE]
        points = pos.to(torch.promote_types(pos.dtype, torch.float32))
        if 0 < self.max_points < nodes.max_length:
            points, used = points[shuffle_within(nodes)], (nodes.position < self.max_points)[:, None]
            mean = pool(packed, points * used, NODE, "sum") / nodes.lengths.clamp(1, self.max_points)[:, None]
            points = (points - broadcast(packed, mean, NODE)) * used
        else:
            points = _centred(packed, points)
        spread = pool(packed, points[:, :, None] * points[:, None], NODE, "sum")
        if not (finite := spread.isfinite().flatten(1).all(1)).all():
            raise BadGraph("'pos' of {graph} is not finite", int((~finite).nonzero()[0]))
        axes = torch.linalg.eigh(spread)[1]
        if self.sort:
            axes = axes.flip(2)
        else:  # PyG's order is that of the general solver, whose axes need not be orthogonal
            axes = axes.take_along_dim(torch.linalg.eigvals(spread.detach()).real.argsort().argsort()[:, None], 2)
        columns = {POS: times_matrices(packed, pos, NODE, axes)}
        if (normal := optional(packed, (None, "normal"), NODE)) is not None:
            columns[None, "normal"] = F.normalize(times_matrices(packed, normal, NODE, axes))
        return rebuild(packed, columns)


def _along_edges(packed: Packed, pos: Tensor) -> Tensor:
    """From each edge's source to its target."""
    index, shifts = edges(packed), optional(packed, EDGE_SHIFT, EDGE)
    if shifts is None or not has(packed, CELL):
        return pos.index_select(0, index[1]) - pos.index_select(0, index[0])
    return -edge_vectors(pos, index, shifts, per_graph(packed, CELL, (3, 3)), packed.segments[NODE].index)


class Distance(Replacement, pyg.Distance):
    """Appends each edge's length to `edge_attr`, by default as a share of its graph's longest."""

    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        values = torch.linalg.vector_norm(_along_edges(packed, positions(packed)), dim=1, keepdim=True)
        if self.norm:
            most = largest(packed, values.detach(), EDGE) if self.max is None else self.max
            values = (self.interval[1] - self.interval[0]) * (values / most) + self.interval[0]
        return with_columns(packed, EDGE_ATTR, values, self.cat)


class Cartesian(Replacement, pyg.Cartesian):
    """Appends each edge's source less its target to `edge_attr`, by default scaled into [0, 1] in each graph."""

    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        pos, (low, high) = required(packed, POS, NODE), self.interval
        pos = pos[:, None] if pos.dim() == 1 else positions(packed)
        values = -_along_edges(packed, pos)
        if self.norm:
            most = largest(packed, values.detach().abs(), EDGE) if self.max is None else self.max
            values = (high - low) * values / (2 * most) + (low + high) / 2
        return with_columns(packed, EDGE_ATTR, values, self.cat)


class Polar(Replacement, pyg.Polar):
    """Appends each edge's length and angle in the plane to `edge_attr`."""

    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        vectors = _along_edges(packed, positions(packed, widths=(2,)))
        length, (x, y) = torch.linalg.vector_norm(vectors, dim=1, keepdim=True), vectors.T.contiguous()
        angle = torch.atan2(y, x)[:, None]
        angle = angle + (angle < 0).to(angle.dtype) * (2 * math.pi)
        if self.norm:
            length, angle = (
                length / (largest(packed, length, EDGE) if self.max is None else self.max),
                angle / (2 * math.pi),
            )
        return with_columns(packed, EDGE_ATTR, torch.cat([length, angle], 1), self.cat, cast=False)


class RandomRotate(Replacement, pyg.RandomRotate):
    """Turns each graph's `pos` about `axis`, by an angle of its own within `degrees`."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        pos = floating(positions(packed, widths=(2, 3)))
        angle = _uniform(packed, *self.degrees).to(torch.promote_types(pos.dtype, torch.float32)) * (math.pi / 180)
        cos, sin = broadcast(packed, torch.stack([angle.cos(), angle.sin()], 1).to(pos.dtype), NODE).unbind(1)
        one, other = (0, 1) if pos.shape[1] == 2 else {0: (1, 2), 1: (2, 0)}.get(self.axis, (0, 1))
        axes = list(pos.unbind(1))
        axes[one], axes[other] = axes[one] * cos + axes[other] * sin, axes[other] * cos - axes[one] * sin
        return rebuild(packed, {POS: torch.stack(axes, 1)})


class RandomJitter(Replacement, pyg.RandomJitter):
    """Moves each node by at most `translate` along each axis."""

    _pyg_is_right = True

    def _apply(self, packed: Packed) -> Packed:
        is_number = isinstance(self.translate, (int, float))
        pos = floating(positions(packed, widths=() if is_number else (len(self.translate),)))
        reach = abs(self.translate) if is_number else pos.new_tensor(self.translate).abs()
        return rebuild(packed, {POS: pos + torch.empty_like(pos).uniform_(-1, 1).mul_(reach)})


class RandomFlip(Replacement, pyg.RandomFlip):
    """Mirrors each graph's `pos` along `axis`, with the probability `p`."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        pos = positions(packed)
        signs = pos.new_ones(len(packed), pos.shape[1])
        signs[:, self.axis] -= 2 * (_uniform(packed, 0, 1) < self.p)
        return rebuild(packed, {POS: pos * broadcast(packed, signs, NODE)})


class RandomScale(Replacement, pyg.RandomScale):
    """Multiplies each graph's `pos` by a factor of its own within `scales`."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        pos = floating(positions(packed))
        factors = _uniform(packed, *self.scales).to(pos.dtype)
        return rebuild(packed, {POS: pos * broadcast(packed, factors[:, None], NODE)})
