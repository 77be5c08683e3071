"""`DenseDataLoader` and `to_dense_adj` against PyG's."""

import pytest
import torch
import torch_geometric.transforms as PT
from torch.testing import assert_close
from torch_geometric import loader, utils
from torch_geometric.data import Batch, Data

import tdgraph.transforms as T
from tdgraph import DenseDataLoader, GraphDataset
from tdgraph.nn import to_dense_adj
from tests.graphs import InMemory, random_edges


def graphs():
    return [
        Data(
            x=torch.randn(size, 2),
            edge_index=random_edges(7, size),
            edge_attr=torch.randn(7, 3),
            y=torch.tensor([size]),
        )
        for size in (3, 2, 5, 4, 2)
    ]


def assert_equal_batches(ours, theirs, **options):
    torch.manual_seed(0)
    expected = list(loader.DenseDataLoader(theirs, 2, True))
    torch.manual_seed(0)
    for got, want in zip(DenseDataLoader(ours, 2, True, **options), expected, strict=True):
        assert isinstance(got, Batch) and got.pop("name", None) == want.pop("name", None)
        assert_close(got.to_dict(), want.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", [list, InMemory, GraphDataset])
def test_every_kind_of_field(source):
    dense = [PT.ToDense(6)(data) for data in graphs()]
    for at, data in enumerate(dense):
        data.update({"name": str(at), "count": at, "weight": at / 3, "num_nodes": 6, "edge_index": random_edges(4, 6)})
        data.update({"nested": {"a": torch.randn(2)}, "numbers": [at, 1]})
    assert_equal_batches(source(dense), InMemory(dense) if source is InMemory else dense)


@pytest.mark.parametrize("transform", [T.ToDense(6), PT.ToDense(6)])
def test_with_a_transform(transform):
    sparse = graphs()
    assert_equal_batches(GraphDataset(sparse, transform), [PT.ToDense(6)(data) for data in sparse])
    assert next(iter(DenseDataLoader(GraphDataset(sparse, transform), 3, with_ids=True))).graph_id.tolist() == [0, 1, 2]


def test_num_nodes_are_the_sizes_without_padding(tmp_path):
    sparse = [Data(x=torch.ones(size, 1), edge_index=random_edges(5, size), num_nodes=size) for size in (2, 3)]
    GraphDataset(T.ToDense(4)(InMemory(sparse))).save(tmp_path)
    lazy = [InMemory(sparse, T.ToDense(4)), GraphDataset(sparse, T.ToDense(4))]
    for dataset in (*lazy, GraphDataset(lazy[0]), GraphDataset.load(tmp_path)):
        assert [graph.num_nodes for graph in dataset] == [2, 3]
        assert_equal_batches(dataset, [PT.ToDense(4)(graph) for graph in sparse])
    assert next(iter(DenseDataLoader(sparse, 2, batch_transform=T.ToDense(4)))).num_nodes.tolist() == [2, 3]


def test_graphs_of_different_sizes():
    with pytest.raises(ValueError, match="'x' has 2 rows in graph 1 of the batch, and 3"):
        next(iter(DenseDataLoader(graphs(), 2)))


@pytest.mark.parametrize("options", [{}, {"max_num_nodes": 3}, {"max_num_nodes": 7, "batch_size": 6}])
def test_to_dense_adj(options):
    batch = Batch.from_data_list(graphs())
    attr, index = batch.edge_attr.requires_grad_(), batch.edge_index
    for given in ((index, batch.batch), (index,), (index[:, :0],), (index[:, :0], batch.batch)):
        assert_close(to_dense_adj(*given, **options), utils.to_dense_adj(*given, **options))
    results = [function(index, batch.batch, attr, **options) for function in (to_dense_adj, utils.to_dense_adj)]
    assert_close(*((adj, torch.autograd.grad(adj.sin().sum(), attr)) for adj in results))
    if "batch_size" in options:
        compiled = torch.compile(to_dense_adj, fullgraph=True, backend="eager")
        assert_close(compiled(index, batch.batch, attr, **options), results[1])


def test_to_dense_adj_of_bad_edges():
    for index, batch, error in [
        ([[0], [2]], [0, 0, 1], "joins graph 0 to graph 1 at edge 0"),
        ([[0], [3]], [0, 0, 1], "holds 3 at edge 0"),
        ([[0], [0]], [1, 0, 1], "sorted"),
    ]:
        with pytest.raises((ValueError, IndexError), match=error):
            to_dense_adj(torch.tensor(index), torch.tensor(batch))
