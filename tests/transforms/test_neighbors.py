"""The transforms that make edges from positions."""

import math

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import tdgraph.transforms as T
from tdgraph import DataLoader, collate, neighbors
from tests.graphs import InMemory
from tests.transforms.cases import assert_close, graphs, per_graph


@pytest.mark.parametrize(
    ("transform", "search"),
    [
        (T.RadiusGraph(1.0), lambda pos: neighbors.radius_graph(pos, 1.0)),
        (
            T.RadiusGraph(1.0, True, 99, "target_to_source"),
            lambda pos: neighbors.radius_graph(pos, 1.0, None, True, 99).flip(0),
        ),
        (T.KNNGraph(3, cosine=True), lambda pos: neighbors.knn_graph(pos, 3, cosine=True)),
        (T.KNNGraph(2, force_undirected=True), lambda pos: to_undirected(neighbors.knn_graph(pos, 2))),
    ],
)
def test_as_on_each_graph(transform, search):
    for given in (graphs("pos", "edge_attr"), [Data(pos=data.pos) for data in graphs("pos")]):
        expected = per_graph(lambda data: data.update({"edge_index": search(data.pos), "edge_attr": None}), given)
        assert_close(next(iter(DataLoader(InMemory(given, transform), 9))), expected)
        assert_close(per_graph(transform, given), expected)


def test_a_graph_s_own_batch_vector():
    data = Data(pos=torch.zeros(4, 1), batch=torch.tensor([0, 0, 1, 1]))
    assert T.RadiusGraph(1)(data).edge_index.tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]


@pytest.mark.parametrize("shape", [(3, 3), (1, 3, 3)])
def test_periodic_graphs(shape):
    given = [
        Data(
            pos=torch.rand(size, 3) * 3,
            cell=(torch.eye(3) * 2 + torch.rand(3, 3) / 2).view(shape),
            pbc=torch.tensor([True, True, size > 2]).view(shape[:-1]),
        )
        for size in (3, 1, 4)
    ]
    transform = T.Compose([T.PeriodicGraph(2.7), T.Distance(norm=False)])
    for got, graph in zip(transform(collate(given)).to_data_list(), given):
        index, shifts = neighbors.periodic_graph(graph.pos, 2.7, graph.cell, graph.pbc, None)
        assert torch.equal(got.edge_index, index) and torch.equal(got.edge_shift, shifts) and len(shifts)
        torch.testing.assert_close(
            got.edge_attr[:, 0], neighbors.edge_vectors(graph.pos, index, shifts, graph.cell).norm(dim=1)
        )
        assert_close(transform(graph), got)
        assert_close(transform(got), got)
    turned = T.Compose([T.RandomOrientation(), transform])(collate(given))
    torch.testing.assert_close(turned.edge_attr, transform(collate(given)).edge_attr)


def test_errors_name_the_graph_of_the_data_set():
    good = Data(pos=torch.rand(2, 3), cell=torch.eye(3))
    for field, value, transform in (("pos", math.nan, T.KNNGraph()), ("cell", 0, T.PeriodicGraph(1))):
        bad = good.clone()
        bad[field][1] = value
        with pytest.raises(ValueError, match=f"'{field}' of graph 3 is"):
            list(DataLoader(InMemory([good] * 3 + [bad], transform), 2))
    with pytest.raises(ValueError, match="has no field 'cell'"):
        T.PeriodicGraph(1)(Data(pos=good.pos))
