"""Fields follow their rows, bad input is named, and users' own transforms get what they were written for."""

import pytest
import torch
import torch_geometric.transforms as PyG
from torch_geometric.data import Batch, Data, HeteroData

import tdgraph.transforms as T
from tdgraph import DataLoader, Field, GraphBatch, collate
from tests.graphs import A, B, InMemory, assert_same, graph
from tests.transforms.cases import graphs

STRUCTURAL = [
    T.AddSelfLoops(),
    T.AddRemainingSelfLoops(),
    T.RemoveSelfLoops(),
    T.RemoveDuplicatedEdges(),
    T.RemoveIsolatedNodes(),
    T.GCNNorm(),
    T.VirtualNode(),
    T.TwoHop(),
    T.FaceToEdge(),
    T.FixedPoints(7),
    T.RadiusGraph(2.0),
    T.KNNGraph(3, force_undirected=True),
    T.DropEdges(0.3),
    T.DropNodes(0.3),
    T.AddRandomEdges(0.5),
]


@pytest.mark.parametrize("transform", STRUCTURAL, ids=repr)
def test_declared_fields_stay_with_their_rows(transform):
    """Each node has a name, and each edge and pointer knows the names that it began with."""
    given = graphs("pos", "face")
    for each in given:
        each.name = torch.arange(each.num_nodes) + 1
        each.ends = each.name[each.edge_index]
        each.link = torch.randint(each.num_edges, (each.num_nodes,)) if each.num_edges else -torch.ones_like(each.name)
        each.linked = torch.nn.functional.pad(each.ends, (0, 1)).T[each.link]
    fields = {
        "name": Field("node"),
        "ends": Field("edge", dim=1),
        "link": Field("node", "edge"),
        "linked": Field("node"),
    }
    result = transform(collate(given, fields))
    old, has_link = result.ends[0] > 0, result.link >= 0
    assert (
        result.validate()
        and old.any()
        and has_link.any()
        and torch.equal(result.y, torch.cat([each.y for each in given]))
    )
    assert torch.equal(result.name[result.edge_index][:, old], result.ends[:, old])
    assert torch.equal(result.ends.T[result.link[has_link]], result.linked[has_link])


def test_new_edges_get_zeros():
    result = T.AddSelfLoops()(A(edge_attr=torch.tensor([[5, 6]]), edge_weight=torch.tensor([0.5])))
    assert result.edge_attr.tolist() == [[5, 6], [0, 0], [0, 0]] and result.edge_weight.tolist() == [0.5, 1, 1]


def test_a_guess_that_matters_warns():
    with pytest.warns(UserWarning, match="'length' was taken for a field of the nodes"):
        assert len(T.AddSelfLoops()(graph([1, 2], [(0, 1), (1, 0)], length=torch.ones(2))).length) == 2
    with pytest.warns(UserWarning, match="'bonds' is no tensor"):
        T.AddSelfLoops()(collate([A(bonds=["-"]), B(bonds=["-", "="])]))
    with pytest.warns(UserWarning, match="Pad last"):
        T.AddSelfLoops()(collate([A(), B()]).pad_to(9, 9))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.Distance(), "Distance: graph 0 has no field 'pos'"),
        (T.SamplePoints(3), "has no field 'pos'"),
        (T.OneHotDegree(1), "'edge_index' of graph 2 gives node 1 the degree 2, more than max_degree=1"),
        (T.ToDense(2), "graph 1 has 3 nodes, more than num_nodes=2"),
        (T.ToDense(), "needs num_nodes="),
    ],
)
def test_errors(transform, message):
    with pytest.raises(ValueError, match=message):
        transform(collate([A(), B(), graph([1, 2], [(1, 0), (1, 1)])]))


def test_errors_of_one_graph():
    for transform in (T.OneHotDegree(3), T.AddRandomWalkPE(2), T.DropEdges(0.1), T.ToDense()):
        with pytest.raises(ValueError, match="has no field 'edge_index'"):
            transform(Data(x=torch.ones(2)))
    with pytest.raises(ValueError, match="max_degree=0"):
        T.OneHotDegree(0)(A())
    with pytest.raises(ValueError, match="between 0 and 1"):
        T.DropNodes(1.5)
    assert_same(T.ToDense()(B()), PyG.ToDense()(B()))


class Counted(T.BatchTransform):
    def forward(self, batch):
        batch.x = batch.x - batch.broadcast(batch.pool("x", "min")) + 100 * len(batch)
        return batch


class Shifted(T.NormalizeFeatures):
    def forward(self, data):
        assert type(data) is Data
        data.x += data.x.max()
        return super().forward(data).update({"size_of": data.num_nodes})


def test_a_transform_of_one_s_own():
    batch = collate([A(), B()])
    assert Counted()(batch).x[:, 0].tolist() == [200, 201, 200, 210, 220] and batch.x[0] == 1
    assert type(Counted()(batch.to_pyg())) is type(batch.to_pyg()) and Counted()(B()).x[:, 0].tolist() == [
        100,
        110,
        120,
    ]
    assert Counted()(batch[0]).batch_size == ()
    for forward, error in ((lambda self, batch: None, TypeError), (lambda self, batch: batch[:1], ValueError)):
        with pytest.raises(error, match="Faulty returned"):
            type("Faulty", (T.BatchTransform,), {"forward": forward})()(batch)


def test_a_subclass_of_a_pyg_name_gets_single_graphs():
    batch = collate([A(), B()])
    for transform in (Shifted(), T.Compose([Shifted()])):
        assert transform(batch).size_of.tolist() == [2, 3] and batch.x[0] == 1


def test_compose_keeps_its_order():
    given = graphs("x", "pos")
    steps = [
        T.Center(),
        PyG.NormalizeScale(),
        T.Compose([T.Distance(), lambda data: data.update({"n": data.num_edges})]),
        T.AddSelfLoops(),
    ]
    expected = Batch.from_data_list([PyG.Compose(steps)(each) for each in given])
    for result in (T.Compose(steps)(collate(given)).to_pyg(), Batch.from_data_list(T.Compose(steps)(given))):
        torch.testing.assert_close(result.to_dict(), expected.to_dict(), equal_nan=True)
    assert isinstance(T.Compose([])(collate(given)), GraphBatch)


def test_a_label_as_long_as_the_edges_by_chance():
    given = graph(range(6), [(0, 1)] * 12, y=torch.arange(12.0))
    with pytest.warns(UserWarning, match="'y' was taken for"):
        assert torch.equal(T.AddSelfLoops()(given).y, given.y)
    dataset = InMemory([given, B(y=torch.ones(12))], T.Compose([T.VirtualNode(), PyG.Constant()]))
    assert next(iter(DataLoader(dataset, 2, fields={"y": Field("graph")}))).y.shape == (2, 12)


def test_writing_in_place_leaves_the_input():
    class Increment(T.BatchTransform):
        def forward(self, batch):
            batch.x += 1
            return batch

    dataset = InMemory([A(), B()])
    assert Increment()(dataset).x[0] == 2 and dataset[0].x[0] == 1


def test_a_subclass_s_own_call_gets_single_graphs():
    class Centred(T.AddSelfLoops):
        def __call__(self, data):
            return super().__call__(data).update({"x": data.x - data.x.mean()})

    assert Centred()(Batch.from_data_list([A(), B()])).x[:, 0].tolist() == [-0.5, 0.5, -10, 0, 10]


def test_single_graphs_that_pyg_takes():
    bipartite = HeteroData({"u": {"x": torch.ones(2, 1)}, ("u", "r", "m"): {"edge_index": torch.tensor([[0], [4]])}})
    labelled = graph([1, 2, 3], [(1, 2)], pos=torch.rand(3, 2), batch=torch.tensor([1, 0, 1]))
    assert_same(T.ToUndirected()(bipartite), PyG.ToUndirected()(bipartite))
    for name in ("Center", "ToUndirected", "RemoveIsolatedNodes"):
        assert_same(getattr(T, name)()(labelled), getattr(PyG, name)()(labelled))
    assert T.ToDense(9)(Data(edge_index=A().edge_index, num_nodes=2)).num_nodes == 2
    assert_same(T.Compose([lambda values: graph(values), T.Constant()])(range(2)), PyG.Constant()(graph([0, 1])))
    with pytest.warns(UserWarning, match="'mol_index' is not renumbered"):
        assert T.RemoveIsolatedNodes()(graph([1, 2, 3], [(1, 2)], mol_index=torch.tensor([7]))).mol_index == 7
