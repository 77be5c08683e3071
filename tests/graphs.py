"""Graphs for the tests, and comparisons with PyG."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")


def graph(values, edges=(), **fields):
    x = torch.tensor(values, dtype=torch.float32).view(-1, 1)
    return Data(x=x, edge_index=torch.tensor(edges, dtype=torch.int64).view(-1, 2).T.contiguous(), **fields)


def A(**fields):
    return graph([1, 2], [(0, 1)], **fields)


def B(**fields):
    return graph([10, 20, 30], [(0, 1), (1, 2)], **fields)


def L(**fields):
    return graph([7], **fields)


def E(**fields):
    return graph([], **fields)


def random_edges(count, sources, targets=None):
    targets = sources if targets is None else targets
    count *= bool(sources and targets)
    return torch.stack([torch.randint(max(size, 1), (count,)) for size in (sources, targets)])


def molecule(number=0, nodes=None):
    """Some have no nodes, and some no edges."""
    nodes = int(torch.randint(7, ())) if nodes is None else nodes
    edge_index = random_edges(int(torch.randint(9, ())), nodes)
    return Data(
        x=torch.randn(nodes, 4),
        edge_index=edge_index,
        edge_attr=torch.randint(5, (edge_index.shape[1], 2)),
        y=torch.tensor([float(number)]),
        pos=torch.randn(nodes, 3, dtype=torch.float64),
        name=f"graph {number}",
    )


def molecules(count=12):
    return [molecule(number) for number in range(count)]


def citation(number=0):
    data, papers, authors = HeteroData(), int(torch.randint(1, 6, ())), int(torch.randint(4, ()))
    data["paper"].x, data["author"].num_nodes = torch.randn(papers, 3), authors
    data["author"].age = torch.rand(authors)
    data[CITES].edge_index = random_edges(int(torch.randint(6, ())), papers)
    data[WRITES].edge_index = random_edges(int(torch.randint(6, ())), authors, papers)
    data[WRITES].edge_weight = torch.rand(data[WRITES].num_edges)
    data.y = torch.tensor([number])
    return data


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key in ("edge_index_s", "edge_index_t"):
            return self["x" + key[-2:]].size(0)
        return super().__inc__(key, value, *args, **kwargs)


def pair(number=0):
    s, t = random.randint(1, 5), random.randint(1, 5)
    edges = {"edge_index_s": random_edges(6, s), "edge_index_t": random_edges(random.randint(0, 4), t)}
    return Pair(x_s=torch.randn(s, 2), x_t=torch.randn(t, 2), **edges, y=number)


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[self.x_s.size(0)], [self.x_t.size(0)]])
        return super().__inc__(key, value, *args, **kwargs)


def bipartite(number=0):
    s, t = random.randint(1, 5), random.randint(1, 5)
    edge_index = random_edges(random.randint(0, 6), s, t)
    return Bipartite(x_s=torch.randn(s, 2), x_t=torch.randn(t, 3), edge_index=edge_index, num_nodes=s + t)


class Stacked(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "cell" else super().__cat_dim__(key, value, *args, **kwargs)


def stacked(number=0):
    return Stacked(**molecule(number).to_dict(), cell=torch.randn(3, 3))


def mixed(number=0):
    """Nearly every kind of value that PyG batches."""
    nodes = random.randint(1, 5)
    return Data(
        num_nodes=nodes,
        edge_index=random_edges(random.randint(0, 5), nodes),
        face=torch.randint(nodes, (3, random.randint(0, 3))),
        edge_label_index=random_edges(number % 3, nodes),
        edge_label=torch.rand(number % 3),
        root_index=torch.tensor([nodes - 1]),
        cluster_batch=torch.randint(3, (nodes,)),
        scalar=torch.tensor(number / 2),
        whole=number,
        fraction=number / 3,
        flag=bool(number % 2),
        flags=torch.rand(nodes) < 0.5,
        small=torch.rand(nodes, 2, 3).half(),
        array=np.arange(nodes),
        words=["w"] * number,
        nested={"a": torch.rand(nodes), "b": {"c": "text", "d": number}},
        several=[torch.rand(nodes, 2), torch.rand(number)],
    )


KINDS = [molecule, citation, pair, bipartite, stacked, mixed]


def sample(kind, count=9):
    return [kind(number) for number in range(count)]


class InMemory(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(None, transform)
        self.data, self.slices = self.collate(graphs)


def assert_same_value(got, expected, where=""):
    if isinstance(expected, torch.Tensor):
        assert type(got) is type(expected), where
        assert (got.dtype, got.shape, got.layout) == (expected.dtype, expected.shape, expected.layout), where
        if expected.layout != torch.strided:
            got, expected = got.to_dense(), expected.to_dense()
        got, expected = (each.as_tensor() if hasattr(each, "as_tensor") else each for each in (got, expected))
        assert got.tolist() == expected.tolist(), where
    elif isinstance(expected, (Data, HeteroData)):
        assert_same(got, expected)
    elif isinstance(expected, Mapping):
        assert set(got) == set(expected), where
        for name in expected:
            assert_same_value(got[name], expected[name], f"{where}.{name}")
    elif isinstance(expected, (list, tuple)):
        assert type(got) is type(expected) and len(got) == len(expected), where
        for at, (one, other) in enumerate(zip(got, expected)):
            assert_same_value(one, other, f"{where}[{at}]")
    else:
        assert type(got) is type(expected) and np.array_equal(got, expected), where


def assert_same(got, expected):
    """Two PyG graphs or batches have the same class, fields, types and values."""
    assert type(got) is type(expected) or (
        isinstance(got, Batch) and type(got).__mro__[1:] == type(expected).__mro__[1:]
    )
    assert_same_value(got.to_dict(), expected.to_dict())
    if isinstance(expected, Batch):
        assert got.num_graphs == expected.num_graphs


def assert_holds(batch, graphs):
    """A `GraphBatch` holds exactly these graphs."""
    assert batch.batch_size == (len(graphs),)
    assert_same_value(batch.to_data_list(), list(graphs))
    if graphs:
        assert_same(batch.to_pyg(), Batch.from_data_list(graphs))


def assert_shared_offsets(batch):
    for level in (batch.nodes, batch.edges):
        assert len({id(leaf.offsets()) for leaf in level.values()}) == 1
