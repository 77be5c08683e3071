"""Edits for the library's own results, which are right by construction: nothing here looks at a value.

Columns are in the packed layout, so an index counts within its graph. Users' values go through edit.py.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.segments import Segments
from tdgraph.packed.keys import NODE, NOTES, Key, SetKey
from tdgraph.packed.kinds import NODE_COUNT
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import MAIN_LEVELS, node_anchor

REAL_NODES: Key = (None, "num_nodes", NOTES)


def rebuild(
    packed: Packed,
    columns: Mapping[Key, Tensor],
    offsets: Mapping[SetKey, np.ndarray] | None = None,
    roles: Mapping[Key, Role] | None = None,
) -> Packed:
    """`packed` with other values, and perhaps other rows.

    Args:
        columns: among them every field of a set in `offsets`, and every index into a set whose rows have moved.
        offsets: int64 [B + 1], for each set whose rows have changed.
        roles: of the fields that are new or have another role.
    """
    segments = {key: Segments(set_offsets, packed.device) for key, set_offsets in (offsets or {}).items()}
    notes = [(*key, NOTES) for key in columns if (*key, NOTES) in packed.columns]
    if NODE in segments and REAL_NODES in packed.columns:
        notes.append(REAL_NODES)
    return packed.updated(roles, columns, segments, without=notes)


def take_rows(column: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`index_select`, for int64 `rows` within range. torch's is slow on an `edge_index`."""
    is_index = dim == 1 and column.dim() == 2 and column.dtype is torch.int64
    if is_index and (kernel := kernels.eager_kernel("index", column)):
        return torch.from_numpy(kernel.take(column.numpy(), rows.numpy()))
    return column.index_select(dim, rows)


def normalize_sets(packed: Packed, before: Packed) -> Packed:
    """After an edit: keep the numbers of nodes where no field implies them, and drop unused sets."""
    roles, counts = packed.schema.roles, {}
    for set_key, segments in packed.segments.items():
        if set_key[0] != "node":
            continue
        store = set_key[1]
        store_roles = {key[1]: role for key, role in roles.items() if key[0] == store and len(key) == 2}
        anchor = store_roles.get(node_anchor(name for name, role in store_roles.items() if role.kind.is_tensor))
        known = segments.total or any(role.set == set_key for role in before.schema.roles.values())
        if known and "num_nodes" not in store_roles and (anchor is None or anchor.set != set_key):
            counts[store, "num_nodes"] = Role(kind=NODE_COUNT)
    used = {key for role in roles.values() for key in (role.set, *role.points_to, *role.alternatives)}
    kept = {key: rows for key, rows in packed.segments.items() if key in used or key[0] in MAIN_LEVELS}
    return Packed(packed.updated(counts).schema, kept, packed.columns)
