"""Operations on segments, which are runs of rows given by offsets, and on edges.

Segment `i` is the rows `ptr[i]:ptr[i + 1]`. `ptr` is int32 or int64. The segment operations share these conventions:

- An empty segment gives 0, or 1 for a product. NaN and infinities propagate. `var` and `std` divide by n. Tied maxima
  share the gradient.
- float16 and bfloat16 are accumulated in float32. Integers give an exact int64 sum and product, and keep their dtype in
  `max` and `min`.
- Results are bitwise identical across runs and thread counts, on the CPU and on CUDA. With the torch back end under
  `torch.compile`, this needs `torch.use_deterministic_algorithms(True)`. On CUDA, `"prod"` may round differently from
  run to run with that back end, or under `create_graph=True`.
- They have second derivatives, and compile under `torch.compile(fullgraph=True)` with dynamic sizes.
- Offsets that decrease or are out of range are an error on the CPU. On a GPU they are clamped, without an error.

**Back ends.** CPU tensors use numba, on torch's own OpenMP threads (one thread on Windows). CUDA tensors use Triton if
it is installed. All others use plain torch. The environment variable `TDGRAPH_BACKEND` forces one of `torch`, `numba`,
`triton` and `torch_scatter`; one that cannot run is an error.

Triton needs a C compiler, Python's headers and a cache that it can write (`TRITON_CACHE_DIR`). tdgraph checks these
once, at the first CUDA tensor. If one is missing, it falls back to plain torch, which is slower, and one warning names
the cause. `TDGRAPH_BACKEND=triton` skips that check, for a machine whose cache already holds every kernel that it
needs.

Triton compiles a kernel at its first use, for each dtype and combination of reductions. Feature sizes share kernels: in
float32, all sizes above 32 use one of three, for multiples of 4, other even sizes and odd sizes.
"""

# Each operation has one file, with its checks, its formula in plain torch, and its autograd on a kernel. An eager call
# goes through an `autograd.Function`. A traced one goes through a custom operator, which `torch.compile` keeps whole.
# Both share one backward function, which differentiates the formula under `create_graph=True`.

from tdgraph.ops.aggregation import aggregate
from tdgraph.ops.attention import segment_attention
from tdgraph.ops.broadcast import segment_broadcast
from tdgraph.ops.reduce import segment_reduce
from tdgraph.ops.softmax import segment_softmax

__all__ = ["aggregate", "segment_attention", "segment_broadcast", "segment_reduce", "segment_softmax"]
