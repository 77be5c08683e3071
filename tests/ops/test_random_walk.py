"""`AddRandomWalkPE` against the powers of a dense transition matrix."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import transforms as pyg
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from tdgraph import collate
from tdgraph.ops import random_walk
from tdgraph.transforms import AddRandomWalkPE
from tests.graphs import random_edges


@pytest.fixture(params=["numba", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param != "cuda":
        monkeypatch.setenv("TDGRAPH_BACKEND", request.param)
    return "cuda" if request.param == "cuda" else "cpu"


def by_powers(graph, steps):
    weight = torch.ones(graph.num_edges) if graph.edge_weight is None else graph.edge_weight
    matrix = torch.zeros(graph.num_nodes, graph.num_nodes).double()
    matrix = matrix.index_put(tuple(graph.edge_index), weight.double(), accumulate=True)
    matrix = matrix / matrix.sum(1, keepdim=True).clamp(min=1e-300)
    return torch.stack([matrix.matrix_power(step + 1).diagonal() for step in range(steps)], 1).float()


def pair(weight):
    return Data(edge_index=torch.tensor([[0, 1], [1, 0]]), edge_weight=weight, num_nodes=2)


@pytest.mark.parametrize("weight", [2.0, 0.25, 3])
def test_the_scale_of_the_weights_does_not_matter(device, weight):
    graph = pair(torch.full((2,), weight)).to(device)
    assert AddRandomWalkPE(2)(graph).random_walk_pe.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("steps", [1, 4, 5])
@pytest.mark.parametrize("sizes", [(9, 1, 70), (5, 300, 40)], ids=["whole", "near nodes"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_directed_graphs_with_repeats_loops_and_dead_ends(device, steps, sizes, is_weighted, monkeypatch):
    monkeypatch.setattr(random_walk, "EDGES", 500)
    graphs = []
    for size in sizes:
        cycles = torch.stack([torch.arange(size), torch.arange(size).roll(-1)])
        cycles[1, 4::5] = cycles[0, 4::5] - 4  # of five nodes, the farthest of which is two hops away
        extra = random_edges(size // 2 + 1, size)
        index = torch.randperm(size)[torch.cat([cycles[:, 1:], extra, extra[:, ::2], extra.flip(0)[:, ::3]], 1)]
        weight = torch.rand(index.shape[1]).sub(0.1).relu() if is_weighted else None
        graphs.append(Data(edge_index=index, edge_weight=weight, num_nodes=size))
    got = AddRandomWalkPE(steps)(collate(graphs).to(device)).random_walk_pe
    assert_close(got.cpu(), torch.cat([by_powers(graph, steps) for graph in graphs]))


@pytest.mark.parametrize("attr_name", ["walks", None])
@pytest.mark.parametrize("edges", [0, 90])
def test_a_simple_graph_gives_pyg_s_values(device, attr_name, edges):
    graph = Data(x=torch.rand(40, 2), edge_index=coalesce(random_edges(edges, 40), num_nodes=40))
    got = AddRandomWalkPE(5, attr_name)(graph.clone().to(device)).cpu()
    assert_close(got.to_dict(), pyg.AddRandomWalkPE(5, attr_name)(graph).to_dict())


def test_the_gradient_of_the_weights():
    graph = Data(edge_index=random_edges(30, 6), edge_weight=torch.rand(30).requires_grad_(), num_nodes=6)
    results = AddRandomWalkPE(3)(graph).random_walk_pe, by_powers(graph, 3)
    assert_close(*(torch.autograd.grad(result.square().sum(), graph.edge_weight) for result in results))


@pytest.mark.parametrize("weight", [-1.0, torch.nan, torch.inf])
def test_a_weight_that_gives_no_probability(weight):
    with pytest.raises(ValueError, match="'edge_weight' of graph 1 is negative or not finite"):
        AddRandomWalkPE(2)(collate([pair(torch.ones(2)), pair(torch.tensor([1.0, weight]))]))
