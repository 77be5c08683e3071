"""Compile what the searches with a capacity would launch, for a GPU that need not be there.

    python -m tests.neighbors.compile_padded 80 90

The tensors have no memory, so it fails if a search reads a value on the host, or mixes in a tensor of the host's.
"""

import math

import torch
from triton.runtime import JITFunction

from tdgraph import kernels
from tdgraph.ops import fps, nearest_first, periodic, search, triplets
from tests.kernels import compile_triton


def run(operator, *args):
    """Its Python function. An ordinary call on such tensors would only work out the shapes."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


def empty(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def describe(compiled, plain=compile_triton.describe):
    return {**plain(compiled), "fused": "fma.rn.f64" in compiled.asm["ptx"]}


if __name__ == "__main__":
    compile_triton.describe = describe
    JITFunction.__getitem__, compile_triton.case = compile_triton.compile_instead, {}
    kernels.backend_for = lambda tensor: "triton"
    few, many, ptr = empty(90, 3, dtype=torch.float32), empty(9000, 3, dtype=torch.float32), empty(3)
    for points, cutoff, cap in [(few, 2.0, 32), (many, 2.0, 32), (few, math.inf, 8), (many, math.inf, 999)]:
        run(search.padded_search, points, None, ptr, ptr, cutoff, cap, True, 500)
    for cap in (12, periodic.NO_CAP):
        cell, pbc = empty(2, 3, 3, dtype=torch.float32), empty(2, 3, dtype=torch.bool)
        run(periodic.padded_periodic_edges, few, 5.0, cell, pbc, ptr, cap, 500)
    run(fps.padded_farthest_points, few, ptr, empty(2), empty(2), 50)
    run(triplets.padded_triplets, empty(2, 70), empty(70, 3), empty(), empty(), 30, 500)
    run(nearest_first.padded_nearest_first, empty(2, 70), few, few, True)
