"""A GraphBatch inside a parent TensorDict, and leaves that were replaced."""

import copy
import pickle

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils import _pytree

from tdgraph import GraphBatch, collate
from tests.graphs import KINDS, A, B, assert_holds, assert_same, assert_shared_offsets, molecule, molecules, sample


def parent(graphs):
    return TensorDict(g=collate(graphs), reward=torch.arange(len(graphs)), batch_size=[len(graphs)])


WHOLE = {
    "clone": lambda td: td.clone(),
    "shallow": lambda td: td.copy(),
    "to": lambda td: td.to("cpu"),
    "clone on a device": lambda td: td.to("cpu").clone(),
    "detach": lambda td: td.detach(),
    "apply": lambda td: td.apply(torch.clone),
    "consolidate": lambda td: td.consolidate(),
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
    "pickle consolidated": lambda td: pickle.loads(pickle.dumps(td.consolidate())),
    "deepcopy": copy.deepcopy,
    "split and cat": lambda td: torch.cat(td.split(4)),
    "chunk and cat": lambda td: torch.cat(td.chunk(2)),
    "lazy stack": lambda td: lazy_stack(td.unbind(0)),
    "select": lambda td: td.select("g"),
    "update": lambda td: TensorDict(batch_size=td.batch_size).update(td),
    "pytree": lambda td: _pytree.tree_map(torch.clone, td),
}


@pytest.mark.parametrize("how", WHOLE)
@pytest.mark.parametrize("kind", KINDS)
def test_operations_that_keep_every_graph(how, kind):
    graphs = sample(kind)
    batch = WHOLE[how](parent(graphs))["g"]
    assert type(batch) is GraphBatch
    assert_holds(batch, graphs)


@pytest.mark.parametrize("how", WHOLE)
def test_offsets_are_shared_again(how):
    assert_shared_offsets(WHOLE[how](parent(molecules()))["g"])


def test_indexing():
    graphs = molecules()
    td = parent(graphs)
    assert_same(td[1]["g"].to_pyg(), graphs[1])
    for index in (slice(3, 6), [4, 1], torch.tensor([11, 0]), td["reward"] > 8):
        assert_holds(td[index]["g"], [graphs[at] for at in td[index]["reward"]])
    td[0] = td[7]
    assert_holds(td["g"], [graphs[7], *graphs[1:]])


def test_moving():
    td = parent(molecules())
    moved = td.to("meta")["g"]
    assert moved.x.is_meta and moved.edge_index.is_meta and moved.num_nodes == td["g"].num_nodes
    assert TensorDict(g=td["g"], batch_size=[12], device="meta")["g"].x.is_meta


def test_a_consolidated_parent_can_move_after_its_batch_was_used():
    graphs = molecules()
    td = parent(graphs).consolidate()
    assert_shared_offsets(td["g"])
    assert_holds(td.to("cpu", non_blocking=False)["g"], graphs)


def test_stacking_parents():
    equal = [molecule(number, nodes=3) for number in range(3)]
    for data in equal:
        data.edge_index, data.edge_attr = torch.randint(3, (2, 4)), torch.rand(4)
    assert_holds(torch.stack([TensorDict(g=GraphBatch.from_pyg(data)) for data in equal])["g"], equal)
    uneven = [TensorDict(g=GraphBatch.from_pyg(data)) for data in (A(), B())]
    with pytest.raises(RuntimeError):
        torch.stack(uneven)
    assert_holds(lazy_stack(uneven)["g"], [A(), B()])


def test_a_cast_index_is_refused():
    with pytest.raises(TypeError, match="'edge_index' is an index, but was cast"):
        parent([A(), B()]).to(torch.float64)["g"].x  # noqa: B018


def test_a_locked_parent_locks_the_batch():
    td = parent([A(), B()]).lock_()
    with pytest.raises(RuntimeError, match="locked"):
        td["g"].h = torch.ones(5)
    td.unlock_()["g"].h = torch.ones(5)
    assert td["g", "nodes", "h"].offsets().tolist() == [0, 2, 5]


def test_leaves_are_taken_back():
    batch = collate([A(), B()])
    nodes = batch.nodes
    nodes["h"] = nodes["x"] * 2
    batch.graphs["y"] = torch.tensor([5, 6])
    assert (batch[1].h.flatten().tolist(), batch[1].y.tolist()) == ([20, 40, 60], [6])
    nodes["x"] = torch.nested.nested_tensor([torch.ones(2, 1), torch.zeros(3, 1)], layout=torch.jagged)
    assert batch.x.sum() == 2 and nodes["x"].offsets() is nodes["h"].offsets()
    batch.k = batch.x
    del nodes["h"]
    assert "h" not in batch and set(nodes.keys()) == {"x", "k"}


def test_a_leaf_of_other_sizes_is_refused_and_undone():
    batch = collate([A(), B()])
    batch.nodes["x"] = torch.nested.nested_tensor([torch.ones(3, 1), torch.ones(2, 1)], layout=torch.jagged)
    with pytest.raises(ValueError, match="'x' of graph 0 has 3 rows, but that graph has 2 nodes"):
        batch.pool("x")
    assert_holds(batch, [A(), B()])
    assert batch.nodes["x"].offsets() is batch.ptr


def test_writes_through_a_leaf_reach_the_pyg_side():
    batch = collate([A(), B()])
    assert batch.edge_index[0].tolist() == [0, 2, 3]
    batch.nodes["x"].mul_(2)
    batch.edges["edge_index"].values()[2, 0] = 0
    assert batch.x.sum() == 126 and batch.edge_index[0].tolist() == [0, 2, 2]


def test_set_and_update():
    batch = collate([A(), B()]).set("y", torch.ones(2)).set(("graphs", "y"), torch.zeros(2)).update({"n": ["a", "b"]})
    assert (batch.y.tolist(), batch.n) == ([0, 0], ["a", "b"])
    parent = TensorDict(graphs=collate([A(), B()]), batch_size=[2])
    parent.update({"graphs": collate([B(), A()])})
    assert_holds(parent["graphs"], [B(), A()])
    with pytest.raises(ValueError, match="lacks 'y', 'n'"):
        batch.update(parent["graphs"])
    for attempt in (lambda: parent.apply_(lambda leaf: leaf * 2), lambda: parent.update_(parent.clone())):
        with pytest.raises(NotImplementedError):
            attempt()
    assert_holds(parent["graphs"], [B(), A()])


@pytest.mark.parametrize(
    "through",
    [lambda batch: batch.apply(lambda leaf: leaf * 1), lambda batch: TensorDict({"g": batch}, [2]).to("cpu")["g"]],
)
def test_second_derivatives_through_the_leaves(through):
    batch = collate([A(), B()])
    x = batch.x.requires_grad_()
    (slope,) = torch.autograd.grad(through(batch).x.pow(3).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.square().sum(), x)[0], 36 * x**3)


def test_a_parent_moves_sparse_fields():
    batch = collate([A(adj_t=torch.eye(2).to_sparse()), B(adj_t=torch.eye(3).to_sparse())])
    assert TensorDict({"g": batch}, [2]).to("meta")["g"][0].to_pyg().adj_t.is_meta


@pytest.mark.parametrize("strict", [False, True])
def test_export_says_what_to_pass(strict):
    class Readout(torch.nn.Module):
        def forward(self, batch):
            return batch.pool(batch.x)

    with pytest.raises(TypeError, match="Pass its fields"):
        torch.export.export(Readout(), (collate([A(), B()]),), strict=strict)
