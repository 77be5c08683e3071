"""`GraphBatch`: the public interface to a `Packed`.

core.py holds the state, and tensordict_view.py with jagged.py shows it to tensordict. fields.py is the PyG side, and
tensorlike.py the operations of a tensor. graph_batch.py puts them together.
"""

from tdgraph.batch.graph_batch import GraphBatch, collate

__all__ = ["GraphBatch", "collate"]
