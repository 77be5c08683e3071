"""Compile what the Triton launchers would launch, for a GPU that need not be there.

    python tests/kernels/compile_triton.py 80 90

prints one JSON line for each architecture and launch, with the kernel's hash, its registers, its spills and the widths
of its loads in bits.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tdgraph.kernels import edges, gather, load
from tdgraph.kernels import statistics as stats


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton remembers a target for each device

    def get_current_stream(self, device):
        return 0


@functools.cache
def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = compiled.asm["ptx"]
    loads = re.findall(r"ld\.global(?:\.\w+)*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    return {
        "architecture": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "hash": compiled.hash,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loads": sorted({int(count or 1) * int(bits) for count, bits in loads}),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
    }


def compile_instead(kernel, grid):
    def launch(*args, **kwargs):
        for architecture in sys.argv[1:]:
            driver.set_active(AbsentGpu(int(architecture)))
            compiled = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            print(json.dumps({"kernel": kernel.__name__, **case, **describe(compiled)}), flush=True)

    return launch


def compile_neighbour_search():
    search, periodic, fps, triplets = (load("triton", name) for name in ("search", "periodic", "fps", "triplets"))
    x, numbers = torch.zeros(9, 3, dtype=torch.float64), torch.zeros(9, dtype=torch.int64)
    flags, bits = torch.zeros(9, dtype=torch.bool), search.as_bits(1.0)
    for fill in (False, True):
        search.within_kernel[1,](x, x, *[numbers] * 3, 3, 1, bits, 0, numbers, numbers, 9, fill, num_warps=1)
        given = x.float(), x.float(), flags, numbers, 9, 1, *[bits] * 4
        periodic.periodic_kernel[1,](*given, *[numbers] * 4, flags, 9, fill)
        triplets.triplets_kernel[1,](*[numbers] * 4, 9, 3, numbers, numbers, 9, fill, num_warps=1)
    search.nearest_kernel[1,](x, x, *[numbers] * 3, 3, 1, bits, 0, numbers, 9, search.MAX_CAP, num_warps=1)
    fps.farthest_points(x, *[numbers] * 4)


def compile_messages():
    kernels, x, index = load("triton", "messages"), torch.zeros(9, 64), torch.zeros(2, 9, dtype=torch.int64)
    positive, equal = edges.Gate(x, x, x, edges.POSITIVE, 0, 0.2), edges.Gate(x, x, x[:, :1], edges.EQUAL)
    for values, weight, target, reduce, gate in [
        (x.bfloat16(), None, 1, "sum", edges.Gate()),
        (x, x[:, :4], 1, "sum", positive),
        (x, None, 1, "sum", edges.Gate(x, None, x, edges.RECTIFIED)),
        (x[:, :1], None, 0, "min", edges.Gate()),
        (x, x[:, :1], edges.EDGE, "sum", equal),
    ]:
        kernels.gspmm(values, weight, index, 0, target, 9, reduce, gate, index.unbind(), index[0])
    kernels.gsddmm(x, x, index, edges.EDGE, 1, 4, positive, index[0])
    for q in (x.view(9, 4, 16), x.view(9, 1, 64).bfloat16()):
        load("triton", "attention").forward(q, q, q, index[0], index[0, 0], 0.1, 0.5)
        load("triton", "attention").backward(q, q, q, q, index[0], index[0, 0], 0.1, 0.5)


def compile_padded():
    norm, count = load("triton", "batch_norm"), torch.tensor(5)
    for dtype, width, relu in [(torch.float32, 64, True), (torch.bfloat16, 300, False), (torch.float64, 1, True)]:
        x = torch.zeros(9, width, dtype=dtype)
        vector, rows = (None, None) if width == 1 else (torch.zeros(width), count)
        _, statistics = norm.forward(x, rows, *[vector] * 4, 0.1, 1e-5, relu)
        norm.backward(x, x, rows, vector, vector, statistics, relu)
    index = torch.zeros(9, 2, dtype=torch.int64)
    load("triton", "padded_index").padded_index(index[:, 0], index[:, 0] > 0, count, 9, True, 16)
    load("triton", "padded_index").padded_index(index[0].int(), None, count, 1, False, 16)


if __name__ == "__main__":
    JITFunction.__getitem__ = compile_instead
    from tdgraph.kernels.cuda import reduce as segments

    jobs = {"sum": [stats.SUM], "max": [stats.MAX, stats.MAX_TIES], "all": list(range(stats.DOT + 1))}
    jobs["prod"] = [stats.PROD, stats.ZEROS]
    cases = [(job, width, torch.float32) for job in ("sum", "max") for width in (1, 3, 64, 256)]
    cases += [("all", 64, torch.float32), ("all", 1, torch.float64), ("sum", 3, torch.float16)]
    cases += [("max", 64, torch.bfloat16), ("sum", 300, torch.float32), ("prod", 3, torch.float32)]
    cases += [("sum", width, torch.float32) for width in range(100, 133)]
    for job, width, dtype in cases:
        case = {"job": job, "width": width, "dtype": str(dtype)}
        x, ptr = torch.zeros(1000, width, dtype=dtype), torch.tensor([0, 1000])
        found = segments.reduce_stats(x, ptr, jobs[job], x)
        grads = {
            stat: value for stat, value in found.items() if stat not in (stats.MAX_TIES, stats.MIN_TIES, stats.ZEROS)
        }
        segments.broadcast_grads(x, ptr, found, grads, x.shape, dtype, x)

    case = {"job": "neighbours", "width": None}
    compile_neighbour_search()

    case = {"job": "messages", "width": None}
    compile_messages()

    case = {"job": "padded", "width": None}
    compile_padded()

    case = {"job": "gather", "width": None}
    column = gather.Column([torch.zeros(2, 9, dtype=torch.int64)], 1, 0, (0,))
    plan = gather.Plan([[np.array([0, 9])]], [column], [True], torch.device("cpu"), load("triton", "gather"))
    plan.copy(*plan.locate(np.array([0])), [torch.int64])
