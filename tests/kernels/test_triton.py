"""What can be known of the Triton kernels from their compiled code, and what needs a GPU.

Their values are checked by the tests that take the `device` or `every_gather` fixture.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tdgraph import ops

pytest.importorskip("triton")
SOURCES = sorted((Path(ops.__file__).parents[1] / "kernels").glob("triton_*.py"))


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_well(architecture):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run([sys.executable, script, str(architecture)], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    launched = {
        line[4:].split("(")[0] for path in SOURCES for line in path.read_text().splitlines() if "_kernel(" in line
    }
    assert {each["kernel"] for each in compiled} == launched
    for each in compiled:
        # With all seven reductions at once, sm_80 spills two registers.
        assert not each["atomics"] and each["spilled"] <= (16 if each["job"] == "all" else 0), each
    for width in (1, 3, 64, 256):
        assert any(128 in each["loads"] for each in compiled if each["width"] == width and each["job"] == "sum")


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_kernels_name_nothing_from_typing(path):
    """Such a kernel compiles on Python 3.11, and not on 3.10."""
    assert not re.search(r"^(from|import) typing\b", path.read_text(), re.MULTILINE)


def everything(x, ptr):
    results = (*ops.segment_reduce(x, ptr, ("sum", "max", "std")), ops.segment_softmax(x, ptr))
    return (*results, *torch.autograd.grad(results, x, [each.detach() for each in results]))


def skewed(width):
    lengths = torch.cat([torch.randint(40, (3000,)), torch.tensor([1_000_000]), torch.randint(40, (3000,))])
    ptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torch.randn(int(ptr[-1]), width, device="cuda", requires_grad=True), ptr.cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 3, 64])
def test_repeatable_and_without_waiting(width):
    x, ptr = skewed(width)
    first = everything(x, ptr)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = everything(x, ptr)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
    for got, expected in zip(first, everything(x.detach().cpu().double().requires_grad_(), ptr.cpu())):
        torch.testing.assert_close(got.cpu().double(), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.gpu
def test_in_a_cuda_graph():
    x, ptr = (each.detach() for each in skewed(8))
    ops.segment_reduce(x, ptr, ("mean", "max"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = ops.segment_reduce(x, ptr, ("mean", "max"))
    x.normal_()
    ptr.floor_divide_(2)
    graph.replay()
    assert all(map(torch.equal, captured, ops.segment_reduce(x, ptr, ("mean", "max"))))


@pytest.mark.gpu
def test_bad_offsets_stay_in_bounds():
    x = torch.ones(5000, 3, device="cuda", requires_grad=True)
    for ptr in ([0, 1 << 40, 7], [-(1 << 40), 9, 3, 5000], [5000, 0]):
        results = everything(x, torch.tensor(ptr, device="cuda"))
        torch.cuda.synchronize()
        assert results[0].shape == (len(ptr) - 1, 3)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    rows = 2**25 + 9
    if torch.cuda.mem_get_info()[0] < rows * 64 * 2 * 3:
        pytest.skip("needs 13 GB")
    x = torch.zeros(rows, 64, dtype=torch.float16, device="cuda")
    x[-3:] = 1
    pooled = ops.segment_reduce(x.requires_grad_(), torch.tensor([0, rows - 1, rows], device="cuda"))
    assert pooled[:, 63].tolist() == [2, 1]
    assert torch.autograd.grad(pooled, x, pooled.detach())[0][-2:, 63].tolist() == [2, 1]
