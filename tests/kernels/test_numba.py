"""The CPU kernels among threads and processes, and where they are installed."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

import tdgraph
from tdgraph import ops
from tdgraph.disk.files import map_bytes
from tdgraph.kernels.cpu import tools
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import kernel


def pooled(seed=0):
    """Large enough for threads, with one segment that several of them share."""
    x = torch.randn(9000, 32, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    ptr = torch.tensor([0, 3, 3, 7000, 7050, 9000])
    results = (*ops.segment_reduce(x, ptr, ("sum", "max", "var", "logsumexp")), ops.segment_softmax(x, ptr))
    even = torch.tensor([5, 5, *range(9, 8900, 290), 8990, 8990])
    results += (*(ops.segment_reduce(x, even, name) for name in ("mean", "min")), ops.segment_softmax(x, even))
    gradient = torch.autograd.grad(results, x, [result.detach() for result in results])
    return [tensor.detach().numpy().tobytes() for tensor in (*results, *gradient)]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_the_thread_count_changes_no_bit_and_is_kept(two_threads):
    results = []
    for count in (2, 1, 3):
        torch.set_num_threads(count)
        results.append(pooled())
        assert torch.get_num_threads() == count
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("width", [128, 130])
def test_a_gradient_that_is_larger_than_the_cache(width):
    lengths = torch.randint(60, (1200,))
    x, slopes = torch.zeros(int(lengths.sum()), width, requires_grad=True), torch.randn(len(lengths), width)
    pooled = ops.segment_reduce(x, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    assert torch.equal(torch.autograd.grad(pooled, x, slopes)[0], slopes.repeat_interleave(lengths, 0))


def test_from_several_python_threads(two_threads):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pooled, range(8))) == list(map(pooled, range(8)))


def total():
    return ops.segment_reduce(torch.from_numpy(VALUES), torch.tensor([0, len(VALUES)])).tolist()


VALUES = torch.rand(9000, 32).numpy()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_before_and_after_a_fork(two_threads):
    before = total()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(total).get(60) == before
    assert total() == before


GUEST = """
import multiprocessing, numba, numpy, torch
from tdgraph import ops

@numba.njit(parallel=True)
def total(values):
    return values.sum()

def child():
    assert total(numpy.ones(100_000)) == 100_000 == torch.ones(100_000).exp().log().sum().round()

torch.set_num_threads(2)
x = torch.from_numpy(numpy.ones((9000, 32), "float32"))
for _ in range(2):
    assert ops.segment_reduce(x, torch.arange(0, 9001, 30))[-1, 0] == 30
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    print(process.exitcode)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_runs_parallel_code_of_its_own():
    done = subprocess.run([sys.executable, "-c", GUEST], capture_output=True, text=True)
    assert done.stdout == "0\n0\n", done.stderr


@kernel
def note_thread(seen, low, high):
    for at in range(low, high):
        seen[at] += 1 + low
    if seen[0] < 0:
        raise ValueError


@pytest.mark.skipif(sys.platform != "linux", reason="needs OpenMP")
def test_threads_take_runs_of_equal_rows(two_threads):
    seen = np.zeros(5, np.int64)
    assert run_threaded(note_thread, np.array([0, 1, 2, 3, 50]), 100, seen) and seen.tolist() == [1, 1, 1, 1, 5]
    with pytest.raises(RuntimeError, match="note_thread failed"):
        run_threaded(note_thread, np.arange(2), 2, np.full(2, -9))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.skipif(sys.platform != "linux", reason="needs a timer signal")
def test_a_signal_within_a_kernel_raises_what_its_handler_does(error):
    def handler(*_):
        raise error

    graphs, index = tdgraph.GraphBatch.from_packed([0, 1, 2]), torch.zeros(300_000, dtype=torch.int64)
    graphs[index].batch.sum()
    before = signal.signal(signal.SIGALRM, handler)
    try:
        for delay in range(1, 30):
            with pytest.raises(error):
                signal.setitimer(signal.ITIMER_REAL, delay / 3000)
                for _ in range(2000):
                    graphs[index].batch.sum()
    finally:
        signal.signal(signal.SIGALRM, before)


def test_the_cache_of_a_kernel(tmp_path, monkeypatch):
    """It goes stale with any source of the kernels, and a full disk or a damaged file only costs a compilation."""

    def run(step, digest):
        monkeypatch.setattr(tools, "_digest", lambda: digest)
        helper = tools.inline(lambda value: value + step)
        function = kernel(lambda value: helper(value))
        return function(1), sum(function.compiled.stats.cache_hits.values())

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [run(1, "old"), run(1, "old"), run(2, "new")] == [(2, 0), (2, 1), (3, 0)]
    with monkeypatch.context() as disk:
        disk.setattr(numba.core.caching.IndexDataCacheFile, "_save_data", full)
        assert run(3, "newer") == (4, 0)
    assert [run(3, "newer"), run(3, "newer")] == [(4, 0), (4, 1)]
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    assert [run(3, "newer"), run(3, "newer")] == [(4, 0), (4, 1)]


def test_the_digest_covers_every_helper(tmp_path, monkeypatch):
    shutil.copytree(Path(tools.__file__).parents[1], tmp_path / "kernels", ignore=shutil.ignore_patterns("*.nb?"))
    monkeypatch.setattr(tools, "__file__", str(tmp_path / "kernels" / "cpu" / "tools.py"))
    digests = [tools._digest.__wrapped__()]
    for path in tmp_path.rglob("*.py"):
        path.write_text(path.read_text() + "#")
        digests.append(tools._digest.__wrapped__())
    assert len(set(digests)) == len(digests) > 5


def test_more_than_2_to_the_31_elements(tmp_path):
    rows, path = 2**25 + 9, tmp_path / "hole"
    path.touch()
    os.truncate(path, rows * 256)
    x = map_bytes(path, rows * 256).view(torch.float32).view(rows, 64)
    path.unlink()
    x[-20:] = torch.randn(20, 64)
    total, top = ops.segment_reduce(x, torch.tensor([rows - 20, rows - 5, rows]), ("sum", "max"))
    torch.testing.assert_close(total, torch.stack([x[-20:-5].sum(0), x[-5:].sum(0)]))
    assert torch.equal(top[1], x[-5:].amax(0))


SCRIPT = """
import sys
sys.modules["triton"] = sys.modules["torch_scatter"] = None
import torch, torch_geometric
from torch_geometric.data import Data
before = "numba" in sys.modules
import tdgraph
assert ("numba" in sys.modules) == before and not any("kernels.cpu." in name for name in sys.modules)
assert tdgraph.__file__.startswith(sys.argv[1])
graphs = tdgraph.collate([Data(x=torch.ones(count, 1)) for count in (2, 3)])
print(graphs[[1, 0]].ptr.tolist())
"""


def test_without_a_writable_cache_and_without_the_optional_packages(tmp_path):
    shutil.copytree(Path(tdgraph.__file__).parent, tmp_path / "tdgraph", ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a folder where a file is.
    blocked = tmp_path / "tdgraph" / "kernels" / "cpu" / "__pycache__"
    blocked.touch()
    env = {**os.environ, **dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(blocked / "none"))}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, str(tmp_path)], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout == "[0, 3, 5]\n", done.stderr
