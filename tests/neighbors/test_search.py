"""Radius and nearest-neighbour searches, sampling and triplets, against brute force in float64."""

import itertools
import math
import warnings

import pytest
import torch

from tdgraph import neighbors
from tests.graphs import random_edges

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Some points")


@pytest.fixture(params=["numba", "torch", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU here, not in its interpreter")
    if request.param != "cuda":
        monkeypatch.setenv("TDGRAPH_BACKEND", request.param)
    return "cuda" if request.param == "cuda" else "cpu"


def batch_of(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def brute(x, y, batch_x, batch_y, r=math.inf, cap=10**9, loop=True, cosine=False):
    """[2, E]: rows of `y`, and their rows of `x`."""
    x, y = x.double().reshape(len(x), -1), y.double().reshape(len(y), -1)
    squares = (y[:, None] - x).square().sum(2)
    if cosine:
        squares = 1 - torch.nn.functional.cosine_similarity(y[:, None], x, dim=2)
    is_near = (batch_y[:, None] == batch_x) & (squares < r * r)
    if not loop:
        is_near.fill_diagonal_(False)
    rank = squares.masked_fill(~is_near, math.inf).argsort(dim=1, stable=True).argsort(1)
    return (is_near & (rank < cap)).nonzero().T


@pytest.mark.parametrize(("points", "width"), [("even", 3), ("grid", 1), ("grid", 3), ("grid", 7)])
def test_small_graphs(device, points, width):
    """A grid has coinciding points, ties, and distances that equal the radius."""
    batch_x, batch_y = batch_of([5, 0, 1, 17, 0]), batch_of([2, 1, 0, 3, 0, 1])
    x, y = (torch.rand(len(batch), width) * 3 for batch in (batch_x, batch_y))
    x, y = (x.floor(), y.floor()) if points == "grid" else (x, y)
    a, b, in_a, in_b = (tensor.to(device) for tensor in (x, y, batch_x, batch_y))
    for got, expected in [
        (
            neighbors.radius_graph(a, 2, in_a, max_num_neighbors=99).flip(0),
            brute(x, x, batch_x, batch_x, 2, loop=False),
        ),
        (neighbors.radius_graph(a, 3, in_a, True, 3, "target_to_source"), brute(x, x, batch_x, batch_x, 3, 3)),
        (neighbors.radius(a, b, 3, in_a, in_b, 6), brute(x, y, batch_x, batch_y, 3, 6)),
        (neighbors.knn_graph(a, 4, in_a).flip(0), brute(x, x, batch_x, batch_x, cap=4, loop=False)),
        (neighbors.knn(a, b, 7, in_a.int(), in_b, batch_size=9), brute(x, y, batch_x, batch_y, cap=7)),
    ]:
        assert got.is_contiguous() and torch.equal(got.cpu(), expected)


CLOUDS = {
    "even": lambda n: torch.rand(n, 3),
    "plane": lambda n: torch.rand(n, 2),
    "six": lambda n: torch.rand(n, 6) / 4,
    "wide": lambda n: torch.rand(n, 20) / 8,
    "grid": lambda n: torch.randint(8, (n, 3)) / 8,
    "tails": lambda n: torch.randn(n, 3) ** 7,
    "far": lambda n: torch.rand(n, 3).double() + 1e9 * torch.randint(2, (n, 1)).double(),
    "one place": lambda n: torch.ones(n, 3),
}


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_large_graphs(backend, cloud, monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", backend)
    monkeypatch.setattr("tdgraph.kernels.cells.ALL_PAIRS", 99)
    monkeypatch.setattr("tdgraph.ops.search.PAIRS", 1 << 17)
    batch_x, batch_y = batch_of([3, 420, 270]), batch_of([40, 100, 5])
    x, y = CLOUDS[cloud](len(batch_x)), 1.5 * CLOUDS[cloud](len(batch_y))
    for cap in (5, 1000):
        got = neighbors.radius_graph(x, 0.25, batch_x, max_num_neighbors=cap)
        assert torch.equal(got.flip(0), brute(x, x, batch_x, batch_x, 0.25, cap, loop=False))
        assert torch.equal(
            neighbors.radius(x, y, 0.25, batch_x, batch_y, cap), brute(x, y, batch_x, batch_y, 0.25, cap)
        )
    for k in (1, 70):
        assert torch.equal(neighbors.knn_graph(x, k, batch_x).flip(0), brute(x, x, batch_x, batch_x, cap=k, loop=False))
        assert torch.equal(neighbors.knn(x, y, k, batch_x, batch_y), brute(x, y, batch_x, batch_y, cap=k))


def test_cells(device, monkeypatch):
    monkeypatch.setattr("tdgraph.kernels.cells.ALL_PAIRS", 9)
    x, batch = torch.randint(12, (24, 2)) / 4, batch_of([4, 20])
    for cap in (2, 32):
        got = neighbors.radius_graph(x.to(device), 1, batch.to(device), max_num_neighbors=cap)
        assert torch.equal(got.flip(0).cpu(), brute(x, x, batch, batch, 1, cap, loop=False))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_hundred_thousand_points(backend, monkeypatch):
    """All pairs would take minutes, or more memory than there is."""
    monkeypatch.setenv("TDGRAPH_BACKEND", backend)
    x = torch.rand(100_000, 3)
    x[0] = 1e12
    index, some = neighbors.radius_graph(x, 0.015, loop=True), torch.zeros(100_000, dtype=torch.int64)
    assert torch.equal(index[:, index[1] < 30].flip(0), brute(x, x[:30], some, some[:30], 0.015))


def test_cosine(device):
    x, batch = torch.randn(20, 5) * torch.rand(20, 1), batch_of([14, 6])
    x[3] = 0
    got, expected = (
        neighbors.knn_graph(x.to(device), 4, batch.to(device), cosine=True).flip(0).cpu(),
        brute(x, x, batch, batch, cap=4, loop=False, cosine=True),
    )
    assert torch.equal(got[:, got[0] != 3], expected[:, expected[0] != 3])


def test_one_warning_where_the_cap_bites(device):
    x = torch.arange(4.0, device=device)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UserWarning)
        neighbors.radius_graph(x, 9, max_num_neighbors=3), neighbors.knn_graph(x, 1)
        assert neighbors.radius_graph(x, 9, max_num_neighbors=1).tolist() == [[1, 0, 1, 2], [0, 1, 2, 3]]
    assert [warning.filename for warning in heard] == [__file__]


def test_nothing_to_find(device):
    x, nothing = torch.rand(3, 2, device=device), torch.empty(0, 2, device=device)
    results = [neighbors.knn_graph(x, 0), neighbors.radius_graph(x, 0, loop=True), neighbors.knn(nothing, x, 2)]
    results += [neighbors.radius(x, nothing, 1), neighbors.radius_graph(nothing, 1, nothing[:, 0].long())]
    assert [(result.shape, result.dtype) for result in results] == [((2, 0), torch.int64)] * 5
    assert neighbors.fps(nothing).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, batch: neighbors.knn_graph(x.index_fill(0, torch.tensor(3), math.nan), 1, batch),
            "'x' of graph 2 is not finite at node 1",
        ),
        (lambda x, batch: neighbors.fps(x / 0, batch), "'x' of graph 0 is not finite"),
        (lambda x, batch: neighbors.radius_graph(x, 1, batch.flip(0)), "'batch' holds graph 0 at row 2"),
        (lambda x, batch: neighbors.radius_graph(x, 1, batch[1:]), "must be 4 integers"),
        (lambda x, batch: neighbors.radius_graph(x, 1, batch, batch_size=2), "graph 2, but batch_size is 2"),
        (lambda x, batch: neighbors.radius_graph(x, math.nan), "r must not be negative"),
        (lambda x, batch: neighbors.knn(x, x, 1, batch), "give both"),
        (lambda x, batch: neighbors.knn(x, x[:, :1], 1), "does not fit y"),
        (lambda x, batch: neighbors.knn_graph(x, 1, flow="up"), "flow is 'up'"),
        (lambda x, batch: neighbors.fps(x, ratio=2), "ratio must be"),
        (lambda x, batch: neighbors.triplets(batch.view(2, 2), 2), "holds 2, which is none of the 2 nodes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(4, 3), torch.tensor([0, 0, 2, 2]))


def test_under_torch_func_and_compile():
    def energy(pos):
        return neighbors.edge_vectors(pos, neighbors.radius_graph(pos, 0.8, batch)).norm(dim=1).sum()

    pos, batch = torch.rand(9, 3, requires_grad=True), batch_of([5, 0, 4])
    (expected,) = torch.autograd.grad(energy(pos), pos)
    torch.testing.assert_close(torch.func.grad(energy)(pos), expected)
    torch.testing.assert_close(torch.func.functionalize(energy)(pos), energy(pos))
    torch.testing.assert_close(torch.compile(energy, backend="eager")(pos), energy(pos))


@pytest.mark.parametrize("ratio", [0.1, 0.5, 1.0])
def test_farthest_points(device, ratio):
    sizes, expected = [30, 0, 1, 7], []
    x = torch.cat([torch.rand(31, 3), torch.randint(2, (7, 3)) * torch.tensor([1, 1, 0])])
    for start, size in zip([0, 30, 30, 31], sizes):
        squares, chosen = (x[start : start + size, None].double() - x[start : start + size]).square().sum(2), [0]
        while len(chosen) < round(ratio * size, 6):
            chosen.append(int(squares[chosen].amin(0).index_fill(0, torch.tensor(chosen), -1).argmax()))
        expected += [start + point for point in chosen[:size]]
    assert neighbors.fps(x.to(device), batch_of(sizes).to(device), ratio, random_start=False).tolist() == expected


def test_random_starts():
    starts = neighbors.fps(torch.rand(8000, 2), batch_of([4] * 2000), 0.25) % 4
    assert (starts.bincount() - 500).abs().max() < 70


@pytest.mark.parametrize("is_periodic", [False, True])
def test_triplets(device, is_periodic):
    index, shifts = random_edges(25, 4), torch.randint(-1, 2, (25, 3)) * torch.tensor([is_periodic, 0, 0])
    (row, col), expected = index.tolist(), []
    for ji, kj in itertools.product(range(25), sorted(range(25), key=row.__getitem__)):
        if col[kj] == row[ji] and (row[kj] != col[ji] or (shifts[kj] + shifts[ji]).any()):
            expected.append([col[ji], row[ji], row[kj], kj, ji])
    got = neighbors.triplets(index.to(device), 6, shifts.to(device) if is_periodic else None)
    assert [got[0].tolist(), got[1].tolist()] == [col, row] and torch.stack(got[2:], 1).tolist() == expected
    assert [len(result) for result in neighbors.triplets(index[:, :0].to(device), 0)] == [0] * 7


def test_coordinates_whose_distances_would_overflow():
    points = torch.arange(4.0).double()[:, None]
    assert neighbors.knn_graph(points * 1e149, 2).shape == (2, 8)
    with pytest.raises(ValueError, match="beyond 1e\\+150 at node 1"):
        neighbors.knn_graph(points * 1e200, 2)


def crowded(name, count=1500):
    """Sources and targets, on a lattice so that ties are exact, for which a block's reach holds most of the sources."""
    lattice = torch.randint(64, (count, 3)).double()
    if name == "far targets":
        return lattice, torch.randint(64, (100, 3)) + 1e4
    if name == "equal targets":
        return torch.eye(3)[torch.randint(3, (count,))], torch.zeros(100, 3)
    points = {
        "equal": lattice * 0,
        "wide": torch.nn.functional.pad(lattice[:, :2] % 3, (0, 8)),
        "two places": lattice[:, :1] % 2,
        "mostly equal": lattice * (torch.rand(count, 1) < 0.2),
        "outliers": lattice * torch.where(torch.rand(count, 1) < 0.01, 4096, 1),
    }[name]
    return points, points[:100]


@pytest.mark.parametrize(
    "name", ["equal", "wide", "two places", "mostly equal", "outliers", "far targets", "equal targets"]
)
def test_crowded_points(name):
    x, y = crowded(name)
    x, y, batch_x, batch_y = torch.cat([x[:300], x]), torch.cat([y, y]), batch_of([300, len(x)]), batch_of([100, 100])
    got = neighbors.radius_graph(x, 3, batch_x, max_num_neighbors=4)
    assert torch.equal(got.flip(0), brute(x, x, batch_x, batch_x, 3, 4, loop=False))
    assert torch.equal(neighbors.knn_graph(x, 4, batch_x).flip(0), brute(x, x, batch_x, batch_x, cap=4, loop=False))
    for k in (0, 1, 9):
        assert torch.equal(neighbors.knn(x, y, k, batch_x, batch_y), brute(x, y, batch_x, batch_y, cap=k))
    assert torch.equal(neighbors.radius(x, y, 1, batch_x, batch_y, 5), brute(x, y, batch_x, batch_y, 1, 5))


def test_the_cap_is_reported_among_equal_points():
    with pytest.warns(UserWarning, match="max_num_neighbors=4"):
        neighbors.radius_graph(torch.zeros(1000, 3), 1, max_num_neighbors=4)
    assert neighbors.radius_graph(torch.zeros(1000, 3), 0, max_num_neighbors=4).shape == (2, 0)


@pytest.mark.parametrize("name", ["equal", "mostly equal", "outliers"])
def test_sampling_a_large_graph_gives_what_the_formula_gives(name, monkeypatch):
    x, batch, results = crowded(name, 2150)[0], batch_of([30, 2100, 20]), []
    for backend in ("numba", "torch"):
        monkeypatch.setenv("TDGRAPH_BACKEND", backend)
        torch.manual_seed(1)
        results.append(neighbors.fps(x, batch, 0.4))
    assert torch.equal(*results)


@pytest.mark.parametrize("side", [3, 7])
def test_ties_on_a_lattice_are_those_of_rounded_products(device, side, request):
    """With a fused multiply-add, distances that are equal on paper would be ordered by the device."""
    if side > 3 and "triton" in request.node.name:
        pytest.skip("too slow in the interpreter")
    grid = torch.cartesian_prod(*[0.1 * torch.arange(side, dtype=torch.float64) + 0.3] * 3)
    x, y, z = (grid[:, None] - grid).square().unbind(2)
    squares = x + y + z
    nearest = squares.clone().fill_diagonal_(math.inf).argsort(dim=1, stable=True)[:, :10].sort()[0]
    assert torch.equal(neighbors.knn_graph(grid.to(device), 10)[0].cpu(), nearest.flatten())
    within = neighbors.radius_graph(grid.to(device), 0.3, loop=True, max_num_neighbors=999)
    assert torch.equal(within.cpu().flip(0), (squares < 0.3 * 0.3).nonzero().T)
    chosen = [0]
    while len(chosen) < math.ceil(len(grid) / 2):
        chosen.append(int(squares[chosen].amin(0).argmax()))
    assert neighbors.fps(grid.to(device), random_start=False).tolist() == chosen
