"""Transforms of positions, and edge features that are made of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import transforms as pyg

from tdgraph.ops.periodic import edge_vectors
from tdgraph.packed.keys import EDGE, NODE, SetKey, store_set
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
from tdgraph.transforms.motion import LinearMap, MovesPositions, by_factors, by_matrices
from tdgraph.transforms.rows import shuffle_within

_NORMAL = (None, "normal")


class _Linear(MovesPositions, Replacement):
    """One of PyG's linear maps of `pos`. It takes PyG's arguments, and the three lists of `RandomOrientation`."""

    def __init__(
        self,
        *args: Any,
        vectors: Iterable[str] = (),
        tensors: Iterable[str] = (),
        invariant: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._list(vectors, tensors, invariant)

    def _can_use_pyg(self, data: Any) -> bool:
        return self._same_as_pyg and all(self._moves_only_pos(store) for store in data.stores)

    def _by_pyg(self, data: Any) -> Any:
        for store in data.stores:
            if names := self._known_to_move(store):
                raise ValueError(
                    f"{type(self).__name__} cannot move {names[0]!r} with this graph's 'pos', which must be a dense "
                    "tensor of the shape [nodes, dimensions]. Reshape it, or list that field in invariant=."
                )
        return super()._by_pyg(data)


def _centred(packed: Packed, pos: Tensor, set_key: SetKey = NODE) -> Tensor:
    return pos - broadcast(packed, pool(packed, pos, set_key, "mean"), set_key)


def _uniform(packed: Packed, low: float, high: float) -> Tensor:
    """[B]"""
    return torch.rand(len(packed), device=packed.device) * (high - low) + low


class Center(Replacement, pyg.Center):
    """Moves the mean of each graph's `pos` to the origin."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        stores = [store for store in node_stores(packed) if has(packed, (store, "pos"))]
        return rebuild(
            packed, {(store, "pos"): _centred(packed, positions(packed, store), store_set(store)) for store in stores}
        )


class NormalizeScale(_Linear, pyg.NormalizeScale):
    """Centres each graph's `pos`, and scales it into (-1, 1)."""

    _same_as_pyg = _only_scales = True

    def _apply(self, packed: Packed) -> Packed:
        pos = _centred(packed, positions(packed))
        factors = 1 / pool(packed, pos.abs(), NODE, "max").amax(1, keepdim=True) * 0.999999
        return self._move(rebuild(packed, {POS: pos}), pos.shape[1], by_factors(factors), None)


class NormalizeRotation(_Linear, pyg.NormalizeRotation):
    """Turns each graph's `pos` onto the principal axes."""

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
        rotation = by_matrices(axes)
        result = self._move(packed, pos.shape[1], rotation, rotation)
        if (normal := optional(result, _NORMAL, NODE)) is None or "normal" in self.invariant:
            return result
        return rebuild(result, {_NORMAL: F.normalize(normal)})


def _along_edges(packed: Packed, pos: Tensor) -> Tensor:
    """From each edge's source to its target."""
    index, shifts = edges(packed), optional(packed, EDGE_SHIFT, EDGE)
    if shifts is None or not has(packed, CELL):
        return pos.index_select(0, index[1]) - pos.index_select(0, index[0])
    return -edge_vectors(pos, index, shifts, per_graph(packed, CELL, (3, 3)), packed.segments[NODE].index)


class Distance(Replacement, pyg.Distance):
    """Appends each edge's length to `edge_attr`, by default as a share of its graph's longest."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        values = torch.linalg.vector_norm(_along_edges(packed, positions(packed)), dim=1, keepdim=True)
        if self.norm:
            most = largest(packed, values.detach(), EDGE) if self.max is None else self.max
            values = (self.interval[1] - self.interval[0]) * (values / most) + self.interval[0]
        return with_columns(packed, EDGE_ATTR, values, self.cat)


class Cartesian(Replacement, pyg.Cartesian):
    """Appends each edge's source less its target to `edge_attr`, by default scaled into [0, 1] in each graph."""

    _same_as_pyg = True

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

    _same_as_pyg = True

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


class RandomRotate(_Linear, pyg.RandomRotate):
    """Turns each graph's `pos` about `axis`, by an angle of its own within `degrees`."""

    def _apply(self, packed: Packed) -> Packed:
        pos = floating(positions(packed, widths=(2, 3)))
        angle = _uniform(packed, *self.degrees).to(torch.promote_types(pos.dtype, torch.float32)) * (math.pi / 180)
        one, other = (0, 1) if pos.shape[1] == 2 else {0: (1, 2), 1: (2, 0)}.get(self.axis, (0, 1))

        def turn(vectors: Tensor, parameters: Tensor) -> Tensor:
            axes, (cos, sin) = list(vectors.unbind(-1)), parameters.unbind(-1)
            first, second = axes[one], axes[other]
            axes[one], axes[other] = (first * cos).addcmul_(second, sin), (second * cos).addcmul_(first, sin, value=-1)
            return torch.stack(axes, -1)

        rotation = LinearMap(torch.stack([angle.cos(), angle.sin()], 1), turn)
        return self._move(packed, pos.shape[1], rotation, rotation)


class RandomJitter(Replacement, pyg.RandomJitter):
    """Moves each node by at most `translate` along each axis."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        is_number = isinstance(self.translate, (int, float))
        pos = floating(positions(packed, widths=() if is_number else (len(self.translate),)))
        reach = abs(self.translate) if is_number else pos.new_tensor(self.translate).abs()
        return rebuild(packed, {POS: pos + torch.empty_like(pos).uniform_(-1, 1).mul_(reach)})


class RandomFlip(_Linear, pyg.RandomFlip):
    """Mirrors each graph's `pos` along `axis`, with the probability `p`."""

    def _apply(self, packed: Packed) -> Packed:
        pos = positions(packed)
        signs = pos.new_ones(len(packed), pos.shape[1])
        signs[:, self.axis] -= 2 * (_uniform(packed, 0, 1) < self.p)
        mirroring = by_factors(signs)
        result = self._move(packed, pos.shape[1], mirroring, mirroring)
        return result if pos.is_floating_point() else rebuild(result, {POS: result.columns[POS].to(pos.dtype)})


class RandomScale(_Linear, pyg.RandomScale):
    """Multiplies each graph's `pos` by a factor of its own within `scales`."""

    def _apply(self, packed: Packed) -> Packed:
        factors = _uniform(packed, *self.scales)[:, None]
        mirroring = by_factors(factors.sign()) if min(self.scales) < 0 else None
        return self._move(packed, positions(packed).shape[1], by_factors(factors), mirroring)


class RandomShear(_Linear, pyg.RandomShear):
    """Shears each graph's `pos` by factors of its own, of at most `shear`."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        pos = floating(positions(packed))
        width, dtype = pos.shape[1], torch.promote_types(pos.dtype, torch.float32)
        matrices = pos.new_empty(len(packed), width, width, dtype=dtype).uniform_(-self.shear, self.shear)
        matrices.diagonal(0, 1, 2).fill_(1)
        return self._move(packed, width, by_matrices(matrices), None, by_matrices(torch.linalg.inv_ex(matrices)[0].mT))


class LinearTransformation(_Linear, pyg.LinearTransformation):
    """Multiplies each position by `matrix`."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        stores = [store for store in node_stores(packed) if has(packed, (store, "pos"))]
        if not stores:
            return packed
        width, given = len(self.matrix), [positions(packed, store) for store in stores]
        if wrong := [pos.shape[1] for pos in given if pos.shape[1] != width]:
            raise BadGraph(f"'pos' of {{graph}} has {wrong[0]} columns, and the matrix has {width}")
        matrix = self.matrix.to(packed.device, torch.promote_types(given[0].dtype, torch.float32))
        squares = (matrix[:, None] * matrix).sum(-1)
        scale = squares.diagonal().mean()

        def for_each_graph(matrix: Tensor) -> LinearMap:
            return by_matrices(matrix.expand(len(packed), -1, -1))

        # Whether it keeps angles, up to the digits that people type.
        if ((squares / scale - torch.eye(width, device=packed.device)).abs() < 1e-3).all():
            return self._move(packed, width, for_each_graph(matrix), for_each_graph(matrix / scale.sqrt()))
        return self._move(packed, width, for_each_graph(matrix), None, for_each_graph(torch.linalg.pinv(matrix).T))
