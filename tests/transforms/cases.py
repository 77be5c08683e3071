"""Awkward graphs for the transforms, and a comparison with PyG's result on each graph."""

import torch
from torch_geometric.data import Batch, Data

from tests.graphs import random_edges

# Nodes and edges: duplicates and loops, isolated nodes, no edges, as many edges as nodes, one edge, over 32 nodes.
SIZES = [(4, 14), (9, 3), (3, 0), (5, 5), (2, 1), (40, 90), (6, 9)]


def graphs(*names, dimensions=3):
    """With `edge_index`, `y` and these fields. "flat" makes `x` and `edge_attr` vectors."""
    result = []
    for nodes, edges in SIZES:
        values = {
            "x": torch.randn(nodes) if "flat" in names else torch.randn(nodes, 5),
            "pos": torch.randn(nodes, dimensions),
            "normal": torch.randn(nodes, dimensions),
            "edge_attr": torch.randn(edges) if "flat" in names else torch.randn(edges, 2),
            "edge_weight": torch.rand(edges) + 0.1,
            "edge_type": torch.randint(3, (edges,)),
            "face": torch.randint(nodes, (3, edges + 1)),
            "num_nodes": nodes,
        }
        fields = {name: values[name] for name in names if name != "flat"}
        result.append(Data(edge_index=random_edges(edges, nodes), y=torch.randn(1, 2), **fields))
    return result


def assert_close(got, expected):
    assert isinstance(got, Batch) == isinstance(expected, Batch)
    got, expected = ({store._key: store.to_dict() for store in data.stores} for data in (got, expected))
    assert list(got) == list(expected)
    for store, fields in expected.items():
        assert got[store].keys() == fields.keys(), store
        for name, value in fields.items():
            if isinstance(value, torch.Tensor):
                value = value.as_tensor() if hasattr(value, "as_tensor") else value
                torch.testing.assert_close(
                    {name: got[store][name]}, {name: value}, equal_nan=True, atol=2e-5, rtol=1e-4
                )
            else:
                assert got[store][name] == value, name


def per_graph(transform, graphs):
    results = [transform(graph.clone()) for graph in graphs]
    for result, graph in zip(results, graphs):
        if graph.num_edges == 1 and "y" in graph and result.y.shape != graph.y.shape:
            result.y = graph.y  # PyG took it for a field of the one edge
    return Batch.from_data_list(results)
