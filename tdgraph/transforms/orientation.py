"""`RandomOrientation`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, steps
from tdgraph.packed.model import Packed
from tdgraph.packed.roles import USUAL_LEVELS, is_constant
from tdgraph.packed.unchecked import rebuild
from tdgraph.transforms.base import Builtin
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import missing
from tdgraph.transforms.geometry import times_matrices

_STRESSES = ("stress", "virial", "virials")  # they turn too, even as the six numbers of Voigt's notation


def _rotations(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[count, 3, 3], uniform: a random direction, a second at right angles to it, and their cross product."""
    one, other = torch.randn(2, count, 3, dtype=dtype, device=device)
    one = F.normalize(one)
    other = F.normalize(torch.linalg.cross(one, F.normalize(torch.linalg.cross(one, other))))
    return torch.stack([one, other, torch.linalg.cross(one, other)], 1)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class RandomOrientation(Builtin):
    """Turns each graph by a uniformly random rotation: its `pos`, the rows of its `cell`, and the named fields.

    Any other floating field whose last dimension is 3 must be listed too, since a force that stays behind is a
    wrong label.

    Args:
        vectors: fields of the shape [..., 3], such as forces and dipoles.
        tensors: fields of the shape [..., 3, 3], such as stresses.
        invariant: fields that stay as they are, such as colours.
    """

    def __init__(self, vectors: Iterable[str] = (), tensors: Iterable[str] = (), invariant: Iterable[str] = ()) -> None:
        self.vectors, self.tensors, self.invariant = _names(vectors), _names(tensors), _names(invariant)
        listed = [*self.vectors, *self.tensors, *self.invariant]
        if twice := [name for name in listed if listed.count(name) > 1]:
            raise ValueError(f"{twice[0]!r} is listed twice")

    def __repr__(self) -> str:
        lists = {"vectors": self.vectors, "tensors": self.tensors, "invariant": self.invariant}
        return f"{type(self).__name__}({', '.join(f'{name}={list(each)}' for name, each in lists.items() if each)})"

    def _apply(self, packed: Packed) -> Packed:
        ranks = {"pos": 1, "cell": 1} | dict.fromkeys(self.vectors, 1) | dict.fromkeys(self.tensors, 2)
        ranks |= dict.fromkeys(self.invariant, 0)
        turned, seen = {}, set()
        for key, role in packed.schema.roles.items():
            name = key[1] if len(key) == 2 or key[1] in ranks else ".".join(steps((None, *key[1:])))
            seen.add(name)
            if role.kind.is_field and ranks.get(name):
                turned[key] = ranks[name]
            elif role.kind.is_field and name not in ranks and _may_turn(packed, key):
                raise BadGraph(
                    f"{field_name(key)} of {{graph}} may have to turn with 'pos'. "
                    f"List it in vectors=, tensors= or invariant=."
                )
        for name in ("pos", *self.vectors, *self.tensors):
            if name not in seen:
                raise missing((None, name))
        rows = {key: _as_rows(packed, key, 2 if key[1] == "cell" else rank) for key, rank in turned.items()}
        is_double = any(values.dtype is torch.float64 for values, _ in rows.values())
        matrices, columns = _rotations(len(packed), torch.float64 if is_double else torch.float32, packed.device), {}
        for key, (values, set_key) in rows.items():
            for _ in range(turned[key]):
                values = times_matrices(packed, values, set_key, matrices)
                values = values.mT if turned[key] == 2 else values
            dim = packed.schema.roles[key].dim
            columns[key] = values.reshape(packed.columns[key].movedim(dim, 0).shape).movedim(0, dim)
        return rebuild(packed, columns)


def _may_turn(packed: Packed, key: Key) -> bool:
    role, column = packed.schema.roles[key], packed.columns[key]
    if not role.kind.is_tensor:
        first = column[0]
        return isinstance(first, np.ndarray) and first.dtype.kind == "f" and first.shape[-1:] == (3,)
    if not column.is_floating_point():
        return False
    if column.dim() > 1 or key[-1] in _STRESSES:
        return column.movedim(role.dim, 0).shape[-1] == 3 or key[-1] in _STRESSES
    is_of_rows = role.set[0] in ("node", "edge") and (not role.guessed or role.varies or key[-1] in USUAL_LEVELS)
    return not is_of_rows and bool((packed.lengths(role.set) == 3).all())


def _as_rows(packed: Packed, key: Key, rank: int) -> tuple[Tensor, SetKey]:
    """[rows, ..., 3] or [rows, ..., 3, 3], and the set of those rows. A graph's own vector or matrix is one row."""
    role, wanted = packed.schema.roles[key], (3,) * rank
    if not role.kind.is_tensor or not packed.columns[key].is_floating_point():
        raise BadGraph(f"{field_name(key)} of {{graph}} must be a floating tensor to be turned")
    values, lengths = packed.columns[key].movedim(role.dim, 0), packed.lengths(role.set)
    if values.dim() > rank and values.shape[-rank:] == wanted:
        return values, role.set
    if is_constant(lengths) and values.numel() == len(packed) * 3**rank:
        return values.reshape(len(packed), *wanted), GRAPH
    shape = [int(lengths[0]), *values.shape[1:]]
    raise BadGraph(f"{field_name(key)} of {{graph}} has the shape {shape}, which does not end in {list(wanted)}")
