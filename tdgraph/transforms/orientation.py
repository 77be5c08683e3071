"""`RandomOrientation`."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from tdgraph.packed.model import Packed
from tdgraph.transforms.base import Builtin
from tdgraph.transforms.motion import MovesPositions, by_matrices


def _rotations(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[count, 3, 3], uniform: a random direction, a second at right angles to it, and their cross product."""
    one, other = torch.randn(2, count, 3, dtype=dtype, device=device)
    one = F.normalize(one)
    other = F.normalize(torch.linalg.cross(one, F.normalize(torch.linalg.cross(one, other))))
    return torch.stack([one, other, torch.linalg.cross(one, other)], 1)


class RandomOrientation(MovesPositions, Builtin):
    """Turns each graph by a uniformly random rotation: `pos`, `cell`, forces, stresses, and the listed fields.

    Any other floating field that has the shape of vectors or of a matrix must be listed, since a label that stays
    behind is wrong.

    Args:
        vectors: more fields of the shape [..., 3].
        tensors: more fields of the shape [..., 3, 3], or [..., 6] in the order xx, yy, zz, yz, xz, xy.
        invariant: fields that stay as they are, such as colours.
    """

    _knows_features = False

    def __init__(self, vectors: Iterable[str] = (), tensors: Iterable[str] = (), invariant: Iterable[str] = ()) -> None:
        self._list(vectors, tensors, invariant)

    def __repr__(self) -> str:
        lists = {"vectors": self.vectors, "tensors": self.tensors, "invariant": self.invariant}
        return f"{type(self).__name__}({', '.join(f'{name}={list(names)}' for name, names in lists.items() if names)})"

    def _apply(self, packed: Packed) -> Packed:
        is_double = any(column.dtype is torch.float64 for column in packed.columns.values())
        rotation = by_matrices(_rotations(len(packed), torch.float64 if is_double else torch.float32, packed.device))
        return self._move(packed, 3, rotation, rotation)
