"""Points on meshes. `pos` is floating [N, 3], and `corners` is int64 [3, faces]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.checks import needs_grad
from tdgraph.ops.reduce import segment_reduce
from tdgraph.ops.segments import Segments, host_offsets


def _kernel(pos: Tensor) -> Any:
    return pos.dtype in (torch.float32, torch.float64) and kernels.eager_kernel("surface", pos)


def sides(pos: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """From each face's first corner to the other two."""
    origin, one, other = (pos.index_select(0, corner) for corner in corners)
    return one - origin, other - origin


def choose_faces(pos: Tensor, corners: Tensor, faces: Segments, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The faces [B, n] at the shares `draws` (float64 [B, n]) of each mesh's area; and those areas [B]."""
    if pos.is_mps:  # which has no float64, so the draws and the areas stay on the host
        chosen, areas = choose_faces(pos.detach().cpu(), corners.cpu(), Segments(host_offsets(faces)), draws)
        return chosen.to(pos.device), areas
    if corners.shape[1] == faces.total and (kernel := _kernel(pos)):
        return kernel.choose_faces(pos, corners, host_offsets(faces), draws)
    areas = torch.linalg.vector_norm(torch.linalg.cross(*sides(pos.detach().double(), corners)), dim=1) / 2
    totals, starts, stops = segment_reduce(areas, faces.ptr), faces.ptr[:-1, None], faces.ptr[1:, None]
    bounds = torch.nn.functional.pad((areas / totals[faces.index]).cumsum(0), (1, 0))
    chosen = torch.searchsorted(bounds, bounds[starts].lerp(bounds[stops], draws), right=True) - 1
    return chosen.clamp(starts, stops - 1), totals


def points_in_faces(pos: Tensor, corners: Tensor, shares: Tensor) -> Tensor:
    """[faces, 3]: each face's first corner, plus `shares` [2, faces] of its two `sides`."""
    if not needs_grad(pos) and (kernel := _kernel(pos)):
        return kernel.points_in_faces(pos, corners, shares)
    (one, other), shares = sides(pos, corners), shares.to(pos.dtype)
    return pos.index_select(0, corners[0]) + shares[0, :, None] * one + shares[1, :, None] * other
