"""The random transforms: their distributions, that graphs draw apart, and that a seed repeats."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

import tdgraph.transforms as T
from tdgraph import Field, collate
from tests.graphs import CITES, WRITES, assert_same, citation, sample
from tests.transforms.cases import graphs

COUNT = 4000
RING = torch.tensor([[0, 1, 2, 3, 1, 2, 3, 0], [1, 2, 3, 0, 0, 1, 2, 3]])


def copies(**fields):
    return collate([Data(**fields)])[torch.zeros(COUNT, dtype=torch.int64)]


def near(values, expected, tolerance=0.03):
    assert_close(values.double(), torch.as_tensor(expected).double().expand_as(values), atol=tolerance, rtol=0)


def is_uniform(values, low, high):
    near(((values - low) / (high - low)).flatten().sort()[0], torch.linspace(0, 1, values.numel()))


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomRotate(90),
        T.RandomJitter(0.1),
        T.RandomFlip(0),
        T.RandomScale((1, 2)),
        T.RandomShear(0.2),
        T.RandomOrientation(),
        T.SamplePoints(5),
        T.FixedPoints(5),
        T.FixedPoints(3, replace=False),
        T.DropEdges(0.5),
        T.DropEdges(0.5, force_undirected=True),
        T.DropNodes(0.5),
        T.AddRandomEdges(0.5),
        T.MaskFeatures(0.5),
        T.AddLaplacianEigenvectorPE(2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seed_repeats(transform, device, monkeypatch):
    given = [
        data.update({"face": torch.arange(3)[:, None]})
        for data in graphs("x", "pos", "edge_attr")
        if data.num_nodes > 2
    ]
    batch, results = collate(given).to(device), []
    for seed, backend in ((1, ""), (1, "torch"), (2, "")):
        monkeypatch.setenv("TDGRAPH_BACKEND", backend)
        torch.manual_seed(seed)
        result = transform(batch)
        assert result.validate() and len(result) == len(given)
        results.append(torch.cat([value.flatten().float() for value in result.to_pyg().to_dict().values()]))
    assert_close(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert_same(batch.cpu().to_pyg(), collate(given).to_pyg())
    assert type(transform(given[0])) is Data


@pytest.mark.parametrize(("axis", "width"), [(0, 3), (1, 3), (2, 3), (0, 2)])
def test_rotate(axis, width):
    pos = torch.randn(4, width)
    fixed = T.RandomRotate((30, 30), axis)
    assert_close(fixed(copies(pos=pos)[:2]).pos[4:], fixed._by_pyg(Data(pos=pos)).pos)
    x, y = T.RandomRotate((10, 100), 2)(copies(pos=torch.eye(width)[:1])).pos[:, :2].T
    is_uniform(torch.atan2(-y, x).rad2deg(), 10, 100)


def test_jitter_flip_and_scale():
    batch = copies(pos=torch.ones(2, 2))
    moved = T.RandomJitter([0.1, -2])(batch).pos - 1
    is_uniform(moved[:, 0], -0.1, 0.1)
    is_uniform(moved[:, 1], -2, 2)
    flipped = T.RandomFlip(-1, p=0.25)(batch).pos.view(-1, 2, 2)
    assert (flipped[..., 0] == 1).all() and torch.equal(flipped[:, 0], flipped[:, 1])
    near((flipped[:, 0, 1] == -1).float().mean(), 0.25)
    scaled = T.RandomScale((2, 5))(batch).pos.view(-1, 4)
    assert (scaled == scaled[:, :1]).all()
    is_uniform(scaled[:, 0], 2, 5)


def test_orientations_are_uniform():
    matrices = T.RandomOrientation()(copies(pos=torch.eye(3))).pos.view(-1, 3, 3)
    near(matrices @ matrices.mT, torch.eye(3), 1e-5)
    near(matrices.det(), 1, 1e-5)
    for entries in matrices.flatten(1).T:  # a coordinate of a uniform direction is uniform
        is_uniform(entries, -1, 1)
    angle = ((matrices.diagonal(0, 1, 2).sum(1) - 1) / 2).clamp(-1, 1).acos()
    is_uniform(angle - angle.sin(), 0, math.pi)


@pytest.mark.parametrize("sizes", [(3, 3), (2, 5)])
@pytest.mark.parametrize("shape", [(3, 3), (1, 3, 3)])
def test_labels_turn_with_their_graph(sizes, shape):
    def crystal(pos):
        pos = pos.double()
        spread = (pos.T @ pos).view(shape)
        return Data(
            pos=pos,
            force=-pos,
            dipole=pos.sum(0),
            stress=spread,
            cell=pos[[0, 1, 1]].view(shape),
            rgb=torch.ones(len(pos), 3),
            charges=torch.ones(len(pos)),
        )

    given = [crystal(torch.randn(size, 3)) for size in sizes]
    transform = T.RandomOrientation(["force", "dipole"], "stress", ["rgb"])
    for got in (*transform(collate(given)).to_data_list(), transform(given[0])):
        assert_close(got.to_dict(), crystal(got.pos).to_dict())
    with pytest.raises(ValueError, match="'rgb' of graph 0 may have to turn"):
        T.RandomOrientation()(collate(given))


def test_points_of_a_surface():
    pos = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 1], [0, 1, 1]])
    batch = copies(pos=pos, x=torch.arange(6), face=torch.tensor([[0, 0, 3], [1, 0, 4], [2, 0, 5]]))
    result = T.SamplePoints(2, include_normals=True)(batch)
    x, y, z = result.pos.T
    near(z.mean(), 0.75)
    along = x / (1 + 2 * z)
    assert result.face is None and result.num_nodes == 2 * COUNT and (along + y <= 1 + 1e-6).all()
    is_uniform((along + y).square(), 0, 1)
    is_uniform(y / (along + y), 0, 1)
    near(result.normal, [0, 0, 1], 1e-6)
    assert torch.equal(result.x, 3 * z.long() + torch.stack([1 - along - y, along, y]).argmax(0))
    assert torch.equal(T.SamplePoints(2, remove_faces=False)(batch)[1].face, batch[1].face)
    with pytest.raises(ValueError, match="'face' of graph 1 has the area 0"):
        T.SamplePoints(2)(collate([batch[0].to_pyg(), batch[0].to_pyg().update({"pos": torch.zeros(6, 3)})]))


@pytest.mark.parametrize(
    ("options", "size", "most"),
    [({}, 6, 6), ({"replace": False}, 4, 1), ({"replace": False, "allow_duplicates": True}, 6, 2)],
)
def test_fixed_points(options, size, most):
    batch = copies(x=torch.arange(4), edge_index=RING, edge_attr=RING.T)
    result = T.FixedPoints(6, **options)(batch)
    drawn = torch.nn.functional.one_hot(result.x.view(COUNT, size))
    near(drawn.float().mean(0), 0.25)
    assert drawn.sum(1).max() == most and torch.equal(result.x[result.edge_index].T, result.edge_attr)
    assert result.num_edges == drawn.any(1)[:, RING].all(1).sum()
    assert T.FixedPoints(2, **options)(batch).num_nodes == 2 * COUNT


@pytest.mark.parametrize("force_undirected", [False, True])
def test_drop_edges(force_undirected):
    result = T.DropEdges(0.3, force_undirected)(copies(x=torch.arange(4), edge_index=RING, edge_attr=torch.arange(8)))
    kept = result.pool(torch.nn.functional.one_hot(result.edge_attr), level="edge").float()
    assert torch.equal(result.x[result.edge_index], RING[:, result.edge_attr])
    near(kept.mean(0), 0.7)
    near(kept.T.corrcoef(), torch.eye(4).repeat(2, 2) if force_undirected else torch.eye(8), 0.06)


def test_an_edge_and_its_reverse_of_another_type_go_together():
    result = T.DropEdges(0.5, force_undirected=True)(T.ToUndirected()(collate(sample(citation, 30))))
    assert torch.equal(result[WRITES].edge_index.flip(0), result["rev_writes"].edge_index) and result[WRITES].num_edges


def test_drop_nodes():
    graph = Data(x=torch.arange(4), edge_index=RING, edge_attr=RING.T, parent=torch.tensor([3, 0, 1, 2]))
    result = T.DropNodes(0.25)(collate([graph], {"parent": Field("node", "node")})[[0] * COUNT])
    near(result.x.bincount() / COUNT, 0.75)
    near(torch.tensor(result.num_edges / COUNT / 8), 0.75**2)
    assert torch.equal(result.x[result.edge_index].T, result.edge_attr)
    assert ((result.parent == -1) | (result.x[result.parent] == (result.x - 1) % 4)).all()


@pytest.mark.parametrize(("nodes", "p", "added"), [(5, 0.3, 2), (5, 1, 8), (4, 1, 4), (5, 0, 0)])
def test_add_random_edges(nodes, p, added):
    result = T.AddRandomEdges(p)(copies(x=torch.arange(nodes), edge_index=RING, edge_attr=torch.ones(8)))
    index = result.x[result.edge_index].view(2, COUNT, 8 + added)
    assert result.validate() and (index[..., :8] == RING[:, None]).all() and result.edge_attr.sum() == 8 * COUNT
    counts = torch.nn.functional.one_hot(index[0] * nodes + index[1], nodes * nodes).sum(1)
    expected = (1 - torch.eye(nodes)) * added / (nodes * (nodes - 1) - 8)
    assert counts.max() == 1
    near(counts.float().mean(0).view(nodes, nodes), expected.index_put((*RING,), torch.tensor(1.0)))


def test_augmentations_of_heterogeneous_graphs():
    batch = collate(sample(citation, 30))
    for transform in (T.AddRandomEdges(0.5), T.DropEdges(0.5), T.DropNodes(0.5)):
        result = transform(batch)
        assert result.validate() and all(
            result[edge_type].num_edges != batch[edge_type].num_edges for edge_type in (CITES, WRITES)
        )
    assert (T.MaskFeatures(0.5)(batch)["paper"].x == 0).any()


def test_mask_features():
    x = T.MaskFeatures(0.2)(copies(x=torch.full((2, 3), 7))).x.view(COUNT, 2, 3)
    assert torch.equal(x[:, 0], x[:, 1]) and x.unique().tolist() == [0, 7]
    near((x[:, 0] == 0).float().mean(0), 0.2)
    near(x[:, 0].float().T.corrcoef(), torch.eye(3), 0.06)


def test_signs_of_eigenvectors():
    path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    signs = T.AddLaplacianEigenvectorPE(2, "pe")(copies(edge_index=path, num_nodes=3)).pe[::3].sign()
    near(signs.mean(0), 0, 0.06)
    near(signs.T.corrcoef(), torch.eye(2), 0.06)
