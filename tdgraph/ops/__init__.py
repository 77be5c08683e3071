"""Operations on segments: runs of rows, given by offsets."""

from tdgraph.ops.functional import segment_broadcast, segment_reduce, segment_softmax

__all__ = ["segment_broadcast", "segment_reduce", "segment_softmax"]
