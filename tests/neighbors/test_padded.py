"""The searches with a capacity, against those without, on each back end."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tdgraph import neighbors
from tdgraph.ops.fps import padded_farthest_points
from tdgraph.ops.periodic import NO_CAP, padded_periodic_edges
from tdgraph.ops.search import padded_search
from tdgraph.ops.triplets import padded_triplets
from tests.neighbors.test_periodic import joined, systems
from tests.neighbors.test_search import batch_of, brute, device  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Some points")
HUGE = 1 << 61


def padded(tensor, rows=3):
    garbage = math.nan if tensor.is_floating_point() else HUGE
    return torch.cat([tensor, torch.full((rows, *tensor.shape[1:]), garbage, device=tensor.device).to(tensor.dtype)])


def offsets(sizes, device):  # noqa: F811
    """With two graphs of padding."""
    return torch.tensor([0, *sizes, 0, 0], device=device).cumsum(0)


def assert_finds(search, expected, dims):
    """`search(capacity)` gives as much as fits, and always the true count."""
    total = expected[0].shape[dims[0]]
    assert total > 2
    for capacity in (total + 5, total // 2):
        *found, count, fault = search(capacity)
        assert (int(count), int(fault)) == (total, 0)
        for mine, plain, dim in zip(found, expected, dims, strict=True):
            kept = min(total, capacity)
            assert mine.shape[dim] == capacity and mine.is_contiguous()
            assert torch.equal(mine.narrow(dim, 0, kept).cpu(), plain.narrow(dim, 0, kept).cpu())


@pytest.mark.parametrize(
    ("points", "cutoff", "cap"),
    [("even", 2.5, 3), ("grid", 2.0, 99), ("grid", 2.5, 3), ("grid", math.inf, 4), ("grid", math.inf, 300)],
)
def test_search(device, points, cutoff, cap):  # noqa: F811
    sizes_x, sizes_y = [4, 0, 1, 12], [2, 1, 0, 3]
    x, y = (torch.rand(sum(sizes), 3) * 3 for sizes in (sizes_x, sizes_y))
    x, y = (x.floor(), y.floor()) if points == "grid" else (x, y)
    a, b, in_a, in_b = padded(x).to(device), padded(y).to(device), offsets(sizes_x, device), offsets(sizes_y, device)
    among_themselves = brute(x, x, batch_of(sizes_x), batch_of(sizes_x), cutoff, cap, loop=False).flip(0)
    assert_finds(
        lambda capacity: padded_search(a, None, in_a, in_a, cutoff, cap, True, capacity), [among_themselves], [1]
    )
    other = brute(x, y, batch_of(sizes_x), batch_of(sizes_y), cutoff, cap).flip(0)
    assert_finds(lambda capacity: padded_search(a, b, in_a, in_b, cutoff, cap, False, capacity), [other], [1])


def test_more_nearest_than_registers_hold(device):  # noqa: F811
    x, y = (torch.rand(300, 2) * 4).floor(), torch.rand(2, 2)
    expected = brute(x, y, batch_of([300]), batch_of([2]), cap=270).flip(0)
    given = padded(x).to(device), padded(y).to(device), offsets([300], device), offsets([2], device)
    assert_finds(lambda capacity: padded_search(*given, math.inf, 270, False, capacity), [expected], [1])


@pytest.mark.parametrize(("width", "cap"), [(1, 3), (3, 99), (4, 2)])
def test_search_by_cells(device, width, cap, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tdgraph.kernels.cells.ALL_PAIRS", 2)
    x, sizes = (torch.rand(14, width) * 4).floor().double(), [5, 9]
    x[-2:, 0] = 1e12  # beyond the outermost cell
    expected = brute(x, x, batch_of(sizes), batch_of(sizes), 2.1, cap, loop=False).flip(0)
    points, ptr = padded(x).to(device), offsets(sizes, device)
    found, count, fault = padded_search(points, None, ptr, ptr, 2.1, cap, True, 200)
    assert not fault and torch.equal(found[:, :count].cpu(), expected)


def test_farthest_points(device):  # noqa: F811
    x, sizes = torch.rand(17, 3, device=device), [4, 0, 1, 12]
    expected = neighbors.fps(x, batch_of(sizes).to(device), 0.5, random_start=False)
    counts, firsts = (padded(torch.tensor(numbers, device=device), 2) for numbers in ([2, 0, 1, 6], [0] * 4))
    given = padded(x), offsets(sizes, device), counts, firsts
    assert_finds(lambda capacity: padded_farthest_points(*given, capacity), [expected], [0])


@pytest.mark.parametrize("cap", [None, 5])
def test_periodic(device, cap):  # noqa: F811
    pos, cell, pbc, ptr = joined(systems()[2:6], device)
    expected = neighbors.periodic_graph(pos, 2.5, cell, pbc, ptr, max_num_neighbors=cap)
    given = padded(pos), 2.5, padded(cell, 2), padded(pbc, 2), offsets(ptr.diff().tolist(), device), cap or NO_CAP
    assert_finds(lambda capacity: padded_periodic_edges(*given, capacity), expected, [1, 0])


@pytest.mark.parametrize("has_shifts", [False, True])
def test_triplets(device, has_shifts):  # noqa: F811
    index = torch.randint(6, (2, 20), device=device)
    shifts = torch.randint(-1, 1, (20, 3), device=device) if has_shifts else None
    expected = torch.stack(neighbors.triplets(index, 6, shifts)[2:])
    given = padded(index.T).T, padded(shifts) if has_shifts else None, *torch.tensor([20, 6], device=device), 8
    assert_finds(lambda capacity: padded_triplets(*given, capacity), [expected], [1])


def all_searches(x, ptr):
    cell, pbc = 3 * torch.eye(3, device=x.device).expand(2, 3, 3), x.new_ones(2, 3, dtype=torch.bool)
    counts = torch.tensor([HUGE, -HUGE], device=x.device)
    return [
        padded_search(x, None, ptr, ptr, 1.0, 2, True, 9),
        padded_search(x, x, ptr, ptr.clone(), math.inf, 2, False, 9),
        padded_farthest_points(x, ptr, counts, counts, 9),
        padded_periodic_edges(x, 1.0, cell, pbc, ptr, 2, 9),
    ]


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e200])
def test_a_bad_point_is_a_fault_unless_it_is_padding(device, value):  # noqa: F811
    x = torch.rand(5, 3, dtype=torch.float64, device=device)
    x[4, 1] = value
    for end, is_fault in ((5, 1), (4, 0)):
        faults = [int(found[-1]) for found in all_searches(x, torch.tensor([0, 2, end], device=device))]
        assert faults == [is_fault] * 4


@pytest.mark.parametrize("ptr", [[1, 2, 4], [0, HUGE, 4], [-HUGE, 2, HUGE], [0, -3, 4]])
def test_bad_offsets_are_a_fault(device, ptr):  # noqa: F811
    assert all(found[-1] for found in all_searches(torch.rand(5, 3, device=device), torch.tensor(ptr, device=device)))


def test_offsets_of_zero_find_nothing(device):  # noqa: F811
    for *_, count, fault in all_searches(torch.zeros(5, 3, device=device), torch.tensor([0, 0, 0], device=device)):
        assert not count and not fault


def test_a_bad_cell_or_edge_is_a_fault(device):  # noqa: F811
    pos, cell, pbc, ptr = joined(systems()[:1], device)
    for bad in (cell * 0, cell * math.nan, cell * 1e-4):
        assert padded_periodic_edges(pos, 2.0, bad, pbc, ptr, NO_CAP, 9)[-1]
    for node, edges, is_fault in ((3, 2, 1), (-HUGE, HUGE, 1), (HUGE, 1, 0), (3, -HUGE, 0)):
        index, sizes = torch.tensor([[0, node], [1, 0]], device=device), torch.tensor([edges, 3], device=device)
        assert padded_triplets(index, None, *sizes, 5, 9)[-1] == is_fault


def test_the_kernels_compile_and_never_wait():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.neighbors.compile_padded", "80", "90"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    names = {"within_kernel", "nearest_kernel", "periodic_kernel", "fps_kernel", "triplets_kernel"}
    assert {(launch["architecture"], launch["kernel"]) for launch in compiled} == set(
        itertools.product((80, 90), names)
    )
    # With a cap, Triton 3.6 spills two registers of the periodic search.
    assert not [launch for launch in compiled if launch["spilled"] > 8 or launch["atomics"] or launch["fused"]]
