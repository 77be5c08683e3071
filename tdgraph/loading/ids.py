"""`with_ids`: each graph's position in the loader's data set, as the field "graph_id"."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch

from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.transformed import Untransformed
from tdgraph.ops.segments import upload
from tdgraph.packed.model import Role

KEY = None, "graph_id"
PADDING = -1
_ROLE = Role()


def with_graph_ids(fetched: Any, ids: np.ndarray, is_padded: bool) -> Any:
    """`fetched` gains the field if it is a batch of graphs. One that awaits its transform gains it afterwards."""
    if isinstance(fetched, Untransformed):
        fetched.ids = ids
    elif isinstance(fetched, PackedBatch):
        packed = fetched.packed
        column = _column(ids, len(packed), is_padded, KEY in packed.schema.roles)
        fetched.packed = packed.updated({KEY: _ROLE}, {KEY: upload(column, packed.device)})
    elif isinstance(fetched, Batch):
        fetched[KEY[1]] = torch.from_numpy(_column(ids, fetched.num_graphs, False, KEY[1] in fetched))
    return fetched


def _column(ids: np.ndarray, count: int, is_padded: bool, is_taken: bool) -> np.ndarray:
    if is_taken:
        raise ValueError("The graphs have a field 'graph_id', which with_ids would replace. Rename it, or exclude it.")
    if count != len(ids) and not is_padded:
        raise ValueError(f"with_ids needs one graph for each item, and {len(ids)} items have {count}")
    return np.concatenate([ids, np.full(count - len(ids), PADDING)])
