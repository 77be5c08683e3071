"""The operations of ops/surface.py on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.tools import inline, kernel


@inline
def _side(pos: Any, start: int, end: int) -> tuple[Any, Any, Any]:
    if not (0 <= start < len(pos) and 0 <= end < len(pos)):
        raise IndexError("index is out of range")
    to, origin = pos[end], pos[start]
    return np.float64(to[0]) - origin[0], np.float64(to[1]) - origin[1], np.float64(to[2]) - origin[2]


@kernel
def _choose(pos: Any, corners: Any, ptr: Any, draws: Any) -> tuple[Any, Any]:
    """pos: [N, 3], corners: [3, faces], ptr: [B + 1], draws: [B, K] in 0:1 -> faces [B, K] by area, and areas [B]."""
    bounds, totals, chosen = np.empty(ptr[-1]), np.zeros(len(draws)), np.zeros(draws.shape, np.int64)
    for s in range(len(draws)):
        for face in range(ptr[s], ptr[s + 1]):
            a, b, c = _side(pos, corners[0, face], corners[1, face])
            x, y, z = _side(pos, corners[0, face], corners[2, face])
            totals[s] += np.sqrt((b * z - c * y) ** 2 + (c * x - a * z) ** 2 + (a * y - b * x) ** 2) / 2
            bounds[face] = totals[s]
        for at in range(draws.shape[1]):
            face, left, target = ptr[s], ptr[s + 1] - ptr[s], draws[s, at] * totals[s]
            while left > 1:  # a bisection with no branch
                half = left >> 1
                face, left = face + half * (bounds[np.uint64(face + half - 1)] <= target), left - half
            chosen[s, at] = face
    return chosen, totals


@kernel
def _points(pos: Any, corners: Any, shares: Any) -> Any:
    """pos: [N, 3], corners: [3, K], shares: [2, K] of a face's two sides -> the points [K, 3]."""
    out = np.empty((corners.shape[1], 3), pos.dtype)
    for at in range(len(out)):
        origin = corners[0, at]
        one, other = _side(pos, origin, corners[1, at]), _side(pos, origin, corners[2, at])
        for axis in range(3):
            out[at, axis] = pos[origin, axis] + shares[0, at] * one[axis] + shares[1, at] * other[axis]
    return out


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def choose_faces(pos: Tensor, corners: Tensor, ptr: np.ndarray, draws: Tensor) -> tuple[Tensor, Tensor]:
    chosen, totals = _choose(*_arrays(pos, corners), ptr, *_arrays(draws))
    return torch.from_numpy(chosen), torch.from_numpy(totals)


def points_in_faces(pos: Tensor, corners: Tensor, shares: Tensor) -> Tensor:
    return torch.from_numpy(_points(*_arrays(pos, corners, shares)))
