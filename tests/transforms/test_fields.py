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
    T.FixedPoints(7),
    T.DropEdges(0.3),
    T.DropNodes(0.3),
    T.AddRandomEdges(0.5),
]


@pytest.mark.parametrize("transform", STRUCTURAL, ids=repr)
def test_declared_fields_stay_with_their_rows(transform):
    """Each node has a name, and each edge and pointer knows the names that it began with."""
    given = graphs("pos", "face")
    for data in given:
        data.name = torch.arange(data.num_nodes) + 1
        data.ends = data.name[data.edge_index]
        data.link = torch.randint(data.num_edges, (data.num_nodes,)) if data.num_edges else -torch.ones_like(data.name)
        data.linked = torch.nn.functional.pad(data.ends, (0, 1)).T[data.link]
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
        and torch.equal(result.y, torch.cat([data.y for data in given]))
    )
    assert torch.equal(result.name[result.edge_index][:, old], result.ends[:, old])
    assert torch.equal(result.ends.T[result.link[has_link]], result.linked[has_link])


def test_new_edges_get_zeros():
    result = T.AddSelfLoops()(A(edge_attr=torch.tensor([[5, 6]]), edge_weight=torch.tensor([0.5])))
    assert result.edge_attr.tolist() == [[5, 6], [0, 0], [0, 0]] and result.edge_weight.tolist() == [0.5, 1, 1]


@pytest.mark.parametrize(
    "transform", [T.RadiusGraph(2.0), T.KNNGraph(2), T.FaceToEdge(), T.PeriodicGraph(2.0)], ids=repr
)
def test_the_fields_of_replaced_edges_go(transform):
    shared = {"pos": torch.eye(3), "cell": 3 * torch.eye(3), "face": torch.arange(3)[:, None]}
    given = B(
        **shared, edge_weight=torch.ones(2), edge_order=torch.ones(2), w=torch.ones(2), link=torch.tensor([0, 1, 1])
    )
    result = transform(collate([given] * 2, {"w": Field("edge"), "link": Field("node", "edge")}))
    assert result.validate() and result.num_edges >= 12 and result.link.tolist() == [-1] * 6
    assert not any(name in result for name in ("edge_weight", "edge_order", "w"))
    assert transform(B(**shared, edge_weight=torch.ones(2))).edge_weight is None
    with pytest.raises(ValueError, match="'w' could go with the edges or the graphs"):
        transform(B(**shared, w=torch.ones(2)))


def test_a_guess_that_matters_is_an_error():
    with pytest.raises(ValueError, match=r"fields=\{'length': Field\('node'\)\} or Field\('edge'\)"):
        T.AddSelfLoops()(graph([1, 2], [(0, 1), (1, 0)], length=torch.ones(2)))
    with pytest.raises(ValueError, match="'mass' could go with the graphs or the nodes"):
        T.VirtualNode()(graph([1], mass=torch.ones(1)))
    with pytest.raises(ValueError, match="'bonds' is no tensor"):
        T.AddSelfLoops()(collate([A(bonds=["-"]), B(bonds=["-", "="])]))
    with pytest.raises(ValueError, match="Pad last"):
        T.AddSelfLoops()(collate([A(), B()]).pad_to(9, 9))
    with pytest.raises(ValueError, match="'class_index' would be renumbered"):
        T.RemoveIsolatedNodes()(graph([1, 2, 3], [(1, 2), (2, 1)], class_index=torch.tensor([2])))
    with pytest.raises(ValueError, match="ignores 'edge_shift'"):
        T.ToUndirected()(A(edge_shift=torch.tensor([[1, 0, 0]])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "transform",
    [T.RemoveDuplicatedEdges(), T.RemoveSelfLoops(), T.RemoveIsolatedNodes(), T.DropEdges(0), T.AddRandomEdges(0)],
    ids=repr,
)
def test_a_guess_that_changes_nothing_is_silent(transform):
    ring = graph([1, 2, 3], [(0, 1), (1, 2), (2, 0)], w=torch.arange(3.0), tags=list("abc"))
    assert_same(transform(ring), ring)


def test_usual_fields_of_one_graph_need_no_declaration():
    cloud = Data(x=torch.arange(9), y=torch.arange(9), rgb=torch.arange(9), stop_mask=torch.arange(9) > 3)
    result = T.Compose([T.FixedPoints(3), T.FixedPoints(2)])(cloud)
    assert result.x.tolist() == result.y.tolist() == result.rgb.tolist() and torch.equal(result.stop_mask, result.x > 3)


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
    expected = Batch.from_data_list([PyG.Compose(steps)(data) for data in given])
    for result in (T.Compose(steps)(collate(given)).to_pyg(), Batch.from_data_list(T.Compose(steps)(given))):
        torch.testing.assert_close(result.to_dict(), expected.to_dict(), equal_nan=True)
    assert isinstance(T.Compose([])(collate(given)), GraphBatch)


def test_a_label_as_long_as_the_edges_by_chance():
    given = graph(range(6), [(0, 1)] * 12, y=torch.arange(12.0))
    with pytest.raises(ValueError, match="'y' could go with the edges or the graphs"):
        T.AddSelfLoops()(given)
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
    assert T.RemoveIsolatedNodes()(graph([1, 2, 3], [(1, 2)], mol_index=torch.tensor([7]))).mol_index == 7
