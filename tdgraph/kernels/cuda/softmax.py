"""`segment_softmax` on CUDA, by statistics."""

import functools

from tdgraph.kernels import statistics
from tdgraph.kernels.cuda.reduce import measure, spread

forward = functools.partial(statistics.softmax, measure, spread)
backward = functools.partial(statistics.softmax_backward, measure, spread)
