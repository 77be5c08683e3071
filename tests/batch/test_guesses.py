"""A guessed role may pick a layout, and never changes a value."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import tensor
from torch_geometric.data import Batch, Data

from tdgraph import DataLoader, DatasetWriter, Field, GraphBatch, collate
from tests.batch.test_roles import UNGROUPED
from tests.graphs import A, B, InMemory, random_edges

# The nodes and the edges of each graph.
COINCIDING = [[(3, 3)] * 3, [(3, 4)] * 2, [(2, 3)] * 2, [(1, 1)] * 3, [(1, 2)] * 2, [(2, 2), (4, 4)], [(2, 4), (4, 2)]]
COINCIDING.append([(2, 4), (4, 3)])  # where nothing does
FIELDS = {"force": "node", "dist": "edge", "cell": "graph", "a": "node", "b": "edge", "c": "graph"}
WELL_KNOWN = ("force", "dist", "cell")


def appended(graphs, folder):
    """Each folder is written once. An edit of what is loaded never reaches the files."""
    for graph in () if folder.exists() else graphs:
        with DatasetWriter(folder, append=True) as writer:
            writer.add(graph)
    return GraphBatch.load(folder)


def assigned(graphs, _):
    whole = Batch.from_data_list(graphs)
    batch = GraphBatch.from_packed(whole.ptr, whole.edge_index, {"x": whole.x})
    batch.set_fields({name: whole[name] for name in FIELDS if name in whole})
    return batch


WAYS_IN = {
    "list": lambda graphs, _: collate(graphs),
    "data set": lambda graphs, _: GraphBatch.from_pyg(InMemory(graphs)),
    "Batch": lambda graphs, _: GraphBatch.from_pyg(Batch.from_data_list(graphs)),
    "stack": lambda graphs, _: torch.stack([GraphBatch.from_pyg(graph) for graph in graphs]),
    "loader": lambda graphs, _: next(iter(DataLoader(InMemory(graphs), 9, output="graph_batch"))),
    "pickle": lambda graphs, _: pickle.loads(pickle.dumps(collate(graphs))),
    "appended": appended,
    "assigned": assigned,
}


def regroup(batch, name, together):
    value = batch[name].flip(0) if FIELDS[name] == "edge" else batch[name]
    batch.set_fields({"edge_index": batch.edge_index.flip(1), **({name: value} if together else {})})
    return batch


def through_pyg(batch, name):
    edited = batch.to_pyg()
    edited.edge_index = edited.edge_index.flip(1)
    edited[name] = edited[name].flip(0) if FIELDS[name] == "edge" else edited[name]
    return GraphBatch.from_pyg(edited)


EDITS = {
    "subgraph": lambda batch, _: batch.subgraph(torch.arange(1, batch.num_nodes)),
    "edge_subgraph": lambda batch, _: batch.edge_subgraph(torch.arange(1, batch.num_edges)),
    "one graph's subgraph": lambda batch, _: batch[-1:].subgraph(torch.arange(1, batch[-1].num_nodes)),
    "edges with the field": lambda batch, name: regroup(batch, name, True),
    "edges alone": lambda batch, name: regroup(batch, name, False),
    "edges in PyG": through_pyg,
    "pad_to": lambda batch, _: batch.pad_to(20, 20)[:-1],
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("name", FIELDS)
def test_coinciding_counts(way, name, tmp_path):
    """Each edit gives what it gives with the true role declared, or an error that names the field."""
    right = 0
    for number, sizes in enumerate(COINCIDING):
        graphs = [Data(x=torch.rand(nodes, 1), edge_index=random_edges(edges, nodes)) for nodes, edges in sizes]
        for graph in graphs:
            graph[name] = torch.rand({"node": graph.num_nodes, "edge": graph.num_edges, "graph": 3}[FIELDS[name]], 3)
        if way == "assigned" and name == "c" and len(set(sizes)) > 1:
            continue  # as documented, an assigned field joins the set that has as many rows
        for label, edit in EDITS.items():
            expected = edit(collate(graphs, {name: Field(FIELDS[name])}), name).to_data_list()
            try:
                got = edit(WAYS_IN[way](graphs, tmp_path / str(number)), name).to_data_list()
            except ValueError as error:
                assert f"'{name}'" in str(error) and name not in WELL_KNOWN, (sizes, label)
                continue
            for one, other in zip(got, expected, strict=True):
                assert torch.equal(one[name], other[name]), (sizes, label)
            right += 1
    assert right


def water(**fields):
    return Data(pos=torch.rand(3, 3), **{name: torch.rand(3, 3) for name in fields.pop("names", ())}, **fields)


def test_a_cell_stays_whole_and_a_force_loses_its_row():
    batch = collate([water(names=("cell", "force"), lattice=np.eye(3)) for _ in range(2)])
    rest = batch.subgraph([0, 1, 3, 4, 5])
    assert torch.equal(rest.cell, batch.cell) and torch.equal(rest.force, batch.force[[0, 1, 3, 4, 5]])
    assert len(collate([water(stress=torch.rand(3, 3, 3))]).subgraph([0]).stress) == 1  # one for each atom


def test_a_matrix_of_each_graph_or_a_vector_of_each_node():
    batch = collate([water(names=["spin"])] * 2)
    for edit in (lambda: batch.subgraph([0, 4]), lambda: batch[:1].subgraph([0]), lambda: batch.pad_to(nodes=8)):
        with pytest.raises(ValueError, match=r"fields=\{'spin': Field\('node'\)\} or Field\('graph'\)"):
            edit()
    assert torch.equal(batch.subgraph(torch.arange(6)).spin, batch.spin)


@pytest.mark.filterwarnings("error")
def test_sizes_that_differed_once_leave_no_doubt(tmp_path):
    graphs = collate([A(h=torch.ones(2)), B(h=torch.ones(3))])
    for source in (graphs, graphs.memmap(tmp_path)):
        assert len(source[[1, 1]].subgraph([0]).h) == 1


def test_a_label_that_is_named_like_an_index():
    with pytest.raises(ValueError, match="'class_index' would be renumbered"):
        collate([B(class_index=tensor([2]))]).subgraph([1, 2])


def test_a_list_for_each_edge_does_not_stay_behind_in_silence():
    batch = collate([A(bonds=["single"]), B(bonds=["double", "triple"])])
    with pytest.raises(ValueError, match="'bonds' is no tensor"):
        batch.edge_index = UNGROUPED


def overwritten(batch):
    target = collate([A(), B()])
    target[:] = batch
    return target


@pytest.mark.parametrize(
    "operation",
    [
        lambda batch: batch.subgraph(torch.arange(5)),
        lambda batch: batch.edge_subgraph(torch.arange(4)),
        lambda batch: batch.pad_to(nodes=6),
        lambda batch: batch.split(2)[0],
        lambda batch: batch[[0, 1]].double(),
        lambda batch: torch.stack(list(batch)),
        lambda batch: torch.cat([collate([A()])[:0], batch]),
        lambda batch: GraphBatch.from_pyg(batch, {"x": Field("node")}),
        lambda batch: collate([batch]),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: (
            TensorDict(graphs=batch, batch_size=[2]).to("cpu", non_blocking=False).apply(torch.clone)["graphs"]
        ),
        lambda batch: collate([A(), B()]).update(batch),
        copy.deepcopy,
        overwritten,
    ],
)
def test_the_guard_of_regrouped_edges_lasts(operation):
    batch = collate([A(), B()])
    batch.edge_index = UNGROUPED
    result = operation(batch)
    with pytest.raises(ValueError, match="regrouped"):
        result.edge_weight = UNGROUPED[0].float()
    result.edge_weight = result.edge_index[0].float()
    assert result[[0, 1]].pool(result.edge_weight, level="edge").tolist() == [0, 9]
