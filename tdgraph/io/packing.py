"""Make a `GraphDataset` of a reader's flat arrays, with no `Data` for each graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from tdgraph.batch import GraphBatch
from tdgraph.datasets import GraphDataset
from tdgraph.packed.field import Field
from tdgraph.packed.keys import NODE
from tdgraph.packed.kinds import OBJECTS, objects
from tdgraph.packed.model import Role
from tdgraph.packed.roles import EDGE_NAMES, NODE_NAMES, Draft
from tdgraph.pyg import rules
from tdgraph.pyg.assemble import assemble

# A field's level, and its rows of all graphs; or a list with a Python value for each graph.
Column = tuple[str, Any]

_RESERVED = NODE_NAMES | EDGE_NAMES | {"row", "ptr", "num_nodes"}


def float_type() -> type:
    """That of torch's default dtype."""
    return np.float64 if torch.get_default_dtype() is torch.float64 else np.float32


def check_kept(keep: Collection[str], taken: Collection[str]) -> None:
    for name in keep:
        if name in taken or name in _RESERVED or name.startswith("_"):
            raise ValueError(f"keep= names {name!r}, which has another meaning on a graph. Rename it in the file.")


def as_dataset(columns: Mapping[str, Column], sizes: Mapping[str, np.ndarray], info: dict[str, Any]) -> GraphDataset:
    """`sizes` has [B] for "node", and perhaps for "edge". `edge_index` counts within each graph."""
    nodes, count = {NODE: sizes["node"]}, len(sizes["node"])
    drafts, fields = [], {}
    for name, (level, values) in columns.items():
        if isinstance(values, list):
            drafts.append(Draft((None, name), objects(values), Role(kind=OBJECTS)))
        else:
            role, lengths = Role(dim=int(name == "edge_index")), sizes.get(level, np.ones(count, np.int64))
            drafts.append(Draft((None, name), torch.from_numpy(values), role, lengths))
        if name == "edge_index":
            rules.find_targets(drafts[-1], nodes, False, None)
        elif name not in NODE_NAMES | EDGE_NAMES:
            fields[name] = Field(level)
    return GraphDataset(GraphBatch._of(assemble(Data, [None], count, drafts, nodes, fields)), info=info)
