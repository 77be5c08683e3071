"""Fixed shapes: append padding graphs that bring each set to a given size."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.ops.segments import Segments, host_offsets, offsets_of, upload
from tdgraph.packed.guesses import is_ambiguous, may_be_graph_level, undecided
from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, set_name
from tdgraph.packed.kinds import FIELD_NOTES
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import MAIN_LEVELS, same

Size = int | Mapping[Any, int] | None


class Padding:
    """The sizes to pad to. A size for nodes or edges is one for every type, or a dict by type.

    The first padding graph takes the padding rows, and any others are as small as their indices allow.
    A value that has one shape in all graphs, such as a cell, has it in the padding graphs too.
    """

    def __init__(
        self, nodes: Size = None, edges: Size = None, graphs: int | None = None, sets: Mapping[str, int] | None = None
    ) -> None:
        self.sizes = {"node": nodes, "edge": edges, "graph": graphs, **(sets or {})}
        for level, size in self.sizes.items():
            for count in size.values() if isinstance(size, Mapping) else [size or 0]:
                if not hasattr(count, "__index__") or operator.index(count) < 0:
                    raise ValueError(f"The size to pad {set_name((level, None))} to must be a count, not {count!r}")
        self._sets: dict[Key, tuple[SetKey, ...]] = {}  # of each field, and those that it points to
        self._schemas: tuple[Schema, Schema] | None = None

    def check_unambiguous(self, packed: Packed) -> None:
        """Raise for a field that would get other rows if it belonged to the graphs, or if it did not."""
        padded = {level for level, size in self.sizes.items() if size is not None} - {"graph"}
        for key, role in packed.schema.roles.items():
            if is_ambiguous(key, role) and any(level in padded for level, _ in (role.set, *role.alternatives)):
                raise undecided(key, role)
            if role.set[0] in padded and role.set[0] in MAIN_LEVELS and may_be_graph_level(packed, key):
                raise undecided(key, role._replace(alternatives=(GRAPH,)))

    def with_earlier_levels(self, packed: Packed) -> Packed:
        """`packed` with each guessed field in the set that it had in earlier batches, so that its shape holds."""
        roles, segments = {}, dict(packed.segments)
        for key, role in packed.schema.roles.items():
            if role.declared or (role.alternatives and role.set != GRAPH and key not in self._sets):
                continue
            now = (role.set, *role.points_to)
            before = self._sets.setdefault(key, now)
            for then, found in zip(before, now):
                if then not in segments:
                    segments[then] = Segments(packed.offsets(found), packed.device)
                if not same(host_offsets(segments[then]), packed.offsets(found)):
                    raise undecided(key, role._replace(guessed=True, set=found, alternatives=(then,)))
            if len(before) == len(now):
                roles[key] = role._replace(set=before[0], points_to=before[1:], alternatives=())
        result = packed.updated(roles, segments=segments)
        if len(result) > 1:  # one graph's guesses are put to the test by the batches that follow
            self.check_unambiguous(result)
        return result

    def _targets(self, sets: Mapping[SetKey, int]) -> dict[SetKey, int]:
        targets: dict[SetKey, int] = {}
        for level, size in self.sizes.items():
            if isinstance(size, Mapping):
                targets.update({(level, store): count for store, count in size.items()})
            elif size is not None:
                targets.update(dict.fromkeys([key for key in sets if key[0] == level] or [(level, None)], size))
        for key, size in targets.items():
            if key not in sets:
                raise ValueError(f"Cannot pad the {set_name(key)}: the batch has {', '.join(map(set_name, sets))}")
            if size < sets[key]:
                raise ValueError(f"Cannot pad to {size} {set_name(key)}: the batch has {sets[key]}")
        return targets

    def lengths(self, schema: Schema, totals: Mapping[SetKey, int]) -> dict[SetKey, np.ndarray]:
        """The sizes of the padding graphs, for a batch with `totals` rows in each set."""
        targets = self._targets(totals)
        for key, role in schema.roles.items():
            if (
                role.alternatives
                and role.set != GRAPH
                and not targets.keys().isdisjoint((role.set, *role.alternatives))
            ):
                raise undecided(key, role)
        count = targets.get(GRAPH, totals[GRAPH] + 1) - totals[GRAPH]
        lengths = {key: np.zeros(count, np.int64) for key in totals}
        for key, size in targets.items():
            if size > totals[key] and not count:
                raise ValueError(
                    f"Padding {set_name(key)} need a graph of their own. The batch has {totals[GRAPH]} graphs, "
                    f"so pad to at least {totals[GRAPH] + 1}."
                )
            lengths[key][:1] = size - totals[key]
        lengths[GRAPH][:] = 1
        for key, total in totals.items():
            if key[0] not in MAIN_LEVELS and key not in targets and _has_one_size(schema, key, total, totals[GRAPH]):
                lengths[key][:] = total // totals[GRAPH]
        links = [(key, role.set, target) for key, role in schema.roles.items() for target in role.points_to]
        for _ in links:  # a new row may itself be an index that needs a row
            settled = True
            for key, rows, target in links:
                lacking = (lengths[rows] > 0) & (lengths[target] == 0)
                if not lacking.any():
                    continue
                if target in targets:
                    needed = int(((lengths[rows] > 0) | (lengths[target] > 0)).sum())
                    if lengths[target].sum() < needed:
                        raise ValueError(
                            f"The padding of {field_name(key)} must point to padding {set_name(target)}. The batch "
                            f"has {totals[target]}, so pad to at least {totals[target] + needed}."
                        )
                    lengths[target][0] -= lacking.sum()
                lengths[target][lacking], settled = 1, False
            if settled:
                break
        return lengths

    def finish(self, packed: Packed, count: int, flat: bool) -> Packed:
        """Complete `packed`, whose tensors have zeros for the graphs after the first `count`, in place."""
        if self._schemas is None or self._schemas[0] is not packed.schema:
            self._schemas = packed.schema, self._with_masks(packed)
        schema, columns, device = self._schemas[1], {}, packed.device
        for key, role in schema.roles.items():
            column = packed.columns.get(key)
            if key not in packed.schema.roles:
                real = np.zeros(packed.segments[role.set].total, bool)
                real[: packed.offsets(role.set)[count]] = True
                column = upload(real, device)
            elif column is not None and not role.kind.is_tensor:
                column = role.kind.pad(key, column, role.dim, len(packed) - count)
            elif column is not None and role.points_to:
                _spread(column, role, packed, count, flat)
            if column is not None:
                columns[key] = column
        return Packed(schema, packed.segments, columns)

    def masks(self, packed: Packed) -> dict[Key, Role]:
        """The fields that padding adds."""
        return {
            (store, f"{level}_mask"): Role((level, store)) for level, store in packed.segments if level in self.sizes
        }

    def _with_masks(self, packed: Packed) -> Schema:
        roles, masks = packed.schema.roles, self.masks(packed)
        for key in masks:
            if key in roles:
                raise ValueError(f"The batch already has {field_name(key)}, which padding would replace")
        return packed.updated(masks, without=[key for key, role in roles.items() if role.kind is FIELD_NOTES]).schema


def _has_one_size(schema: Schema, set_key: SetKey, rows: int, graphs: int) -> bool:
    """Whether a further set only holds the rows of a vector or a matrix that each graph has."""
    users = [role for role in schema.roles.values() if set_key in (role.set, *role.points_to)]
    return (
        graphs > 0 and not rows % graphs and all(role.guessed and not (role.varies or role.points_to) for role in users)
    )


def _spread(column: Tensor, role: Role, packed: Packed, count: int, flat: bool) -> None:
    """Let the padding rows of an index go round the padding rows that they point to, so that none is crowded."""
    offsets = packed.offsets(role.set)[count:]
    graph = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    place = np.arange(offsets[0], offsets[-1]) - offsets[graph]
    tail = column.narrow(role.dim, int(offsets[0]), len(graph)).movedim(role.dim, -1)
    values = np.empty((math.prod(tail.shape[:-1]), len(graph)), np.int64)
    for which in range(len(values)):
        target = packed.offsets(role.points_to[which if len(role.points_to) > 1 else 0])[count:]
        values[which] = (place + which) % np.diff(target)[graph] + (target[graph] if flat else 0)
    tail.copy_(upload(values, column.device).view(tail.shape))


def pad(packed: Packed, padding: Padding) -> Packed:
    """A padded copy."""
    extra = padding.lengths(packed.schema, {key: rows.total for key, rows in packed.segments.items()})
    segments = {
        key: Segments(offsets_of(np.concatenate([packed.lengths(key), extra[key]])), packed.device) for key in extra
    }
    columns = dict(packed.columns)
    for key, column in packed.tensors().items():
        role = packed.schema.roles[key]
        columns[key] = role.kind.pad(key, column, role.dim, int(extra[role.set].sum()))
        if role.is_bounded and column.dtype.itemsize < 4:
            columns[key] = columns[key].long()
    return padding.finish(Packed(packed.schema, segments, columns), len(packed), flat=False)
