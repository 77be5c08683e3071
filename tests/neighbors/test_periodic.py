"""Periodic neighbours, against ASE and vesin."""

import itertools
import math

import numpy as np
import pytest
import torch
import vesin
from ase.neighborlist import primitive_neighbor_list
from torch_geometric.data import Data

from tdgraph import transforms as T
from tdgraph.neighbors import edge_vectors, periodic_graph
from tests.neighbors.test_search import device  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SKEWED = torch.tensor([[3.0, 0, 0], [5.5, 2.5, 0], [-1, 2, 2.8]], dtype=torch.float64)


def systems():
    """Each is positions, a cell and its periodic axes."""
    turned = SKEWED @ torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]

    def scattered(count, spread=1):
        return spread * torch.randn(count, 3, dtype=torch.float64)

    return [
        (scattered(4, 2), SKEWED, [True] * 3),
        (scattered(3, 40), turned, [True] * 3),  # far outside
        (scattered(1), 1.1 * torch.eye(3), [True] * 3),
        (scattered(0), torch.eye(3), [True] * 3),
        (scattered(4), turned * torch.tensor([[1], [0], [1]]), [True, False, True]),  # a slab with no third vector
        (scattered(3), turned, [False, True, False]),
        (scattered(4), torch.zeros(3, 3), [False] * 3),
        (scattered(1).expand(2, 3), -SKEWED, [True] * 3),  # coinciding, in a left-handed cell
    ]


def joined(given, device="cpu"):  # noqa: F811
    pos, cell, pbc = zip(*given)
    ptr = torch.tensor([0, *map(len, pos)]).cumsum(0)
    return [
        tensor.to(device)
        for tensor in (torch.cat(pos), torch.stack([c.double() for c in cell]), torch.tensor(pbc), ptr)
    ]


def by_ase(pos, cell, pbc, cutoff):
    return primitive_neighbor_list("ijS", pbc, cell, pos, cutoff)


def by_vesin(pos, cell, pbc, cutoff):
    return vesin.NeighborList(cutoff=cutoff, full_list=True).compute(pos, cell, pbc, "ijS")


def expected_rows(oracle, given, cutoff):
    """Target, source and shift, in order."""
    rows, start = [], 0
    for pos, cell, pbc in given:
        if len(pos):
            i, j, shifts = oracle(pos.contiguous().numpy(), cell.double().numpy(), pbc, cutoff)
            rows += np.column_stack([i.astype(np.int64) + start, j.astype(np.int64) + start, shifts]).tolist()
        start += len(pos)
    return sorted(rows)


def rows_of(index, shifts):
    return torch.cat([index.flip(0).T, shifts], 1).tolist()


@pytest.mark.parametrize("among_images", [False, True])
def test_a_mixed_batch(device, among_images, monkeypatch):  # noqa: F811
    if among_images:
        monkeypatch.setattr("tdgraph.kernels.cpu.periodic.ALL_PAIRS", 0)
        monkeypatch.setattr("tdgraph.kernels.cuda.periodic.ALL_PAIRS", 0)
    given = systems()
    pos, cell, pbc, ptr = joined(given, device)
    index, shifts = periodic_graph(pos, 3.4, cell, pbc, ptr)
    assert rows_of(index, shifts) == expected_rows(by_ase, given, 3.4)
    assert (
        index.is_contiguous()
        and edge_vectors(pos, index, shifts, cell, torch.repeat_interleave(ptr.diff())).norm(dim=1).max() < 3.4
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("atoms", [40, 700])
def test_against_vesin(backend, atoms, monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", backend)
    cell = SKEWED * (atoms / 2) ** (1 / 3)
    given = [((torch.rand(atoms, 3).double() * 3 - 1) @ cell, cell, pbc) for pbc in ([True] * 3, [True, True, False])]
    pos, cell, pbc, ptr = joined(given)
    assert rows_of(*periodic_graph(pos, 5, cell, pbc, ptr)) == expected_rows(by_vesin, given, 5.0)


@pytest.mark.parametrize("atoms", [3, 6])
def test_edges_at_the_cutoff_have_their_reverse(atoms):
    side = torch.arange(atoms, dtype=torch.float64) * 4.05
    pos = torch.cartesian_prod(side, side, side) + 0.1
    rows = rows_of(*periodic_graph(pos, 4.05, torch.eye(3).double() * 4.05 * atoms, True, None))
    assert rows and rows == sorted([j, i, -a, -b, -c] for i, j, a, b, c in rows)


def nearest_rows(rows, pos, cell, ptr, cap):
    """Of sorted rows, those of each target's `cap` nearest. Python's floats fuse no multiplication with an addition."""

    def square(row):
        target, source, a, b, c = row
        vectors = cell[int(torch.searchsorted(ptr, target, right=True)) - 1].T.tolist()
        gaps = (pos[source] - pos[target]).tolist()
        x, y, z = (gap + (a * u + b * v + c * w) for gap, (u, v, w) in zip(gaps, vectors))
        return x * x + y * y + z * z

    groups = itertools.groupby(rows, lambda row: row[0])
    return sorted(row for _, group in groups for row in sorted(group, key=square)[:cap])


@pytest.mark.parametrize("among_images", [False, True])
@pytest.mark.parametrize("cap", [0, 1, 7, 16])
def test_a_cap_keeps_the_nearest(device, among_images, cap, monkeypatch):  # noqa: F811
    """The last system is a perfect crystal, whose shells tie, or nearly so."""
    if among_images:
        monkeypatch.setattr("tdgraph.kernels.cpu.periodic.ALL_PAIRS", 0)
        monkeypatch.setattr("tdgraph.kernels.cuda.periodic.ALL_PAIRS", 0)
    basis = 0.95 * (1 - torch.eye(3, dtype=torch.float64))
    given = [
        *systems()[1:6],
        (0.1 + torch.arange(3)[:, None] * basis[0], basis * torch.tensor([[3], [1], [1]]), [True] * 3),
    ]
    pos, cell, pbc, ptr = joined(given)
    expected = nearest_rows(expected_rows(by_ase, given, 2.4), pos, cell, ptr, cap)
    arguments = pos.to(device), 2.4, cell.to(device), pbc.to(device), ptr.to(device)
    assert rows_of(*periodic_graph(*arguments, max_num_neighbors=cap)) == expected
    if cap == 7:
        index, shifts, mask = periodic_graph(*arguments, len(expected) + 2, cap)
        assert rows_of(index[:, mask], shifts[mask]) == expected


def test_the_transform_takes_a_cap():
    crystal, transform = Data(pos=torch.rand(4, 3), cell=2 * torch.eye(3)[None]), T.PeriodicGraph(2.5, 6)
    index, shifts = periodic_graph(crystal.pos, 2.5, crystal.cell, True, None, max_num_neighbors=6)
    result = transform(crystal)
    assert rows_of(result.edge_index, result.edge_shift) == rows_of(index, shifts) and len(shifts) == 24
    assert repr(transform) == "PeriodicGraph(cutoff=2.5, max_num_neighbors=6)"
    with pytest.raises(ValueError, match="max_num_neighbors must not be negative"):
        T.PeriodicGraph(2.5, -1)(crystal)


def test_fixed_shapes(device):  # noqa: F811
    pos, cell, pbc, ptr = joined(systems(), device)
    index, shifts = periodic_graph(pos.float(), 2.5, cell.float(), pbc, ptr)
    count = len(shifts)
    padded, more, mask = periodic_graph(pos.float(), 2.5, cell.float(), pbc, ptr, max_edges=count + 300)
    assert mask.tolist() == [True] * count + [False] * 300
    assert rows_of(padded, more) == rows_of(index, shifts) + [[len(pos) - 1] * 2 + [0] * 3] * 300
    with pytest.raises(ValueError, match=f"has {count} edges, more than max_edges"):
        for _ in range(2):  # on a GPU, the error comes at the next call
            periodic_graph(pos.float(), 2.5, cell.float(), pbc, ptr, max_edges=count - 1)[2].cpu()
    assert periodic_graph(pos.float(), 2.5, cell.float(), pbc, ptr, max_edges=count)[2].all()


def test_fixed_shapes_compile_as_one_graph():
    def energy(pos, cell):
        index, shifts, mask = periodic_graph(pos, 3.0, cell, torch.ones(3, dtype=torch.bool), None, max_edges=200)
        return (edge_vectors(pos, index, shifts, cell).square().sum(1) * mask).sum()

    pos = torch.rand(3, 3, dtype=torch.float64)
    assert torch.compile(energy, fullgraph=True, backend="aot_eager")(pos, SKEWED) == energy(pos, SKEWED) > 0


@pytest.mark.gpu
def test_fixed_shapes_never_wait():
    pos, cell, pbc, ptr = joined(systems(), "cuda")
    periodic_graph(pos, 3.0, cell, pbc, ptr, max_edges=9000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = periodic_graph(pos, 3.0, cell, pbc, ptr, max_edges=9000)
    pos.mul_(0.9)
    graph.replay()
    assert all(map(torch.equal, got, periodic_graph(pos, 3.0, cell, pbc, ptr, max_edges=9000)))


@pytest.mark.parametrize("max_edges", [None, 100])
@pytest.mark.parametrize(
    ("field", "place", "value", "message"),
    [
        ("pos", (3, 1), math.nan, "'pos' of graph 1 is not finite"),
        ("cell", (1, 2), 0, "'cell' of graph 1 is singular"),
        ("cell", (1, slice(0, 2)), 1, "'cell' of graph 1 is singular"),
        ("cell", (1, 0, 0), math.inf, "'cell' of graph 1 is singular"),
        ("cell", (1, 0, 0), 1e-5, "'cell' of graph 1 that it reaches over 100,000 images"),
        ("ptr", 2, 3, "ptr"),
        ("ptr", 1, 5, "ptr"),
    ],
)
def test_bad_input(device, max_edges, field, place, value, message):  # noqa: F811
    pos, cell, pbc, ptr = joined([(torch.rand(2, 3), 4 * torch.eye(3), [True] * 3)] * 2, device)
    {"pos": pos, "cell": cell, "ptr": ptr}[field][place] = value
    with pytest.raises(ValueError, match=message):
        for _ in range(2):
            periodic_graph(pos, 2, cell, pbc, ptr, max_edges)[0].cpu()


def test_forces_and_stresses():
    pos, cell, pbc, ptr = joined(systems()[:3:2])
    index, shifts = periodic_graph(pos, 2.0, cell, pbc, ptr)
    batch = torch.repeat_interleave(ptr.diff())

    def energy(pos, cell):
        return edge_vectors(pos, index, shifts, cell, batch).norm(dim=1).reciprocal().sum()

    assert torch.autograd.gradcheck(energy, (pos.requires_grad_(), cell.requires_grad_()))
    assert torch.autograd.gradgradcheck(energy, (pos, cell))
    for arguments in ((shifts,), (shifts, cell), (shifts, cell[0], batch), (shifts[1:], cell, batch)):
        with pytest.raises(ValueError, match="cell|shifts"):
            edge_vectors(pos, index, *arguments)


@pytest.mark.parametrize(
    "transform",
    [
        *(T.ToUndirected(), T.RemoveDuplicatedEdges(), T.RemoveSelfLoops(), T.AddRemainingSelfLoops(), T.GCNNorm()),
        T.TwoHop(),
    ],
    ids=repr,
)
def test_transforms_that_would_spoil_the_edges(transform):
    crystal = T.PeriodicGraph(2.5)(Data(pos=torch.rand(4, 3), cell=2 * torch.eye(3)[None]))
    with pytest.raises(ValueError, match=f"{type(transform).__name__} ignores 'edge_shift'"):
        transform(crystal)
