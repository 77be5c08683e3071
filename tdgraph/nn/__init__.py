"""PyG's pooling functions and layers with their own signatures, on tdgraph's kernels."""

from tdgraph.nn.attention import GATConv, GATv2Conv, TransformerConv
from tdgraph.nn.conv import GCNConv, GINConv, GINEConv, GraphConv, SAGEConv
from tdgraph.nn.dense import to_dense_adj
from tdgraph.nn.fusing import explain, fuse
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
