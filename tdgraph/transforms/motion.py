"""Find the fields that belong to the positions, such as a cell or forces, and move them with `pos`."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops import segment_broadcast
from tdgraph.ops.segments import Segments
from tdgraph.packed.keys import GRAPH, Key, field_name, steps, store_set
from tdgraph.packed.kinds import OBJECTS
from tdgraph.packed.model import Packed
from tdgraph.packed.roles import USUAL_LEVELS, same
from tdgraph.packed.unchecked import rebuild
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import floating, missing


class Quantity(enum.Enum):
    """How a field depends on the axes."""

    INVARIANT = enum.auto()
    LENGTH = enum.auto()  # vectors that are mapped as `pos` is
    CELL = enum.auto()  # likewise, with one for each axis
    TENSOR = enum.auto()  # matrices, mapped on both sides
    DIRECTION = enum.auto()  # vectors that turn with `pos`, and that no scaling changes
    NORMAL = enum.auto()  # likewise, but a shear has a rule for them
    STRESS = enum.auto()  # matrices that turn with `pos`, and that no scaling changes


_BY_NAME = {
    "pos": Quantity.LENGTH,
    **dict.fromkeys(("cell", "unit_cell", "lattice"), Quantity.CELL),
    **dict.fromkeys(("pbc", "edge_shift", "unit_shifts", "cell_offsets"), Quantity.INVARIANT),
    **dict.fromkeys(("frac_coords", "scaled_positions"), Quantity.INVARIANT),
    **dict.fromkeys(("random_walk_pe", "laplacian_eigenvector_pe"), Quantity.INVARIANT),
}
_BY_LAST_WORD = {
    **dict.fromkeys(("force", "forces", "velocity", "velocities", "dipole", "dipoles"), Quantity.DIRECTION),
    **dict.fromkeys(("normal", "normals"), Quantity.NORMAL),
    **dict.fromkeys(("stress", "stresses", "virial", "virials"), Quantity.STRESS),
}
_WORDS_OF_LENGTHS = {"pos", "positions", "coords", "shifts", "offsets", "vec", "vector", "vectors", "cell", "lattice"}
_WORDS_OF_LENGTHS |= {"displacement", "displacements"}
_FEATURES = frozenset({"x", "edge_attr", "color", "colors", "rgb"})
_LABELS = (Quantity.DIRECTION, Quantity.NORMAL, Quantity.STRESS)

# ASE's order of a symmetric matrix is xx, yy, zz, yz, xz, xy.
_FROM_VOIGT, _TO_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2], [0, 4, 8, 5, 2, 1]


@functools.lru_cache(maxsize=1024)
def _read_name(key: Key) -> tuple[str, Quantity | None, bool]:
    """The name by which a field is listed, what that says it is, and whether it hints at lengths."""
    name = ".".join(steps((None, *key[1:])))
    words = re.split(r"[^a-z]+", name.lower())
    return name, _BY_NAME.get(name) or _BY_LAST_WORD.get(words[-1]), not _WORDS_OF_LENGTHS.isdisjoint(words)


class LinearMap:
    """A linear map for each graph.

    Args:
        parameters: [B, P].
        formula: the image of vectors [rows, ..., D], from those and their graphs' parameters [rows, 1, ..., P].
    """

    def __init__(self, parameters: Tensor, formula: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.parameters, self.formula = parameters, formula
        self._spread: dict[tuple[int, torch.dtype], tuple[Segments, Tensor]] = {}

    def __call__(self, vectors: Tensor, rows: Segments) -> Tensor:
        if (slot := (id(rows), vectors.dtype)) not in self._spread:
            self._spread[slot] = rows, segment_broadcast(self.parameters.to(vectors.dtype), rows.ptr, rows.total)
        spread = self._spread[slot][1]
        return self.formula(
            vectors, spread[(slice(None), *[None] * (vectors.dim() - 2))] if vectors.dim() > 2 else spread
        )


def _times_matrix(vectors: Tensor, entries: Tensor) -> Tensor:
    """No matrix product, which autocast would round."""
    matrix_rows = entries.split(vectors.shape[-1], -1)
    result = vectors[..., :1] * matrix_rows[0]
    for axis in range(1, len(matrix_rows)):
        result = result.addcmul_(vectors[..., axis : axis + 1], matrix_rows[axis])
    return result


def by_matrices(matrices: Tensor) -> LinearMap:
    """`vectors @ matrix`, for `matrices` [B, D, D]."""
    return LinearMap(matrices.flatten(1), _times_matrix)


def by_factors(factors: Tensor) -> LinearMap:
    """`factors` is [B, 1], or [B, D] with one for each axis."""
    return LinearMap(factors, torch.mul)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class MovesPositions:
    """What the transforms that map `pos` linearly have in common.

    Attributes:
        _knows_features: as in PyG, `x`, `edge_attr` and colours stay as they are, whatever their width.
        _only_scales: it changes no direction.
    """

    vectors: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    invariant: tuple[str, ...] = ()
    _knows_features, _only_scales = True, False

    def _list(self, vectors: Iterable[str], tensors: Iterable[str], invariant: Iterable[str]) -> None:
        self.vectors, self.tensors, self.invariant = _names(vectors), _names(tensors), _names(invariant)
        listed = [*self.vectors, *self.tensors, *self.invariant]
        if twice := [name for name in listed if listed.count(name) > 1]:
            raise ValueError(f"{twice[0]!r} is listed twice")

    def _listed(self) -> dict[str, Quantity]:
        lists = {Quantity.LENGTH: self.vectors, Quantity.TENSOR: self.tensors, Quantity.INVARIANT: self.invariant}
        return {name: quantity for quantity, names in lists.items() for name in names}

    def _moves_only_pos(self, fields: Mapping[str, Any]) -> bool:
        """Whether one graph has nothing that may move with `pos`, so that PyG's transform is right."""
        for name, value in fields.items():
            _, quantity, hints_at_length = _read_name((None, name))
            if name == "pos" or name in _FEATURES or name in self.invariant:
                continue
            if self._only_scales:
                stays = quantity is not Quantity.CELL and not hints_at_length
            else:
                stays = isinstance(value, (str, int, float)) or (
                    isinstance(value, Tensor) and not (quantity or (value.is_floating_point() and value.numel() > 1))
                )
            if not stays:
                return False
        return not (self.vectors or self.tensors)

    def _known_to_move(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that move with `pos`, by the lists or by what they say."""
        still = (None, Quantity.INVARIANT, *_LABELS * self._only_scales)
        listed = self._listed()
        return [name for name in names if name != "pos" and listed.get(name, _read_name((None, name))[1]) not in still]

    def _move(
        self,
        packed: Packed,
        width: int,
        lengths: LinearMap,
        directions: LinearMap | None,
        normals: LinearMap | None = None,
    ) -> Packed:
        """`packed` after a map of its space of `width` dimensions.

        Args:
            lengths: the map itself.
            directions: its rotation or mirroring. None for a mere scaling, and for a shear.
            normals: for a shear, and only then: what it does to the normals of a surface.
        """
        listed, columns, seen = self._listed(), {}, set()
        is_scaling = directions is None and normals is None
        for key, role in packed.schema.roles.items():
            if role.points_to or not role.kind.is_field:
                continue
            name, quantity, hints_at_length = _read_name(key)
            name = key[1] if key[1] in listed else name
            seen.add(name)
            is_listed = name in listed
            if is_listed and (quantity is not Quantity.CELL or listed[name] is Quantity.INVARIANT):
                quantity = listed[name]
            if quantity is None:
                is_plain = not hints_at_length if is_scaling else self._knows_features and name in _FEATURES
                if not is_plain and _may_move(packed, key, width, not self._knows_features):
                    raise _unlisted(key, "may have to turn with 'pos'")
                continue
            if quantity is Quantity.INVARIANT or (is_scaling and quantity in _LABELS):
                continue
            if (layout := _as_rows(packed, key, quantity, width, is_listed)) is None:
                continue
            linear = (
                lengths if quantity not in _LABELS else directions or (normals if quantity is Quantity.NORMAL else None)
            )
            if linear is None:
                raise _unlisted(key, "turns with 'pos', but has no rule for a map that shears or stretches")
            values = _mapped(*layout, linear, quantity, width)
            if linear is normals:
                values = torch.nn.functional.normalize(values, dim=-1) * layout[0].norm(dim=-1, keepdim=True)
            column = packed.columns[key]
            is_as_stored = values.shape == column.shape and not role.dim
            columns[key] = (
                values if is_as_stored else values.reshape(column.movedim(role.dim, 0).shape).movedim(0, role.dim)
            )
        for name in ("pos", *self.vectors, *self.tensors):
            if name not in seen:
                raise missing((None, name))
        return rebuild(packed, columns)


def _unlisted(key: Key, fault: str) -> BadGraph:
    return BadGraph(f"{field_name(key)} of {{graph}} {fault}. List it in vectors=, tensors= or invariant=.")


def _mapped(values: Tensor, rows: Segments, linear: LinearMap, quantity: Quantity, width: int) -> Tensor:
    if quantity not in (Quantity.TENSOR, Quantity.STRESS):
        return linear(values, rows)
    if values.shape[-1] == width:
        return linear(linear(values, rows).mT, rows).mT
    is_voigt = values.shape[-1] == len(_TO_VOIGT)
    matrices = (values[..., _FROM_VOIGT] if is_voigt else values).unflatten(-1, (width, width))
    entries = _mapped(matrices, rows, linear, quantity, width).flatten(-2)
    return entries[..., _TO_VOIGT] if is_voigt else entries


def _python_numbers(value: Any) -> tuple[tuple[int, ...], bool]:
    """The shape of an array or of nested lists of numbers, and whether they are floating. () for anything else."""
    if isinstance(value, np.ndarray):
        return (value.shape, value.dtype.kind == "f") if value.dtype.kind in "iuf" else ((), False)
    if not isinstance(value, (list, tuple)) or not value:
        return (), False
    if isinstance(value[0], (int, float, np.number)) and not isinstance(value[0], bool):
        return (len(value),), any(isinstance(number, (float, np.floating)) for number in value)
    shape, is_floating = _python_numbers(value[0])
    return shape and (len(value), *shape), is_floating


def _nodes(packed: Packed, key: Key) -> np.ndarray:
    """[B]: the sizes of the nodes of the field's type, or zeros."""
    known = (set_key := store_set(key[0])) in packed.segments
    return packed.lengths(set_key) if known else np.zeros(len(packed), np.int64)


def _may_move(packed: Packed, key: Key, width: int, any_matrix: bool) -> bool:
    """Whether a field of an unknown name has the shape of vectors; or, if `any_matrix`, that of a flat matrix."""
    role, column = packed.schema.roles[key], packed.columns[key]
    flat_sizes = (width, 6, 9) if any_matrix else (width,)
    if role.kind is OBJECTS:
        shape, is_floating = _python_numbers(column[0])
        is_flat = len(shape) == 1 and shape[0] in (*flat_sizes, width * _nodes(packed, key)[0])
        return is_floating and (is_flat or shape[-1:] == (width,))
    if not role.kind.is_tensor or not column.is_floating_point():
        return False
    if column.dim() > 1:
        last = column.shape[-1] if not role.dim else column.movedim(role.dim, 0).shape[-1]
        return last == width or (last in flat_sizes and role.set == GRAPH)
    is_of_rows = role.set[0] in ("node", "edge") and (not role.guessed or role.varies or key[-1] in USUAL_LEVELS)
    if is_of_rows or role.set == GRAPH:
        return False
    lengths = packed.lengths(role.set)
    return any((lengths == size).all() for size in flat_sizes) or same(lengths, width * _nodes(packed, key))


def _as_rows(
    packed: Packed, key: Key, quantity: Quantity, width: int, is_listed: bool
) -> tuple[Tensor, Segments] | None:
    """A field as [rows, ..., D], or as matrices [rows, ..., D, D], [rows, ..., D * D] or [rows, ..., 6].

    Returns it with the graphs' shares of those rows; or None if it only has such a name, as a scalar stress does.
    """
    role, column = packed.schema.roles[key], packed.columns[key]
    if not role.kind.is_tensor:
        if is_listed or key[1] == "pos" or math.prod(_python_numbers(column[0])[0]) > 1:
            raise BadGraph(f"{field_name(key)} of {{graph}} must be a dense tensor to move with 'pos'")
        return None
    has_exact_name = key[-1] in _BY_NAME or key[-1] in _BY_LAST_WORD
    if not (is_listed or column.is_floating_point() or (has_exact_name and column.dtype is not torch.bool)):
        return None
    values, rows = floating(column.movedim(role.dim, 0) if role.dim else column), packed.segments[role.set]
    is_matrix, is_cell = quantity in (Quantity.TENSOR, Quantity.STRESS), quantity is Quantity.CELL
    flat_sizes = (9, 6) if width == 3 else (width * width,)
    if is_matrix and values.dim() > 1:
        if values.shape[-1] in flat_sizes or (values.dim() > 2 and values.shape[-2:] == (width, width)):
            return values, rows
    elif values.dim() > 1 and values.shape[-1] == width and not is_cell:
        return values, rows
    lengths, columns, graphs = packed.lengths(role.set), math.prod(values.shape[1:]), packed.segments[GRAPH]
    sizes, is_flat = lengths * columns, columns == 1 or (values.dim() == 2 and (lengths == 1).all())
    is_of_rows = columns == 1 and role.set[0] in ("node", "edge")
    may_be_vectors = is_flat and not (is_matrix or is_cell or (is_of_rows and role.declared))
    if may_be_vectors and (same(sizes, width * _nodes(packed, key)) or (is_listed and not (sizes % width).any())):
        return values.reshape(-1, width), Segments(packed.offsets(role.set) * columns // width, packed.device)
    own_sizes = flat_sizes if is_matrix else (width * width,) if is_cell else (width,)
    is_one_value = bool((sizes == sizes[0]).all()) and sizes[0] in own_sizes
    if is_one_value and (is_listed or not is_of_rows):
        if is_flat and is_matrix:
            return values.reshape(len(packed), -1), graphs
        if is_flat or (values.shape[-1] == width and sizes[0] == width * width):
            return values.reshape(len(packed), -1, width), graphs
    is_scalar = is_of_rows and (not is_one_value or role.varies or not role.guessed)
    if not is_listed and (
        is_scalar or (sizes == 1).all() or (is_cell and not column.is_floating_point() and columns == 1)
    ):
        return None
    shape = [int(lengths[0]), *values.shape[1:]]
    wanted = [width, width] if is_matrix or is_cell else [width]
    raise BadGraph(
        f"{field_name(key)} of {{graph}} has the shape {shape}, which does not end in {wanted}, so it cannot move "
        f"with 'pos'. Reshape it, or list it in invariant=."
    )
