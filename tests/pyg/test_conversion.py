"""From PyG and back, beside PyG's own collation."""

import warnings

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import add_self_loops, to_torch_coo_tensor, to_torch_csr_tensor

from tdgraph import Field, GraphBatch, collate
from tests.graphs import (
    CITES,
    KINDS,
    WRITES,
    A,
    B,
    E,
    InMemory,
    L,
    assert_holds,
    assert_same,
    assert_same_value,
    citation,
    mixed,
    molecules,
    pair,
    sample,
)


@pytest.mark.parametrize("kind", KINDS)
def test_graphs_come_back_exactly(kind):
    graphs = sample(kind)
    batch = GraphBatch.from_pyg(graphs)
    assert_holds(batch, graphs)
    assert_same_value(batch.to_pyg().to_data_list(), Batch.from_data_list(graphs).to_data_list())
    assert_same(batch.to_pyg()[3], Batch.from_data_list(graphs)[3])
    assert_same(batch[3].to_pyg(), graphs[3])
    assert_same(GraphBatch.from_pyg(graphs[3]).to_pyg(), graphs[3])


@pytest.mark.parametrize("kind", KINDS)
def test_from_a_batch(kind):
    expected = Batch.from_data_list(sample(kind), follow_batch=["x_s", "edge_attr"])
    batch = GraphBatch.from_pyg(expected)
    assert_same_value(batch.to_data_list(), expected.to_data_list())
    order = [4, 0, 8, 4]
    assert_same(batch[order].to_pyg(), Batch.from_data_list(expected[order]))


@pytest.mark.parametrize("kind", KINDS)
def test_from_a_data_set(kind):
    dataset = InMemory(sample(kind))
    for source in (dataset, dataset[[5, 1, 1]], dataset[2:3], Subset(dataset, [3, 2]), ConcatDataset([dataset] * 2)):
        assert_holds(GraphBatch.from_pyg(source), [source[at] for at in range(len(source))])


def test_a_whole_data_set_is_not_copied_and_its_transform_runs_once():
    dataset = InMemory(molecules())
    assert GraphBatch.from_pyg(dataset).x.data_ptr() == dataset._data.x.data_ptr()
    calls = []
    dataset.transform = lambda data: calls.append(data.name) or data.update({"y": data.y + 1})
    assert GraphBatch.from_pyg(dataset).y.tolist() == list(range(1, 13))
    assert len(calls) == 12


@pytest.mark.parametrize("kind", KINDS)
def test_follow_batch_and_exclude_keys(kind):
    graphs = sample(kind)
    names = sorted(graphs[0].keys())
    for at, name in enumerate(names):
        options = {"follow_batch": [name], "exclude_keys": [names[at - 1]]}
        assert_same(GraphBatch.from_pyg(graphs).to_pyg(**options), Batch.from_data_list(graphs, **options))


def test_mappings_and_objects_with_to_dict():
    class Atoms:
        def __init__(self, data):
            self.to_dict = data.to_dict

    graphs = molecules()
    assert_holds(collate([data.to_dict() for data in graphs]), graphs)
    assert_holds(collate(map(Atoms, graphs)), graphs)
    assert GraphBatch.from_pyg(graphs[0].to_dict()).batch_size == ()


def test_collate_takes_every_kind_at_once():
    graphs = molecules()
    whole = collate(graphs)
    assert_holds(collate([graphs[0], whole[1], whole[2:5], Batch.from_data_list(graphs[5:])]), graphs)
    assert collate([]).batch_size == (0,)
    with pytest.raises(TypeError, match="graph 1 is a int"):
        collate([graphs[0], 3])


def test_from_packed():
    edge_index = torch.tensor([[2, 0, 3], [3, 1, 4]])
    batch = GraphBatch.from_packed(
        torch.tensor([0, 2, 5, 5]),
        edge_index,
        nodes={"x": torch.tensor([[1.0], [2], [10], [20], [30]])},
        edges={"w": torch.tensor([5, 4, 6])},
        graphs={"class_index": torch.tensor([4, 4, 4]), "name": ["a", "b", "e"]},
    )
    assert batch.edge_index.tolist() == [[0, 2, 3], [1, 3, 4]]
    assert (batch.w.tolist(), batch.class_index.tolist(), batch[1].name) == ([4, 5, 6], [4, 4, 4], "b")
    assert GraphBatch.from_packed(torch.tensor([0, 2, 5]), edge_index)[1].to_pyg().num_nodes == 3
    assert GraphBatch.from_packed(torch.tensor([0])).num_graphs == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ptr": torch.tensor([1, 2])}, "start at 0"),
        ({"ptr": torch.tensor([0, 3, 2])}, "decreases at graph 1"),
        ({"edge_index": torch.tensor([[1], [2]])}, "joins graph 0 and graph 1"),
        ({"edge_index": torch.tensor([[1], [5]])}, "holds 5"),
        ({"edge_index": torch.tensor([[0, 1]])}, r"shape \[2, n\]"),
        ({"nodes": {"h": torch.zeros(4)}}, "'h' has the shape .4., but the batch has 5 nodes"),
        ({"graphs": {"y": torch.zeros(5)}}, "2 graphs"),
    ],
)
def test_from_packed_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        GraphBatch.from_packed(**{"ptr": torch.tensor([0, 2, 5]), **arguments})


class TestRoles:
    def test_a_name_with_index(self):
        graphs = [A(class_index=4), B(class_index=4)]
        assert collate(graphs, {"class_index": Field("graph")}).class_index.tolist() == [4, 4]
        with pytest.raises(ValueError, match="class_index.*fields="):
            collate(graphs)

    def test_a_float_is_not_shifted(self):
        with pytest.raises(ValueError, match="'refractive_index' has the type torch.float32"):
            collate([A(refractive_index=1.5), B(refractive_index=1.5)])

    @pytest.mark.parametrize("source", [list, InMemory, Batch.from_data_list, collate])
    def test_declarations_on_every_source(self, source):
        graphs = [
            B(faces=torch.tensor([[0, 1, 2]]), parent=torch.tensor([-1, 0, 1]), cell=torch.eye(3) * scale)
            for scale in (1, 2)
        ]
        for data in graphs:
            data.triplet_index = torch.tensor([[0], [1]])
        fields = {
            "faces": Field("face", points_to="node"),
            "parent": Field("node", points_to="node"),
            "cell": Field("graph"),
            "triplet_index": Field("triplet", points_to="edge", dim=-1),
        }
        batch = GraphBatch.from_pyg(source(graphs), fields)
        for form in (batch, batch.to_pyg(), GraphBatch.from_pyg(batch.to_pyg())):
            assert form.faces.tolist() == [[0, 1, 2], [3, 4, 5]]
            assert form.parent.tolist() == [-1, 0, 1, -1, 3, 4]
            assert form.cell.shape == (2, 3, 3)
            assert form.triplet_index.tolist() == [[0, 2], [1, 3]]
            assert_same_value(form.to_data_list(), graphs)
        assert batch.sets["face"]["faces"].offsets().tolist() == [0, 1, 2]

    def test_a_scalar_stays_one(self):
        batch = collate([A(t=torch.tensor(1.0)), B(t=torch.tensor(2.0))])
        assert batch.t.shape == (2,) and batch[1].t.shape == batch.to_data_list()[1].t.shape == ()

    def test_a_declaration_that_does_not_fit(self):
        with pytest.raises(ValueError, match="'w' of graph 1 has 2 entries.*3 nodes"):
            collate([A(w=torch.ones(2)), B(w=torch.ones(2))], {"w": Field("node")})
        with pytest.raises(ValueError, match="names 'nope'.*'x', 'edge_index'"):
            collate([A()], {"nope": Field("node")})

    def test_guesses_are_made_again_when_batches_join(self):
        graphs = [L(w=torch.ones(1)), B(w=torch.ones(3)), A(w=torch.ones(2))]
        batch = torch.stack([GraphBatch.from_pyg(data) for data in graphs])
        assert_holds(batch, graphs)
        assert "w" in batch.nodes.keys()  # noqa: SIM118


class TestUnevenData:
    @pytest.mark.parametrize("lacking", [0, 1])
    def test_a_missing_field(self, lacking):
        graphs = [A(y=torch.ones(1)), B(y=torch.ones(1))]
        del graphs[lacking].y
        for make in (collate, lambda members: torch.stack(list(map(GraphBatch.from_pyg, members)))):
            with pytest.raises(ValueError, match=f"'y' is missing in graph {lacking}"):
                make(graphs)

    def test_other_widths(self):
        with pytest.raises(ValueError, match=r"'x' of graph 1 has shape \[3, 5\]; graph 0 has \[2, 4\]"):
            collate([Data(x=torch.ones(2, 4)), Data(x=torch.ones(3, 5))])

    @pytest.mark.parametrize("source", [list, InMemory])
    @pytest.mark.parametrize("stray", [5, -1])
    def test_an_edge_that_leaves_its_graph(self, source, stray):
        bad = B()
        bad.edge_index[1, 1] = stray
        with pytest.raises(ValueError, match=f"'edge_index' of graph 1 holds {stray} at edge 1"):
            GraphBatch.from_pyg(source([A(), bad, B()]))

    @pytest.mark.parametrize("empty", [torch.empty(2, 0), torch.tensor([])])
    def test_an_empty_float_edge_index(self, empty):
        for graphs in ([L(), B()], [B(), L()], [L()]):
            graphs[graphs[0].num_nodes > 1].edge_index = empty
            edges = collate(graphs).edge_index
            assert edges.dtype == torch.int64 and edges.shape == (2, 2 * (len(graphs) - 1))

    @pytest.mark.parametrize("lacking", [0, 1])
    def test_a_missing_type(self, lacking):
        graphs = [HeteroData() for _ in range(3)]
        for at, data in enumerate(graphs):
            data["paper"].x = torch.ones(2, 1)
            if at != lacking:
                data["author"].x, data[WRITES].edge_index = torch.ones(3, 1), torch.tensor([[2], [1]])
        for batch in (collate(graphs), torch.stack(list(map(GraphBatch.from_pyg, graphs)))):
            assert batch["author"].ptr.diff().tolist() == [3 * (at != lacking) for at in range(3)]
            assert batch[WRITES].edge_index.tolist() == [[2, 5], [3 - 2 * lacking, 5]]
            alone = batch.to_pyg()[lacking]
            assert alone["author"].num_nodes == 0

    def test_an_unknown_name_in_follow_batch(self):
        with pytest.warns(UserWarning, match="follow_batch names .'nope'"):
            collate([A()]).to_pyg(follow_batch=["nope"])

    @pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
    def test_a_narrow_index_is_widened(self, dtype):
        data = Data(num_nodes=20_000, edge_index=torch.tensor([[0], [100]], dtype=dtype))
        assert collate([data] * 3).edge_index[1].tolist() == [100, 20_100, 40_100]

    def test_int32_is_widened_only_when_it_must_be(self):
        for nodes, dtype in ((10, torch.int32), (2**30, torch.int64)):
            batch = collate([Data(num_nodes=nodes, edge_index=torch.tensor([[0], [1]], dtype=torch.int32))] * 3)
            assert batch.edge_index.dtype == dtype and batch.edge_index[1, 2] == 2 * nodes + 1


class TestEditedBatches:
    def test_self_loops(self):
        edited = Batch.from_data_list([A(), B()])
        edited.edge_index = add_self_loops(edited.edge_index)[0]
        edited.edge_weight, edited.pred = torch.arange(8), torch.arange(5)
        batch = GraphBatch.from_pyg(edited)
        assert [single.num_edges for single in batch] == [3, 5]
        assert batch[1].edge_index.tolist() == [[0, 1, 0, 1, 2], [1, 2, 0, 1, 2]]
        assert batch[1].edge_weight.tolist() == [1, 2, 5, 6, 7] and batch[1].pred.tolist() == [2, 3, 4]

    def test_shuffled_edges_take_their_fields_along(self):
        edited = Batch.from_data_list([A(w=torch.tensor([1])), B(w=torch.tensor([2, 3]))])
        edited.edge_index, edited.w = edited.edge_index.flip(1), edited.w.flip(0)
        assert_same(GraphBatch.from_pyg(edited)[0].to_pyg(), A(w=torch.tensor([1])))

    def test_dropped_nodes(self):
        edited = Batch.from_data_list([A(y=torch.ones(1)), B(y=torch.ones(1))])
        keep = torch.tensor([0, 2, 3])
        edited.x, edited.batch, edited.edge_index = edited.x[keep], edited.batch[keep], torch.tensor([[1], [2]])
        assert GraphBatch.from_pyg(edited).ptr.tolist() == [0, 1, 3]

    @pytest.mark.parametrize("kind", [Batch, Data])
    def test_flat_tensors(self, kind):
        graphs = [A(y=torch.ones(1)), B(y=torch.zeros(1)), L(y=torch.ones(1)), L(y=torch.ones(1))]
        whole = Batch.from_data_list(graphs)
        flat = kind(x=whole.x, edge_index=whole.edge_index, y=whole.y, batch=whole.batch)
        assert_holds(GraphBatch.from_pyg(flat), graphs)

    def test_trailing_empty_graphs(self):
        assert_holds(GraphBatch.from_pyg(Batch.from_data_list([A(), E(), E()])), [A(), E(), E()])

    @pytest.mark.parametrize(
        ("name", "value", "message"),
        [
            ("batch", torch.tensor([1, 0, 0, 1, 1]), "never decrease"),
            ("edge_index", torch.tensor([[1], [2]]), "joins graph 0 and graph 1"),
            ("x", torch.ones(4, 1), "'x' has 4 rows.*5 nodes"),
            ("h", torch.ones(7), "'h' has 7 rows"),
            ("step", 3, "'step' is no tensor"),
        ],
    )
    def test_refusals(self, name, value, message):
        edited = Batch.from_data_list([A(), B()])
        edited[name] = value
        with pytest.raises(ValueError, match=message):
            GraphBatch.from_pyg(edited)

    def test_a_doubtful_new_field_needs_a_declaration(self):
        edited = Batch.from_data_list([A(), B(), L()])
        edited.w = torch.arange(3)
        with pytest.raises(ValueError, match="as many rows as there are graphs and edges"):
            GraphBatch.from_pyg(edited)
        assert GraphBatch.from_pyg(edited, {"w": Field("edge")})[1].w.tolist() == [1, 2]


@pytest.mark.parametrize("source", [list, Batch.from_data_list])
class TestSpecialValues:
    @pytest.mark.parametrize("sparse", [to_torch_coo_tensor, to_torch_csr_tensor])
    def test_sparse_adjacency(self, source, sparse):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graphs = [Data(x=data.x, adj_t=sparse(data.edge_index, size=data.num_nodes)) for data in (A(), B())]
            batch = GraphBatch.from_pyg(source(graphs))
            assert_same_value(batch[1].adj_t, graphs[1].adj_t)
            assert_holds(batch[[1, 0]], graphs[::-1])

    def test_index_classes(self, source):
        graphs = [A(), B(), B()]
        for data in graphs:
            data.edge_index = EdgeIndex(data.edge_index, sparse_size=(data.num_nodes,) * 2, sort_order="row")
            data.root_index = Index([0, 1], dim_size=data.num_nodes, is_sorted=True)
        batch = GraphBatch.from_pyg(source(graphs))
        assert_holds(batch, graphs)
        assert batch.to_pyg().edge_index.is_sorted_by_row
        assert batch.to_data_list()[1].edge_index.sparse_size() == (3, 3)


def test_the_pyg_side_of_a_heterogeneous_batch():
    graphs = sample(citation)
    batch, expected = collate(graphs), Batch.from_data_list(graphs)
    for name in ("x_dict", "edge_index_dict", "batch_dict", "ptr_dict", "y", "num_nodes", "num_edges", "node_types"):
        assert_same_value(getattr(batch, name), getattr(expected, name), name)
    assert batch.metadata() == expected.metadata()
    assert batch["cites"].edge_index is batch[CITES].edge_index
    assert batch.nodes["paper", "x"].offsets() is batch["paper"].ptr
    assert batch.edges[(*WRITES, "edge_weight")].values().tolist() == expected[WRITES].edge_weight.tolist()
    sums = torch.stack([data["paper"].x.sum(0) for data in graphs])
    for pooled in (
        batch.pool("x")["paper"],
        batch.pool(batch.x_dict)["paper"],
        batch.pool(batch["paper"].x, level="paper"),
    ):
        torch.testing.assert_close(pooled, sums)
    with pytest.raises(ValueError, match="one of .*'paper'"):
        batch.pool(batch["paper"].x)


@pytest.mark.parametrize("kind", [mixed, pair])
def test_the_pyg_side_has_every_field(kind):
    graphs = sample(kind)
    batch = collate(graphs)
    for name, value in Batch.from_data_list(graphs).items():
        assert_same_value(batch[name], value, name)
        if name in graphs[2]:
            assert_same_value(getattr(batch[2], name), graphs[2][name], name)


def test_a_float_on_a_type_that_some_graphs_lack():
    graphs = [citation(), citation()]
    graphs[0]["venue"].x, graphs[0]["venue"].rank = torch.ones(1, 1), 0.5
    for batch in (collate(graphs), torch.cat([collate([graph]) for graph in graphs])):
        assert batch.to_pyg()["venue"].rank.tolist() == [0.5]
        assert [graph["venue"].rank.tolist() for graph in batch.to_data_list()] == [[0.5], []]


def test_separate_graphs_cannot_spoil_an_index():
    batch = collate([A(), B()])
    for graph in (batch.to_data_list()[1], batch[1].to_pyg()):
        graph.edge_index[0, 0] = 7
    assert_holds(batch, [A(), B()])
