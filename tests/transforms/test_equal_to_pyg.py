"""The deterministic transforms give what PyG's give on each graph, on every back end and for every kind of input."""

import pickle

import pytest
import torch
import torch_geometric
import torch_geometric.transforms as PyG
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce, get_laplacian, to_dense_adj, to_undirected

import tdgraph.transforms as T
from tdgraph import GraphBatch, collate
from tests.graphs import CITES, WRITES, InMemory, bipartite, citation, sample
from tests.transforms.cases import assert_close, graphs, per_graph

NORMS = [{}, {"norm": False}, {"max_value": 3.0}, {"cat": False}]
FILLS = [
    {},
    {"attr": "edge_attr"},
    *({"attr": "edge_attr", "fill_value": fill} for fill in (2, "mean", "max", torch.tensor([1.0, 2.0]))),
]
REDUCTIONS = [{"reduce": reduce} for reduce in ("add", "mean", "min", "max", "mul")]
FEATURES = [("x",), ("x", "flat"), ("num_nodes",)]
PLACED = [("pos",), ("pos", "edge_attr"), ("pos", "edge_attr", "flat")]

# Each name, with its options and the fields to try it on.
TABLE = [
    ("Constant", [{}, {"value": 3, "cat": False}], FEATURES),
    (
        "OneHotDegree",
        [{"max_degree": 14}, {"max_degree": 20, "in_degree": True}, {"max_degree": 14, "cat": False}],
        FEATURES,
    ),
    ("LocalDegreeProfile", [{}], FEATURES),
    (
        "NormalizeFeatures",
        [{}, {"attrs": ["edge_attr", "y", "absent"]}],
        [("x", "edge_attr"), ("x", "edge_attr", "flat")],
    ),
    ("TargetIndegree", NORMS, [("x",), ("x", "edge_attr"), ("x", "edge_attr", "flat")]),
    *((name, FILLS[:1], [("x",), ("num_nodes", "edge_weight")]) for name in ("AddSelfLoops", "AddRemainingSelfLoops")),
    *((name, FILLS[1:], [("x", "edge_attr")]) for name in ("AddSelfLoops", "AddRemainingSelfLoops")),
    ("RemoveSelfLoops", [{}], [("x",), ("x", "edge_weight")]),
    ("ToUndirected", REDUCTIONS, [("x", "edge_attr", "edge_weight")]),
    ("ToUndirected", [{}], [("num_nodes",), ("x", "edge_type")]),
    ("RemoveDuplicatedEdges", REDUCTIONS, [("x", "edge_attr", "edge_weight")]),
    ("RemoveDuplicatedEdges", [{"key": "edge_type"}], [("x", "edge_type")]),
    ("RemoveIsolatedNodes", [{}], [("x", "pos", "edge_attr"), ("num_nodes",)]),
    ("GCNNorm", [{}, {"add_self_loops": False}], [("x",), ("x", "edge_weight")]),
    ("FaceToEdge", [{}, {"remove_faces": False}], [("pos", "face")]),
    ("ToDense", [{"num_nodes": 41}], [("x", "pos"), ("x", "edge_attr", "edge_weight")]),
    ("Center", [{}], [("pos",), ("x",)]),
    ("NormalizeScale", [{}], [("pos",)]),
    ("LinearTransformation", [{"matrix": [[1.0, 2, 0], [0, 1, 0], [3, 0, 2]]}], [("pos", "x")]),
    *((name, [*NORMS, {"interval": (-1.0, 3.0)}], PLACED) for name in ("Distance", "Cartesian")),
]
CASES = [(name, option, fields) for name, options, choices in TABLE for option in options for fields in choices]


def pair(name, options):
    return getattr(T, name)(**options), getattr(PyG, name)(**options)


def check(name, options, given):
    ours, theirs = pair(name, options)
    batch, expected = collate(given), per_graph(theirs, given)
    assert_close(ours(batch).to_pyg(), expected)
    assert_close(batch.to_pyg(), Batch.from_data_list(given))
    return ours, theirs


@pytest.mark.parametrize(("name", "options", "fields"), CASES, ids=str)
def test_each_option(name, options, fields, monkeypatch):
    given = graphs(*fields)
    ours, theirs = check(name, options, given)
    assert repr(pickle.loads(pickle.dumps(ours))) == repr(theirs) and isinstance(ours, type(theirs))
    assert_close(ours(Batch.from_data_list(given)), per_graph(theirs, given))
    for graph in given[2:4]:
        before = graph.clone()
        assert_close(ours(graph), theirs(graph.clone()))
        assert_close(graph, before)
    monkeypatch.setenv("TDGRAPH_BACKEND", "torch")
    check(name, options, given)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options", "fields"), CASES, ids=str)
def test_on_a_gpu(name, options, fields):
    (ours, theirs), given = pair(name, options), graphs(*fields)
    result = ours(collate(given).cuda())
    assert result.device.type == "cuda"
    assert_close(result.cpu().to_pyg(), per_graph(theirs, given))


@pytest.mark.parametrize("options", NORMS)
def test_polar(options):
    check("Polar", options, [data for data in graphs("pos", "edge_attr", dimensions=2) if data.num_edges])


@pytest.mark.parametrize("fields", [("x", "edge_attr", "edge_weight"), ("num_nodes", "edge_type")])
def test_virtual_node(fields):
    check("VirtualNode", {}, graphs(*fields))
    one_edge = graphs(*fields)[4]
    assert torch.equal(T.VirtualNode()(one_edge).y, one_edge.y)


def test_two_hop_keeps_attributes_with_their_edges():
    """PyG's mixes the attributes up, and may crash on repeated edges or on none."""
    given = graphs("x", "edge_attr")
    for got, graph in zip(T.TwoHop()(collate(given)).to_data_list(), given):
        size = graph.num_nodes
        bare = Data(edge_index=coalesce(graph.edge_index), num_nodes=size)
        assert torch.equal(got.edge_index, (PyG.TwoHop()(bare) if graph.num_edges else bare).edge_index)
        torch.testing.assert_close(
            *(to_dense_adj(data.edge_index, None, data.edge_attr, size) for data in (got, graph))
        )


@pytest.mark.parametrize("corners", [3, 4])
def test_faces_of_a_graph_without_edges(corners):
    if corners == 4 and torch_geometric.__version__.startswith("2.6"):
        pytest.skip("this PyG has no tetrahedra to compare with")
    check("FaceToEdge", {}, [Data(pos=torch.rand(n, 3), face=torch.randint(n, (corners, n - 2))) for n in (2, 7, 5)])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Constant", {}),
        ("Constant", {"node_types": "author"}),
        ("NormalizeFeatures", {"attrs": ["x", "age", "edge_weight"]}),
        ("AddSelfLoops", {}),
        ("AddRemainingSelfLoops", {}),
        ("RemoveSelfLoops", {}),
        ("ToUndirected", {}),
        ("ToUndirected", {"merge": False}),
        ("RemoveDuplicatedEdges", {}),
        ("RemoveIsolatedNodes", {}),
        ("Center", {}),
    ],
    ids=str,
)
def test_heterogeneous(name, options):
    given = sample(citation)
    for graph in given:
        graph["paper"].pos = torch.rand(graph["paper"].num_nodes, 2)
        graph[CITES].edge_weight = torch.rand(graph[CITES].num_edges)
    check(name, options, given)


def test_a_reverse_type_can_be_used_and_made_again():
    once = T.ToUndirected()(collate(sample(citation)))
    assert torch.equal(once["paper", "rev_writes", "author"].edge_index, once[WRITES].edge_index.flip(0))
    check("ToUndirected", {}, once.to_data_list())


def test_what_has_no_batched_form_runs_on_each_graph():
    check("RemoveSelfLoops", {}, sample(bipartite))
    check("Center", {}, [Data(pos=torch.rand(n, 4, 2)) for n in (2, 3)])


def test_each_kind_of_input():
    given, (ours, theirs) = graphs("x", "pos"), pair("Distance", {})
    expected = per_graph(theirs, given)
    assert_close(ours(InMemory(given)).to_pyg(), expected)
    assert_close(Batch.from_data_list(ours(given)), expected)
    assert_close(ours(GraphBatch.from_pyg(given[0])).to_pyg(), theirs(given[0]))
    assert len(ours(collate(given)[:0])) == 0
    followed = Batch.from_data_list(given, follow_batch=["pos"])
    followed.flag, followed.scale = True, torch.tensor(2.0)
    result = T.VirtualNode()(followed)
    assert result.flag is True and result.scale == 2 and torch.equal(result.pos_batch, result.batch)


@pytest.mark.parametrize(
    "name",
    [
        "NormalizeFeatures",
        "Center",
        "NormalizeScale",
        "Distance",
        "Cartesian",
        "ToUndirected",
        "GCNNorm",
        "VirtualNode",
        "AddSelfLoops",
    ],
)
def test_gradients(name):
    given = [data for data in graphs("x", "pos", "edge_weight") if data.num_edges > 3]
    for data in given:  # PyG's gives a gradient to repeated loops that it drops
        data.edge_index, data.edge_weight = coalesce(data.edge_index, data.edge_weight)
    leaves = [data[field].requires_grad_() for data in given for field in ("x", "pos", "edge_weight")]
    ours, theirs = pair(name, {})
    if name == "NormalizeFeatures":  # PyG's divides in place by what its backward pass needs

        def theirs(graph):
            graph.x = graph.x - graph.x.min()
            return graph.update({"x": graph.x / graph.x.sum(1, keepdim=True).clamp(min=1)})

    def gradients(batch):
        floats = [batch[key] for key in ("x", "pos", "edge_weight", "edge_attr") if key in batch]
        return torch.autograd.grad(sum(value.sin().sum() for value in floats), leaves)

    torch.testing.assert_close(
        gradients(ours(collate(given))), gradients(per_graph(theirs, given)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("options", [{}, {"sort": True}])
def test_principal_axes(options):
    given = [data for data in graphs("pos", "normal") if data.num_nodes > 3]
    ours, theirs = pair("NormalizeRotation", options)
    for got, graph in zip(ours(collate(given)).to_data_list(), given):
        expected = theirs(graph)
        signs = (got.pos * expected.pos).sum(0).sign()
        torch.testing.assert_close(
            (got.pos * signs, got.normal * signs), (expected.pos, expected.normal), atol=1e-3, rtol=0
        )


def test_principal_axes_of_a_few_points():
    line = torch.linspace(-1, 1, 50)[:, None] * torch.tensor([1.0, 2, 2])
    result = T.NormalizeRotation(max_points=5, sort=True)(collate([Data(pos=line), Data(pos=line[:3])]))
    torch.testing.assert_close(
        result.pos.abs()[:50], torch.nn.functional.pad(line.norm(dim=1)[:, None], (0, 2)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("is_undirected", [False, True])
@pytest.mark.parametrize("fields", [("x",), ("x", "edge_weight")])
def test_laplacian_eigenvectors(is_undirected, fields, monkeypatch):
    """They are orthonormal, and have the wanted eigenvalues, so they span the wanted subspaces."""
    monkeypatch.setattr("tdgraph.transforms.encodings.DENSE_NODES", 99)
    ring = torch.arange(300)
    big = Data(x=torch.ones(300, 5), edge_index=torch.stack([ring, (ring * 7 + 1) % 300]), y=torch.ones(1, 2))
    big.edge_index = torch.cat([big.edge_index, torch.stack([ring, ring.roll(1)])], 1)
    given = [*graphs(*fields), big.update({"edge_weight": torch.rand(600) + 0.5} if len(fields) > 1 else {})]
    for graph in given:
        graph.edge_index, graph.edge_weight = to_undirected(graph.edge_index, graph.edge_weight)
    for got in T.AddLaplacianEigenvectorPE(3, "pe", is_undirected)(collate(given)).to_data_list():
        index, weight = get_laplacian(got.edge_index, got.edge_weight, "sym", num_nodes=got.num_nodes)
        laplacian = to_dense_adj(index, edge_attr=weight)[0]
        values = torch.linalg.eigvalsh(laplacian)[1:4]
        vectors = got.pe[:, : len(values)]
        assert got.pe.dtype is torch.float32 and not got.pe[:, len(values) :].any()
        torch.testing.assert_close(laplacian @ vectors, vectors * values, atol=1e-4, rtol=0)
        torch.testing.assert_close(vectors.T @ vectors, torch.eye(len(values)), atol=1e-3, rtol=0)


def test_laplacian_of_a_directed_graph():
    graph = Data(edge_index=(~torch.eye(5, dtype=torch.bool)).nonzero().T, num_nodes=5)
    graph.edge_weight = (
        torch.where(graph.edge_index[0] < graph.edge_index[1], 1.01, 1) * (graph.edge_index.sum(0) + 1.0) ** 2
    )
    ours, theirs = pair("AddLaplacianEigenvectorPE", {"k": 3})
    torch.testing.assert_close(
        *(transform(graph).laplacian_eigenvector_pe.abs() for transform in (ours, theirs)), atol=1e-3, rtol=0
    )


def test_other_names_are_pyg_s():
    assert T.RandomLinkSplit is PyG.RandomLinkSplit and T.BaseTransform is PyG.BaseTransform
    assert set(PyG.__all__) <= set(T.__all__)
    with pytest.raises(AttributeError, match="'Centre'"):
        T.Centre()
