import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops

from tdgraph import Field, GraphBatch, collate
from tests.graphs import CITES, WRITES, A, B, E, L, assert_holds, assert_same, citation, graph, molecules, sample


def weighted():
    return collate([A(edge_weight=torch.tensor([1])), B(edge_weight=torch.tensor([2, 3]))])


def test_add_replace_and_delete():
    batch = collate([A(), B()])
    batch.pred, batch.w, batch.y, batch.name = torch.arange(5), torch.arange(3), torch.arange(2), ["a", "b"]
    second = batch[1]
    assert (second.pred.tolist(), second.w.tolist(), second.y.tolist(), second.name) == ([2, 3, 4], [1, 2], [1], "b")
    batch.x = batch.x.repeat(1, 3)
    assert batch.nodes["x"].shape[2] == 3
    batch.pred = None
    del batch.w, batch["y"], batch.name, batch.x
    assert_holds(batch, [Data(edge_index=data.edge_index, num_nodes=data.num_nodes) for data in (A(), B())])


def test_a_doubtful_level_must_be_chosen():
    batch = collate([A(), B(), L()])
    with pytest.raises(ValueError, match=r"graphs and edges.*set_field\('w', value, level='edge'\)"):
        batch.w = torch.arange(3)
    batch.set_field("w", torch.arange(3), level="edge")
    batch.w = batch.w + 1
    assert batch[1].w.tolist() == [2, 3]


def test_a_single_graph_takes_its_own_values():
    one = GraphBatch.from_pyg(B())
    one.name, one.energy, one.h, one.other = "b", torch.tensor(2.0), torch.ones(3), torch.ones(7)
    one.set_field("cell", torch.eye(3), "graph")
    expected = B(name="b", energy=torch.tensor(2.0), h=torch.ones(3), other=torch.ones(7), cell=torch.eye(3))
    assert_same(one.to_pyg(), expected)
    assert torch.stack([one, one]).cell.shape == (2, 3, 3)


def test_new_indices_count_through_the_batch():
    batch = collate([A(), B()])
    batch.root_index = torch.tensor([1, 4])
    batch.set_field("parent", torch.tensor([-1, 0, -1, 2, 3]), Field("node", points_to="node"))
    batch.set_fields({"edge_label": torch.tensor([1, 0]), "edge_label_index": torch.tensor([[4, 1], [2, 0]])})
    second = batch[1]
    assert (second.root_index.tolist(), second.parent.tolist()) == ([2], [-1, 0, 1])
    assert (second.edge_label_index.tolist(), second.edge_label.tolist()) == ([[2], [0]], [1])


def test_self_loops():
    batch = collate([A(), B()])
    edges = batch.edges
    batch.edge_index = add_self_loops(batch.edge_index)[0]
    assert [single.num_edges for single in batch.split(1)] == [3, 5]
    assert batch.edge_index.tolist() == [[0, 0, 1, 2, 3, 2, 3, 4], [1, 0, 1, 3, 4, 2, 3, 4]]
    assert edges["edge_index"].offsets().tolist() == [0, 3, 8]
    assert batch.pool(torch.ones(8), level="edge").tolist() == [3, 5]


def test_edge_fields_follow_their_edges():
    batch = weighted()
    edge_index, weight = add_self_loops(batch.edge_index, batch.edge_weight, fill_value=9)
    with pytest.raises(ValueError, match="'edge_weight' has 3.*set_fields"):
        batch.edge_index = edge_index
    batch.set_fields({"edge_weight": weight, "edge_index": edge_index})
    assert batch.edge_weight.tolist() == [1, 9, 9, 2, 3, 9, 9, 9]


def test_a_field_in_the_order_before_regrouping_is_refused():
    batch = collate([A(), B()])
    batch.edge_index = loops = add_self_loops(batch.edge_index)[0]
    for use in (lambda: batch.set_field("w", loops[0], "edge"), lambda: batch.edge_subgraph(loops[0] > 0)):
        with pytest.raises(ValueError, match="regrouped"):
            use()
    batch.ones = torch.ones(8)
    batch.w = batch.edge_index[0]
    assert batch[0].w.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda b: setattr(b, "edge_index", torch.tensor([[0, 1, 3], [1, 2, 4]])), "joins graph 0 and graph 1"),
        (lambda b: setattr(b, "edge_index", torch.tensor([[0, 2, 3], [1, 3, 5]])), "holds 5"),
        (lambda b: setattr(b, "edge_index", torch.tensor([[0, 2, 3.5], [1, 3, 4]])), "holds 3.5"),
        (lambda b: setattr(b, "x", torch.ones(2, 1)), "5 nodes"),
        (lambda b: setattr(b, "h", torch.ones(4)), "'h' has 4 rows"),
        (lambda b: setattr(b, "h", torch.tensor(1)), "scalar"),
        (lambda b: setattr(b, "h", torch.ones(5, device="meta")), "on meta"),
        (lambda b: setattr(b, "name", ["a"]), "each of the 2 graphs"),
        (lambda b: setattr(b, "batch", torch.zeros(5)), "derived"),
        (lambda b: b.set_fields({"x": None, "h": torch.ones(4)}), "'h' has 4 rows"),
        (lambda b: b.set_field("p", torch.tensor([0, 0, 0, 2, 2]), Field("node", points_to="node")), "'p' of graph 1"),
        (lambda b: b.__setitem__(1, A()), "'edge_weight' is missing in graph 1"),
        (lambda b: b.__setitem__([0], b), "names 1 graphs, but 2"),
        (lambda b: b.subgraph(torch.ones(4, dtype=torch.bool)), "5 nodes"),
        (lambda b: b.subgraph(torch.tensor([2, 1])), "must increase"),
    ],
)
def test_a_failed_edit_changes_nothing(edit, message):
    batch = weighted()
    with pytest.raises(ValueError, match=message):
        edit(batch)
    assert_holds(batch, weighted().to_data_list())


@pytest.mark.parametrize("name", ["edge_index", "batch", "ptr"])
def test_a_write_to_a_derived_tensor_is_refused(name):
    batch = collate([A(), B()])
    getattr(batch, name)[..., 1] = 1
    with pytest.raises(RuntimeError, match=f"'{name}' was changed in place"):
        batch[0]
    assert_holds(batch, [A(), B()])
    assert torch.equal(getattr(batch, name), getattr(batch.to_pyg(), name))


def test_an_augmented_assignment_is_an_assignment():
    batch = collate([A(), B()])
    batch.edge_index += torch.tensor([[1], [0]])
    assert batch[1].edge_index.tolist() == [[1, 2], [1, 2]]


def test_assigning_graphs_rebinds():
    graphs = molecules()
    batch = collate(graphs)
    view = batch[:3]
    batch[0], batch[[2, -1]], batch[4:6] = graphs[5], batch[6:8], batch[9]
    assert_holds(batch, [graphs[at] for at in (5, 1, 6, 3, 9, 9, 6, 7, 8, 9, 10, 7)])
    view[1] = graphs[0]
    assert_holds(view, [graphs[at] for at in (0, 0, 2)])
    assert batch[1].name == "graph 1"


def test_an_assigned_graph_takes_the_declared_roles():
    batch = collate([A(class_index=4), B(class_index=4)], {"class_index": Field("graph")})
    batch[1] = L(class_index=9)
    assert batch.class_index.tolist() == [4, 9]


def test_subgraph():
    for chosen in (torch.tensor([True, False, True, True, False]), torch.tensor([0, 2, 3]), [0, 2, 3]):
        kept = weighted().subgraph(chosen)
        assert (kept.ptr.tolist(), kept.x.flatten().tolist()) == ([0, 1, 3], [1, 10, 20])
        assert (kept.edge_index.tolist(), kept.edge_weight.tolist()) == ([[1], [2]], [2])
    assert_holds(collate([A(), B()]).subgraph([]), [E(), E()])


def test_subgraph_renumbers_every_index():
    ring = graph([0, 1, 2, 3], [(0, 1), (1, 2), (2, 3), (3, 0), (1, 3)])
    ring.update({"face": torch.tensor([[0, 1], [1, 2], [2, 3]]), "parent": torch.tensor([-1, 0, 1, 2])})
    ring.update({"triplets": torch.tensor([[0, 1, 2], [1, 2, 3]]), "angle": torch.tensor([5, 6, 7])})
    fields = {
        "parent": Field("node", points_to="node"),
        "triplets": Field("triplet", points_to="edge", dim=-1),
        "angle": Field("triplet"),
    }
    batch = collate([ring, ring], fields)
    kept = batch.subgraph(batch.x[:, 0] > 0)
    assert kept.face.tolist() == [[0, 3], [1, 4], [2, 5]] and kept.parent.tolist() == [-1, 0, 1, -1, 3, 4]
    assert kept.triplets.tolist() == [[0, 3], [1, 4]] and kept.angle.tolist() == [6, 6]
    kept = batch.edge_subgraph(batch.segments("edge").position != 1)
    assert kept.triplets.tolist() == [[1, 5], [2, 6]] and kept.face.shape == (3, 4)
    with pytest.raises(ValueError, match="'triplets' depends on the old edges"):
        batch.edge_index = batch.edge_index.flip(1)


def test_a_heterogeneous_subgraph():
    graphs = sample(citation)
    batch = collate(graphs)
    kept = batch.subgraph({"paper": batch["paper"].x[:, 0] > 0})
    assert_holds(kept, [data.subgraph({"paper": data["paper"].x[:, 0] > 0}) for data in graphs])
    kept = batch.edge_subgraph({WRITES: batch[WRITES].edge_weight > 0.5})
    assert_holds(kept, [data.edge_subgraph({WRITES: data[WRITES].edge_weight > 0.5}) for data in graphs])


def test_heterogeneous_edits():
    graphs = sample(citation)
    batch = collate(graphs)
    batch["paper"].h = batch["paper"].x * 2
    batch[CITES].edge_index = batch[CITES].edge_index.flip(0)
    batch.x_dict = {"paper": batch["paper"].x + 1}
    for data in graphs:
        data["paper"].h, data["paper"].x = data["paper"].x * 2, data["paper"].x + 1
        data[CITES].edge_index = data[CITES].edge_index.flip(0)
    assert_holds(batch, graphs)


def test_an_edit_that_depends_on_a_guess_asks():
    loops = [graph([1, 2], [(0, 1), (1, 0)], w=torch.arange(2)) for _ in range(2)]
    batch = collate(loops)
    assert_holds(batch[[1, 0]], loops)
    for edit in (
        lambda: batch.subgraph([0]),
        lambda: batch.edge_subgraph([0]),
        lambda: batch.set_field("edge_index", torch.tensor([[0], [1]])),
    ):
        with pytest.raises(ValueError, match="'w' could go with the nodes or the edges.*Declare"):
            edit()
    assert collate(loops, {"w": Field("edge")}).edge_subgraph([1]).w.tolist() == [1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"root_index": torch.tensor([0])}, "would be dropped"), ({"symbols": ["C", "H", "O"]}, "'symbols' is no tensor")],
)
def test_what_cannot_follow_a_cut_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        collate([B(**fields)]).subgraph([1])


def test_forces_and_a_loss_on_them():
    batch, scale = collate(molecules()), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    nodes = batch.nodes
    batch.pos.requires_grad_()
    energy = batch[[3, 1, 0, 2, *range(4, 12)]].pool("pos", "sum").mul(scale).square().sum()
    (force,) = torch.autograd.grad(energy, batch.pos, create_graph=True)
    force.square().sum().backward()
    centre = batch.broadcast(batch.pool(batch.pos.detach()))
    torch.testing.assert_close(force, 8 * centre)
    torch.testing.assert_close(scale.grad, 128 * centre.square().sum())
    assert nodes["pos"].requires_grad


def test_validate_names_the_field_and_the_graph():
    batch = collate([A(), B()])
    assert batch.validate()
    batch.edges["edge_index"].values()[2, 1] = 5
    with pytest.raises(ValueError, match="'edge_index' of graph 1 holds 5 at edge 1"):
        batch.validate()


def test_a_write_to_a_list_or_a_dict_is_not_lost():
    batch = collate([A(name="a", extra={"u": torch.ones(1)}), B(name="b", extra={"u": torch.ones(1)})])
    batch.name[0] = "c"
    with pytest.raises(RuntimeError, match="'name' was changed in place"):
        batch[0]
    batch.extra["u"] = torch.zeros(2)
    with pytest.raises(RuntimeError, match="'extra' was changed in place"):
        batch.to_pyg()
    names = batch.name
    names[0] = "c"
    batch.name = names
    batch.extra = batch.extra | {"v": torch.zeros(2)}
    assert batch.name == ["c", "b"] and batch[1].extra["v"].tolist() == [0]
