"""What can be known of the Triton kernels from their compiled code, and what needs a GPU.

Their values are checked by the tests that take the `device` or `every_gather` fixture.
"""

import collections
import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_geometric.data import Batch, Data

from tdgraph import DataLoader, Field, collate, kernels, ops
from tdgraph.kernels import gather, statistics
from tests.graphs import L, assert_same_value

triton = pytest.importorskip("triton")
SOURCES = sorted((Path(ops.__file__).parents[1] / "kernels" / "cuda").glob("[a-z]*.py"))


def compiled_for(*architectures):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run([sys.executable, script, *map(str, architectures)], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_kernel_compiles_well():
    compiled = compiled_for(80, 90)
    for architecture in (80, 90):
        assert_compiled_well([launch for launch in compiled if launch["architecture"] == architecture])


def assert_compiled_well(compiled):
    launched = {
        line[4:].split("(")[0] for path in SOURCES for line in path.read_text().splitlines() if "_kernel(" in line
    }
    assert {launch["kernel"] for launch in compiled} == launched
    for launch in compiled:
        # With all seven reductions at once, sm_80 spills two registers.
        assert not launch["atomics"] and launch["spilled"] <= (16 if launch["job"] == "all" else 0), launch
    for width in (1, 3, 64, 256):
        assert any(128 in launch["loads"] for launch in compiled if launch["width"] == width and launch["job"] == "sum")
    assert_widths_of_one_alignment_share_their_kernels(compiled)


def assert_widths_of_one_alignment_share_their_kernels(compiled):
    hashes = collections.defaultdict(set)
    for launch in compiled:
        if launch["job"] == "sum" and launch["width"] >= 64:
            alignment = math.gcd(launch["width"], 4)
            hashes[launch["kernel"], alignment].add(launch["hash"])
            assert alignment < 4 or 128 in launch["loads"], launch
    assert [len(distinct) for distinct in hashes.values()] == [1] * 9  # three kernels, three alignments


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_kernels_name_nothing_from_typing(path):
    """Such a kernel compiles on Python 3.11, and not on 3.10."""
    assert not re.search(r"^(from|import) typing\b", path.read_text(), re.MULTILINE)


def everything(x, ptr):
    results = (*ops.segment_reduce(x, ptr, ("sum", "max", "std")), ops.segment_softmax(x, ptr))
    return (*results, *torch.autograd.grad(results, x, [result.detach() for result in results]))


def skewed(width):
    lengths = torch.cat([torch.randint(40, (3000,)), torch.tensor([1_000_000]), torch.randint(40, (3000,))])
    ptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torch.randn(int(ptr[-1]), width, device="cuda", requires_grad=True), ptr.cuda()


@pytest.fixture
def interpreted(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setenv("TDGRAPH_BACKEND", "triton")


def recorded(monkeypatch, module, name):
    """Replaces a kernel, so that its launches are noted and not run."""
    kernel = mock.MagicMock()
    monkeypatch.setattr(module, name, kernel)
    return kernel.__getitem__


def grids(launches):
    return [call.args[0] for call in launches.call_args_list]


@pytest.mark.parametrize("width", [16 * 65_535 + 1, 64 * 65_535 + 1, 2**31 + 4])
def test_the_grids_of_wide_rows_fit_cuda(monkeypatch, width):
    segments = kernels.load("triton", "reduce")
    launches = [recorded(monkeypatch, segments, f"{name}_kernel") for name in ("reduce", "merge", "broadcast")]
    x, ptr = torch.empty(300, width, device="meta"), torch.tensor([0, 300], device="meta")
    segments.broadcast_grads(x, ptr, {}, segments.reduce_stats(x, ptr, [statistics.SUM]), x.shape, x.dtype)
    for kernel in launches:
        ((_, *across),) = grids(kernel)
        shape = kernel.return_value.call_args.kwargs
        assert max(across) <= 65_535 and math.prod(across) * shape["C"] >= width
        assert shape["units"] * shape["UNIT"] == width and (shape["units"] >= 2**31) == (width >= 2**31)


@pytest.mark.parametrize("count", [1, 40_000])
def test_the_grids_of_many_lanes_fit_cuda(monkeypatch, count):
    launches = recorded(monkeypatch, kernels.load("triton", "gather"), "gather_kernel")
    column = gather.Column([torch.empty(70_000, 0)], 1, 0)
    plan = gather.Plan([[np.array([0, 0])]], [column], [False], torch.device("cpu"), kernels.load("triton", "gather"))
    plan.copy(*plan.locate(np.zeros(count, np.int64)), [torch.float32])
    assert all(max(grid[1:]) <= 65_535 and math.prod(grid) < 2**31 for grid in grids(launches))
    assert sum(grid[1] for grid in grids(launches)) == 70_000


def test_rows_that_are_wider_than_one_axis(interpreted, monkeypatch):
    monkeypatch.setattr(kernels.load("triton", "tiles"), "MAX_AXIS", 2)
    x, ptr = torch.randn(263, 65, dtype=torch.float64, requires_grad=True), torch.tensor([0, 260, 263])

    def pooled():
        result = ops.segment_reduce(x, ptr, "var")
        return result, torch.autograd.grad(result, x, result.detach())

    got = pooled()
    monkeypatch.setenv("TDGRAPH_BACKEND", "torch")
    torch.testing.assert_close(got, pooled())


def series(lanes):
    """Three graphs with a field of `lanes` lanes, and the values of the graphs [2, 0]."""
    graphs = [Data(x=torch.randn(nodes, 1), series=torch.randn(lanes, nodes)) for nodes in (2, 3, 4)]
    return collate(graphs, {"series": Field("node", dim=1)}), torch.cat([graphs[2].series, graphs[0].series], 1)


def test_more_lanes_than_one_axis_holds(interpreted, monkeypatch):
    monkeypatch.setattr(kernels.load("triton", "gather"), "MAX_AXIS", 3)
    batch, expected = series(7)
    chosen = batch[[2, 0]]
    assert torch.equal(chosen.series, expected) and chosen.batch.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.fixture
def unprobed(monkeypatch, tmp_path):
    """As before the first CUDA tensor, with an empty cache in `tmp_path` and a driver that works."""
    monkeypatch.setattr(kernels, "_triton_works", None)
    monkeypatch.setattr(kernels.load("triton", "probe"), "driver", mock.Mock())
    monkeypatch.delenv("TDGRAPH_BACKEND", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # Some versions of Triton remember the compiler.
    forget = getattr(getattr(triton.runtime.build, "_find_compiler", None), "cache_clear", lambda: None)
    forget()
    yield
    forget()


def backends_and_warnings():
    with FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = {kernels.backend_for(torch.empty(3, device="cuda")) for _ in range(3)}
    return chosen, [str(warning.message) for warning in caught if "Triton" in str(warning.message)]


def test_a_working_triton_is_chosen_and_its_cache_left_clean(unprobed, tmp_path):
    assert backends_and_warnings() == ({"triton"}, [])
    assert not list(tmp_path.iterdir())
    kernels.load("triton", "probe").driver.active.get_current_target.assert_called_once()


@pytest.mark.parametrize("cause", ["C compiler", "headers", "cache", "No space left", "libcuda"])
def test_a_triton_that_cannot_run_gives_way_with_one_warning(unprobed, monkeypatch, tmp_path, cause):
    if cause == "C compiler":
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
    elif cause == "headers":
        monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
        monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    elif cause == "cache":
        (tmp_path / "file").touch()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    elif cause == "No space left":
        monkeypatch.setattr(triton.runtime.cache.FileCacheManager, "put", mock.Mock(side_effect=OSError(28, cause)))
    else:
        kernels.load("triton", "probe").driver.active.get_current_target.side_effect = AssertionError("no libcuda")
    chosen, (message,) = backends_and_warnings()
    assert chosen == {"torch"} and cause in message.partition("The cause")[2]
    monkeypatch.setenv("TDGRAPH_BACKEND", "triton")
    assert backends_and_warnings() == ({"triton"}, [])


def test_the_probe_may_come_first_under_compile(unprobed, monkeypatch):
    class OnCuda:
        is_cpu, is_cuda = False, True

    check = mock.Mock(side_effect=RuntimeError("no compiler"))
    monkeypatch.setattr(kernels.load("triton", "probe"), "check", check)
    step = torch.compile(lambda x: x + (kernels.backend_for(OnCuda) == "torch"), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="no compiler"):
        assert step(torch.zeros(())) == 1
    assert step(torch.zeros(2)).tolist() == [1, 1] and check.call_count == 1


def test_the_formulas_for_cuda_on_the_cpu(monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", "torch")
    x, ptr = torch.randn(9, 2, dtype=torch.float64, requires_grad=True), torch.tensor([1, 4, 4, 8])
    expected = everything(x, ptr)
    monkeypatch.setattr("tdgraph.ops.rows._needs_sorting", lambda x: x.is_floating_point())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = everything(x, ptr)
    torch.testing.assert_close(got, expected)
    used = {event.name.removeprefix("aten::").strip("_") for event in profile.events()}
    assert "index_put" in used and not used & {"scatter_add", "index_add"}

    def softmax(x):
        return ops.segment_softmax(x, ptr)

    assert torch.autograd.gradcheck(softmax, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(softmax, x, check_batched_grad=True)
    torch.testing.assert_close(torch.vmap(softmax)(torch.stack([x, -x])), torch.stack([softmax(x), softmax(-x)]))
    compiled = torch.compile(softmax, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, x)) for y in (compiled(x), softmax(x))))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 3, 64])
def test_the_torch_back_end_is_repeatable(monkeypatch, width):
    monkeypatch.setenv("TDGRAPH_BACKEND", "torch")
    x = torch.randn(50_000, width, device="cuda", requires_grad=True)
    ptr = torch.tensor([2, 9, 9, 30_000, 49_990], device="cuda")
    first = everything(x, ptr)
    for _ in range(5):
        assert all(map(torch.equal, first, everything(x, ptr)))
    for got, expected in zip(first, everything(x.detach().cpu().double().requires_grad_(), ptr.cpu())):
        torch.testing.assert_close(got.cpu().double(), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 3, 6, 64, 101])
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
    x, ptr = (tensor.detach() for tensor in skewed(8))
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


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(520, 16 * 65_535 + 1), (3, 128 * 65_535 + 8)])
def test_very_wide_rows(rows, width):
    """The first is too wide for one axis of the merge, and the second for one of the other kernels."""
    if torch.cuda.mem_get_info()[0] < rows * width * 2 * 4:
        pytest.skip("needs 5 GB")
    row = torch.randint(3, (1, width), device="cuda").half()
    x = row.repeat(rows, 1).requires_grad_()
    pooled = ops.segment_reduce(x, torch.tensor([0, rows], device="cuda"))
    assert torch.equal(pooled, row * rows)
    assert torch.equal(torch.autograd.grad(pooled, x, row)[0], x)


@pytest.mark.gpu
def test_very_many_lanes():
    batch, expected = series(70_000)
    assert torch.equal(batch.to("cuda")[[2, 0]].series.cpu(), expected)


@pytest.mark.gpu
def test_empty_tensors_which_have_no_address():
    pooled = ops.segment_reduce(torch.empty(0, 5, device="cuda"), torch.tensor([0, 0, 0], device="cuda"))
    assert pooled.tolist() == [[0] * 5] * 2
    graphs = [L(), L(), L()]
    (batch,) = DataLoader(collate(graphs).to("cuda"), 3)
    assert_same_value(batch.cpu(), Batch.from_data_list(graphs))


@pytest.mark.gpu
def test_a_new_width_compiles_nothing(monkeypatch):
    def step(width):
        x = torch.randn(700, width, device="cuda", requires_grad=True)
        ops.segment_reduce(x, torch.tensor([0, 7, 700], device="cuda"), "max").sum().backward()
        assert x.grad.sum().item() == pytest.approx(2 * width)

    for width in (100, 101, 102):
        step(width)
    missed = mock.Mock(return_value=None)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", missed)
    for width in range(103, 133):
        step(width)
    missed.assert_not_called()


def in_a_new_process(code, **env):
    """Runs `code` after some imports, with an `x` and a `ptr` on the GPU. A variable that is None is unset."""
    start = """
import torch, warnings
from tdgraph import collate, ops
from torch_geometric.data import Data
warnings.simplefilter("always")
x, ptr = torch.ones(700, 4, device="cuda", requires_grad=True), torch.tensor([0, 7, 700], device="cuda")
"""
    env = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
    root = Path(ops.__file__).parents[2]
    return subprocess.run([sys.executable, "-c", start + code], env=env, cwd=root, capture_output=True, text=True)


@pytest.mark.gpu
def test_a_kernel_may_be_the_first_work_of_the_backward_thread():
    """That thread has no CUDA context until something gives it one."""
    done = in_a_new_process("ops.segment_reduce(x, ptr).backward(torch.ones_like(x[:2])); print(x.grad.sum().item())")
    assert done.stdout.split() == ["2800.0"], done.stderr


@pytest.mark.gpu
def test_the_first_call_may_be_compiled():
    code = "print(torch.compile(ops.segment_reduce, fullgraph=True, backend='aot_eager')(x, ptr).sum().item())"
    done = in_a_new_process(code)
    assert done.stdout.split() == ["2800.0"] and "Triton cannot run" not in done.stderr, done.stderr


@pytest.mark.gpu
def test_the_probe_may_run_during_a_capture():
    code = """
from tdgraph import kernels
x, graph = x.detach(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    backend, doubled = kernels.backend_for(x), x + x
graph.replay()
print(backend, doubled.sum().item())
"""
    done = in_a_new_process(code)
    assert done.stdout.split() == ["triton", "5600.0"], done.stderr


@pytest.mark.gpu
def test_without_a_c_compiler(tmp_path):
    code = """
ops.segment_reduce(x, ptr).sum().backward()
batch = collate([Data(x=torch.ones(nodes, 1)) for nodes in (2, 4, 5)]).to("cuda")
print(x.grad.sum().item(), *batch[[2, 0]].pool("x", "sum").flatten().tolist())
"""
    bare = {"PATH": "", "CC": None, "TRITON_CACHE_DIR": str(tmp_path)}
    done = in_a_new_process(code, **bare, TDGRAPH_BACKEND=None)
    assert done.stdout.split() == ["2800.0", "5.0", "2.0"], done.stderr
    assert done.stderr.count("Triton cannot run") == 1 and "C compiler" in done.stderr
    forced = in_a_new_process(code, **bare, TDGRAPH_BACKEND="triton")
    assert forced.returncode and "C compiler" in forced.stderr
