"""PyG's pooling functions and layers with their own signatures, on tdgraph's kernels.

All but `to_dense_adj` and `GPSConv` accept an unsorted index. The layers are fused subclasses of PyG's: they have the
same arguments, `state_dict` and results, and keep no tensor of messages. A call that the fused path does not cover
takes PyG's own. `fuse` converts a model that exists, and `explain` says which of its layers are fused.
"""

from tdgraph.nn.attention import GATConv, GATv2Conv, TransformerConv
from tdgraph.nn.conv import GCNConv, GINConv, GINEConv, GraphConv, SAGEConv
from tdgraph.nn.convert import explain, fuse
from tdgraph.nn.dense import to_dense_adj
from tdgraph.nn.gps import GPSConv
from tdgraph.nn.padding import ignore_padding
from tdgraph.nn.pool import Pool, global_add_pool, global_max_pool, global_mean_pool, softmax, to_dense_batch

__all__ = [
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GPSConv",
    "GraphConv",
    "Pool",
    "SAGEConv",
    "TransformerConv",
    "explain",
    "fuse",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "ignore_padding",
    "softmax",
    "to_dense_adj",
    "to_dense_batch",
]
