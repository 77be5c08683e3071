"""`GraphBatch`: a thin face on `Packed`.

core.py holds the state, and leaves.py and face.py its jagged view. fields.py is the PyG side, and
tensorlike.py the operations of a tensor. graph_batch.py puts them together.
"""

from tdgraph.batch.graph_batch import GraphBatch, collate

__all__ = ["GraphBatch", "collate"]
