"""The private attributes of PyG's graph objects, for code that walks them as plain objects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

# Of a storage or a batch: what differs from batch to batch, and holds a value for each graph.
BOOKKEEPING = frozenset({"_slice_dict", "_inc_dict", "_num_nodes"})


def counted_places(batch: Any) -> Iterator[tuple[Any, str, int | None, Any]]:
    """The sizes in a `Batch` that depend on its graphs: a dict, a name in it, a tensor's dimension, and a store."""
    for store in batch.stores:
        if "_num_graphs" in store.__dict__:
            yield store.__dict__, "_num_graphs", None, store._key
        for name, value in store._mapping.items():
            if isinstance(value, Tensor) and value.dim() and not value.is_nested:
                dim = batch.__cat_dim__(name, value, store)
                yield store._mapping, name, dim % value.dim() if isinstance(dim, int) else 0, store._key
            elif name == "num_nodes" and type(value) is int:
                yield store._mapping, name, None, store._key
