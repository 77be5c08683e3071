"""Operations on segments, which are runs of rows given by offsets, and on edges.

Each operation has one file, with its checks, its formula in plain torch, and its autograd on a kernel. An eager call
goes through an `autograd.Function`. A traced one goes through a custom operator, which `torch.compile` keeps whole.
Both share one backward function, which differentiates the formula under `create_graph=True`.
"""

from tdgraph.ops.aggregation import aggregate
from tdgraph.ops.attention import segment_attention
from tdgraph.ops.broadcast import segment_broadcast
from tdgraph.ops.reduce import segment_reduce
from tdgraph.ops.softmax import segment_softmax

__all__ = ["aggregate", "segment_attention", "segment_broadcast", "segment_reduce", "segment_softmax"]
