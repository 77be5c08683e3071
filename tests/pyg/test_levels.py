"""A level that is declared, or known from a whole data set, holds for its single graphs and its small batches."""

import io

import pytest
import torch
import torch_geometric.transforms as PyG
from torch_geometric.data import Batch, Data

import tdgraph.transforms as T
from tdgraph import DataLoader, Field, GraphBatch, GraphDataset, collate
from tests.graphs import A, B, InMemory, graph

LOOPED = [5, 6, 7, 0, 0, 0]


def triangle():
    return graph([1, 2, 3], [(0, 1), (1, 2), (2, 0)], w=torch.tensor([5.0, 6, 7]))


@pytest.mark.parametrize(
    "transform",
    [
        T.AddSelfLoops(),
        T.Compose([T.Constant(), T.RemoveSelfLoops(), T.AddSelfLoops()]),
        PyG.Compose([PyG.Constant(), T.AddSelfLoops(), lambda data: data.clone()]),
    ],
)
@pytest.mark.parametrize("is_declared", [True, False])
def test_an_item_is_what_the_loader_gives(transform, is_declared, tmp_path):
    graphs = [triangle(), B(w=torch.ones(2))]
    batch = collate(graphs[:1], {"w": Field("edge")}) if is_declared else collate(graphs)
    batch.save(tmp_path)
    datasets = [GraphDataset(batch, transform), GraphDataset.load(tmp_path, transform)]
    for dataset in datasets + [InMemory(graphs, transform)] * (not is_declared and type(transform) is T.AddSelfLoops):
        assert dataset[0].w.tolist() == next(iter(dataset[:1])).w.tolist() == LOOPED
        assert next(iter(DataLoader(dataset))).w.tolist() == LOOPED
    for single in (batch[0].to_pyg(), batch.to_data_list()[0]):
        assert transform(single).w.tolist() == LOOPED


def test_a_tie_in_a_whole_data_set_stays_an_error():
    for dataset in (InMemory([triangle()] * 3, T.AddSelfLoops()), GraphDataset([triangle()] * 3, T.AddSelfLoops())):
        with pytest.raises(ValueError, match="'w' could go with the nodes or the edges"):
            dataset[1]
    waters = InMemory([graph([1, 2, 3], [(0, 1)] * count, m=torch.eye(3)) for count in (2, 4, 5)], T.VirtualNode())
    with pytest.raises(ValueError, match="'m' could go with the nodes or the graphs"):
        waters[1]


def test_a_value_of_the_graph_stays_whole_where_the_sizes_agree():
    dataset = GraphDataset([A(m=torch.ones(3)), B(m=torch.ones(3))], T.VirtualNode())
    assert dataset[1].m.tolist() == [1, 1, 1]


def test_declarations_survive_separate_graphs():
    batch = collate([B(parent=torch.tensor([-1, 0, 1]))] * 2, {"parent": Field("node", "node")})
    torch.save(batch.to_data_list(), file := io.BytesIO())
    assert b"tdgraph." not in file.getvalue()
    graphs = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert collate(graphs).parent.tolist() == next(iter(DataLoader(graphs, 2))).parent.tolist() == [-1, 0, 1, -1, 3, 4]
    assert collate(graphs, {"parent": Field("node")}).parent.tolist() == [-1, 0, 1] * 2
    with pytest.raises(ValueError, match="names 'parents'"):
        collate(graphs, {"parents": Field("node")})


def test_a_known_level_goes_stale_with_the_sizes():
    single = collate([triangle(), B(w=torch.ones(2))]).to_data_list()[1]
    single.w = torch.ones(7)
    assert T.AddSelfLoops()(single).w.tolist() == [1] * 7


def test_the_last_batch_may_be_one_graph():
    graphs = [A(w=torch.ones(1)), B(w=torch.ones(2)), triangle()]
    assert list(DataLoader(graphs, 2, batch_transform=T.AddSelfLoops()))[1].w.tolist() == LOOPED
    assert T.AddSelfLoops()(list(DataLoader(InMemory(graphs), 2))[1]).w.tolist() == LOOPED


def test_a_label_stays_with_its_graph_when_edges_are_reordered():
    def flipped(name):
        batch = Batch.from_data_list([A(**{name: torch.tensor([label])}) for label in (0, 1)])
        batch.edge_index = batch.edge_index.flip(1)
        return batch

    assert GraphBatch.from_pyg(flipped("y")).y.tolist() == [0, 1]
    assert GraphBatch.from_pyg(flipped("w"), {"w": Field("graph")}).w.tolist() == [0, 1]
    with pytest.raises(ValueError, match="'w' could go with the edges or the graphs"):
        GraphBatch.from_pyg(flipped("w"))


def test_a_label_that_is_named_like_an_index_is_never_shifted():
    singles = [GraphBatch.from_pyg(Data(x=torch.ones(2), class_index=torch.tensor([4])))] * 2
    assert singles[0].class_index.tolist() == [4]
    for read in (lambda batch: batch.class_index, GraphBatch.to_pyg):
        with pytest.raises(ValueError, match=r"fields=\{'class_index': Field\('graph'\)\}"):
            read(torch.stack(singles))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_value_of_the_graph_in_an_in_memory_data_set(rows):
    graphs = [graph([1] * nodes, [(0, 0)] * edges, m=torch.ones(rows)) for nodes, edges in ((1, 0), (3, 1), (4, 3))]
    assert [item.m.tolist() for item in InMemory(graphs, T.VirtualNode())] == [[1] * rows] * 3
