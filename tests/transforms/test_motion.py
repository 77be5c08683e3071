"""A transform moves all that belongs to the positions, or refuses."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData

import tdgraph.transforms as T
from tdgraph import DataLoader, collate
from tdgraph.neighbors import edge_vectors
from tests.graphs import InMemory

SHEAR = [[1.0, 0.5, 0], [0, 1, 0.25], [0, 0, 1]]
RIGID = [
    T.RandomRotate((90, 90), 2),
    T.RandomRotate(180, 1),
    T.RandomFlip(0, p=1),
    T.RandomOrientation(),
    T.NormalizeRotation(),
    T.LinearTransformation([[0.0, 1, 0], [0, 0, 1], [1, 0, 0]]),
    T.RandomScale((-1, -1)),
]
STRETCHING = [T.LinearTransformation(SHEAR), T.RandomShear(0.3)]
SCALING = [T.RandomScale((2, 3)), T.NormalizeScale()]


def name_of(transform):
    return type(transform).__name__


def each_way(transform, graphs):
    """The transformed graphs: of single ones, of a batch, and from the loader."""
    (loaded,) = DataLoader(InMemory(graphs, transform), len(graphs))
    return [*map(transform, graphs), *transform(collate(graphs)).to_data_list(), *loaded.to_data_list()]


@pytest.mark.parametrize("transform", RIGID + STRETCHING + SCALING, ids=name_of)
@pytest.mark.parametrize("shape", [(3, 3), (1, 3, 3), (9,)])
def test_atoms_keep_their_place_in_the_cell(transform, shape):
    crystal = Data(pos=torch.tensor([[0.0, 0, 0], [1, 0, 0]]), cell=torch.diag(torch.tensor([2.0, 3, 4])).view(shape))
    for got in each_way(T.Compose([transform, T.PeriodicGraph(2.5)]), [crystal] * 2):
        fraction = (got.pos[1] - got.pos[0]) @ got.cell.view(3, 3).inverse()
        assert_close(fraction, torch.tensor([0.5, 0, 0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("transform", RIGID, ids=name_of)
def test_periodic_edges_keep_their_lengths(transform):
    crystal = T.PeriodicGraph(2.5)(Data(pos=torch.rand(4, 3), cell=torch.diag(torch.tensor([2.0, 3, 4]))))
    got, expected = (
        edge_vectors(graph.pos, graph.edge_index, graph.edge_shift, graph.cell).norm(dim=1)
        for graph in (transform(crystal), crystal)
    )
    assert_close(got, expected)


def labelled(pos):
    """Each label is a function of `pos` that turns with it."""
    spread = pos.T @ pos
    voigt = spread[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
    return Data(
        pos=pos,
        forces=-pos,
        REF_forces=2 * pos.flatten(),
        dipole=pos.sum(0),
        normal=pos / pos.norm(dim=1, keepdim=True),
        stress=voigt[None],
        REF_stress=voigt,
        virial=spread,
        REF_virial=spread.flatten()[None],
        atom_stresses=pos[:, :, None] * pos[:, None],
        von_mises_stress=pos.norm(dim=1),
        energy=pos.square().sum()[None],
    )


@pytest.mark.parametrize("transform", RIGID, ids=name_of)
@pytest.mark.parametrize("sizes", [(4, 4), (2, 5)])
def test_labels_turn_unasked(transform, sizes):
    given = [labelled(torch.randn(size, 3, dtype=torch.float64)) for size in sizes]
    for got in each_way(transform, given):
        assert_close(got.to_dict(), labelled(got.pos).to_dict(), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(transform(given[0]).pos, given[0].pos)


@pytest.mark.parametrize("kind", [T.RandomOrientation, lambda **lists: T.RandomRotate(180, **lists)])
def test_listed_fields(kind):
    def graph(pos):
        known = labelled(pos)
        return Data(
            pos=pos, spin=pos.flatten(), sigma=known.stress, stress=known.stress, forces=torch.ones(len(pos), 3)
        )

    transform = kind(vectors="spin", tensors=["sigma", "stress"], invariant=["forces"])
    for got in each_way(transform, [graph(torch.randn(size, 3, dtype=torch.float64)) for size in (2, 4)]):
        assert_close(got.to_dict(), graph(got.pos).to_dict())


@pytest.mark.parametrize("transform", SCALING, ids=name_of)
def test_a_scaling_leaves_labels(transform):
    given = labelled(torch.randn(4, 3))
    for got in each_way(transform, [given] * 2):
        assert torch.equal(got.forces, given.forces) and torch.equal(got.stress, given.stress)
    with pytest.raises(ValueError, match="'shifts' of graph 0 may have to"):
        transform(Data(pos=given.pos, shifts=torch.ones(5, 3)))


@pytest.mark.parametrize("transform", STRETCHING, ids=name_of)
def test_a_shear_keeps_normals_upright_and_refuses_forces(transform):
    flat = Data(pos=torch.eye(3), normal=torch.full((3, 3), 3**-0.5))
    for got in each_way(transform, [flat] * 2):
        assert_close(got.normal @ (got.pos - got.pos[0]).T, torch.zeros(3, 3))
        assert_close(got.normal.norm(dim=1), torch.ones(3))
    with pytest.raises(ValueError, match="'forces' of graph 0 turns with 'pos', but has no rule"):
        transform(Data(pos=flat.pos, forces=flat.pos))


@pytest.mark.parametrize("transform", [T.RandomOrientation(), T.RandomRotate(9), T.RandomShear(0.1)], ids=name_of)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("dipole", [1.0, 0.0, 0.0], "must be a dense tensor"),
        ("dipole", [1, 0, 0], "must be a dense tensor"),
        ("lattice", torch.eye(3).numpy(), "must be a dense tensor"),
        ("cell", torch.ones(3), "has the shape"),
        ("principal_stress", torch.ones(4, 3), "has the shape"),
        ("field", [0.0, 0.0, 1.0], "may have to turn"),
        ("spin", torch.ones(4, 3), "may have to turn"),
        ("spin", torch.ones(12), "may have to turn"),
    ],
)
def test_what_cannot_turn(transform, name, value, message):
    with pytest.raises(ValueError, match=f"'{name}' of graph 0 {message}"):
        transform(Data(pos=torch.ones(4, 3), **{name: value}))


def test_other_refusals():
    with pytest.raises(ValueError, match="has no field 'forces'"):
        T.RandomOrientation(vectors=["forces"])(Data(pos=torch.ones(2, 3)))
    with pytest.raises(ValueError, match="'sigma' of graph 0 may have to turn"):
        T.RandomOrientation()(Data(pos=torch.ones(2, 3), sigma=torch.ones(1, 6)))
    with pytest.raises(ValueError, match="cannot move 'cell'"):
        T.RandomScale((1, 2))(Data(pos=torch.ones(2, 4, 3), cell=torch.eye(3)))


def test_features_stay_as_in_pyg():
    given = Data(pos=torch.rand(4, 3), x=torch.rand(4, 3), rgb=torch.rand(4, 3), cell=torch.tensor([7]))
    got = T.RandomRotate(90)(given)
    assert all(torch.equal(got[name], given[name]) for name in ("x", "rgb", "cell"))


def test_a_heterogeneous_crystal():
    given = HeteroData(atom={"pos": torch.eye(3)[:2]}, site={"pos": torch.eye(3)[2:]})
    given.cell = torch.eye(3)
    got = T.LinearTransformation(SHEAR)(given)
    assert_close(got.cell, torch.tensor(SHEAR).T)
    assert_close(torch.cat([got["atom"].pos, got["site"].pos]), got.cell)
