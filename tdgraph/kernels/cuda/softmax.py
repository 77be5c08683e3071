"""`segment_softmax` on CUDA, by statistics."""

import functools

from tdgraph.kernels import statistics
from tdgraph.kernels.cuda.reduce import broadcast_grads, reduce_stats

forward = functools.partial(statistics.softmax, reduce_stats, broadcast_grads)
backward = functools.partial(statistics.softmax_backward, reduce_stats, broadcast_grads)
