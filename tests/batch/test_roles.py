"""Edits and conversions whose result depends on what a field is taken for."""

import pytest
import torch
from torch import tensor
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import AddSelfLoops, ToUndirected
from torch_geometric.utils import add_self_loops

from tdgraph import Field, GraphBatch, collate
from tests.graphs import CITES, WRITES, A, B, Bipartite, InMemory, assert_holds, citation, sample, stacked

UNGROUPED = tensor([[2, 3, 4, 0], [3, 4, 2, 1]])
POINTERS = {"tri": Field("tri", "edge", -1), "quad": Field("quad", "tri"), "next": Field("edge", "edge")}


@pytest.mark.parametrize("how", ["assigned", "flat"])
def test_an_index_into_edges_follows_their_regrouping(how):
    values = {
        "edge_index": UNGROUPED,
        "tri": tensor([[1, 3], [2, 3]]),
        "quad": tensor([1, 0]),
        "next": tensor([1, 2, 0, -1]),
    }
    batch = collate([A(), B()])
    if how == "flat":
        batch = GraphBatch.from_pyg(Batch(x=batch.x, batch=batch.batch, **values), POINTERS)
    else:
        batch.set_fields(dict(reversed(values.items())), POINTERS)
    assert batch.edge_index.tolist() == [[0, 2, 3, 4], [1, 3, 4, 2]]
    assert (batch.tri.tolist(), batch.quad.tolist(), batch.next.tolist()) == ([[0, 2], [0, 3]], [0, 1], [-1, 2, 3, 1])


def regrouped():
    assigned = collate([A(), B()])
    assigned.edge_index = UNGROUPED
    flat = GraphBatch.from_pyg(Batch(x=assigned.x, batch=assigned.batch, edge_index=UNGROUPED))
    return assigned, assigned[:], flat, GraphBatch.from_packed(assigned.ptr, UNGROUPED)


@pytest.mark.parametrize(
    "use",
    [
        lambda batch: batch.set_field("w", UNGROUPED[0], "edge"),
        lambda batch: batch.pool(UNGROUPED[0], level="edge"),
        lambda batch: batch.set_field("tri", tensor([[1], [2]]), POINTERS["tri"]),
    ],
)
def test_the_order_before_regrouping_is_refused_everywhere(use):
    for batch in regrouped():
        with pytest.raises(ValueError, match="regrouped"):
            use(batch)


def test_labels_of_the_edges_themselves():
    graphs = [A(edge_label=tensor([7])), B(edge_label=tensor([8, 9]))]
    for source in (graphs, InMemory(graphs), Batch.from_data_list(graphs)):
        assert GraphBatch.from_pyg(source).edge_subgraph([0, 2]).edge_label.tolist() == [7, 9]


def two_sided(edges=((0, 3), (1, 0))):
    sizes = [(2, 3, [[0], [2]]), (4, 2, edges)]
    return [
        Bipartite(x_s=torch.ones(s, 1), x_t=torch.ones(t, 1), edge_index=tensor(index), num_nodes=s + t)
        for s, t, index in sizes
    ]


def test_edges_with_an_increment_of_their_own():
    batch, edited = collate(two_sided()), Batch.from_data_list(two_sided())
    batch.edge_index = edited.edge_index = batch.edge_index.flip(1)
    assert_holds(batch, two_sided([[3, 0], [0, 1]]))
    with pytest.raises(ValueError, match="joins graph 0 and graph 1"):
        batch.edge_index = tensor([[0], [4]])
    for source in (edited, two_sided([[0], [2]])):
        with pytest.raises(ValueError, match="'edge_index' of graph . holds"):
            GraphBatch.from_pyg(source)


class Rooted(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_nodes if key == "root" else super().__inc__(key, value, *args, **kwargs)


def test_a_field_with_an_increment_of_its_own():
    batch = collate([Rooted(**graph.to_dict(), root=tensor([0])) for graph in (A(), B())])
    with pytest.raises(ValueError, match="'root' of graph 0 holds 3"):
        batch.root = tensor([3, 0])
    del batch.root
    for name in ("root", "cluster_batch"):
        with pytest.raises(ValueError, match=f"PyG would shift '{name}'"):
            batch[name] = tensor([0, 3])
    batch.label, batch.top_index = tensor([0, 3]), tensor([0, 3])
    assert (batch[1].label.tolist(), batch[1].top_index.tolist()) == ([3], [1])


def test_a_new_field_is_stacked_as_its_class_says():
    graphs = sample(stacked)
    batch = collate(graphs)
    cell, batch.cell = batch.cell, None
    batch.cell = cell
    assert_holds(batch, graphs)


def test_fields_that_do_not_fit_their_set():
    with pytest.raises(ValueError, match="'w' of graph 1 has 3 entries.*2 edges"):
        collate([A(w=tensor([1])), B(w=tensor([3, 4, 5]))], {"w": Field("edge")})
    batch = collate([A(edge_attr=tensor([7, 8])), B(edge_attr=tensor([9]))])
    for use in (batch.validate, lambda: batch.subgraph([0])):
        with pytest.raises(ValueError, match="'edge_attr' of graph 0 has 2 entries.*1 edges"):
            use()


def test_edge_index_stays_an_index():
    batch = collate([A(), A()], {"edge_index": Field("edge", dim=1)})
    assert batch.edge_index.tolist() == [[0, 2], [1, 3]]
    batch.set_field("edge_index", batch.edge_index.flip(0), "edge")
    batch.neg_edge_index = tensor([[2, 3], [2, 3]])
    assert batch[1].edge_index.tolist() == [[1], [0]] and batch[1].neg_edge_index.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("source", [list, lambda graphs: InMemory([Data(**graph) for graph in graphs])])
def test_a_declared_field_gives_the_number_of_nodes(source):
    graphs = source([{"positions": torch.ones(3, 3), "edge_index": tensor([[0], [1]])}] * 2)
    batch = GraphBatch.from_pyg(graphs, {"positions": Field("node")}).to_pyg()
    assert batch.ptr.tolist() == [0, 3, 6] and batch.edge_index.tolist() == [[0, 3], [1, 4]]


def test_a_batch_as_a_mapping_or_with_a_spoilt_ptr():
    assert_holds(GraphBatch.from_pyg(Batch.from_data_list([A(), B()]).to_dict()), [A(), B()])
    assert GraphBatch.from_pyg(ToUndirected()(Batch.from_data_list([A(), B()]))).ptr.tolist() == [0, 2, 5]


def test_an_index_by_its_name_counts_through_the_batch():
    batch = collate([A(root_index=tensor([1])), B(root_index=tensor([2]))])
    assert batch.broadcast("root_index").tolist() == [1, 1, 4, 4, 4] and batch.pool("root_index").tolist() == [1, 4]


def test_nested_fields_and_numbers_are_assigned_as_they_are_read():
    graphs = [
        graph(d=[tensor([at]), tensor([at + 2])], m={"u": torch.ones(at + 5)}, e=0.5) for at, graph in enumerate((A, B))
    ]
    batch = collate(graphs)
    batch.d, batch.m = batch.d, batch.m
    first = batch[0]
    first.e = graphs[0].e = 3.5
    batch[0] = first
    assert_holds(batch, graphs)


def test_edge_types_come_and_go():
    graphs, back = sample(citation), ("paper", "by", "author")
    batch = collate(graphs)
    batch[back].edge_index = batch[WRITES].edge_index.flip(0)
    del batch[CITES]
    for graph in graphs:
        graph[back].edge_index = graph[WRITES].edge_index.flip(0)
        del graph[CITES]
    assert_holds(batch, graphs)
    assert batch.num_node_features == {"paper": 3, "author": 0}
    with pytest.raises(ValueError, match="depends on the type 'author'"):
        del batch["author"]


def test_a_write_to_edge_index_is_noticed_after_another_edit():
    batch = collate([A(), B()])
    edge_index, batch.y = batch.edge_index, tensor([0, 1])
    edge_index[0, 0] = 1
    with pytest.raises(RuntimeError, match="changed in place"):
        batch.validate()
    batch.edge_index = add_self_loops(batch.edge_index)[0]


def test_names_of_attributes_and_of_pyg_s_methods():
    with pytest.warns(UserWarning, match=r"The field is batch\['size'\]"):
        batch = collate([A(size=1, depth=2), B(size=3, depth=4)])
    assert (batch["size"].tolist(), batch.depth.tolist()) == ([1, 3], [2, 4])
    with pytest.raises(AttributeError, match="to_pyg"):
        AddSelfLoops()(batch)
