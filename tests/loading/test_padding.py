import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch_geometric.nn import GINConv

from tdgraph import BudgetSampler, DataLoader, Field, collate, nn
from tests.graphs import (
    CITES,
    KINDS,
    WRITES,
    A,
    B,
    InMemory,
    assert_same,
    assert_same_value,
    citation,
    graph,
    molecules,
    sample,
)


def test_the_layout():
    padded = collate([A(name="a"), B(name="b")]).pad_to(nodes=8, edges=4, graphs=3)
    assert (padded.ptr.tolist(), padded.batch.tolist()) == ([0, 2, 5, 8], [0, 0, 1, 1, 1, 2, 2, 2])
    assert padded.node_mask.tolist() == [True] * 5 + [False] * 3 and padded.x[5:].abs().sum() == 0
    assert (padded.edge_mask.tolist(), padded.graph_mask.tolist()) == ([True, True, True, False], [True, True, False])
    assert padded.name == ["a", "b", None] and padded.validate()


def test_padding_edges_are_spread_over_padding_nodes():
    padded = collate([A(), B()]).pad_to(nodes=15, edges=103, graphs=6)
    for ends in padded.edge_index[:, ~padded.edge_mask]:
        assert ends.bincount().tolist() == [0] * 5 + [10] * 10


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"nodes": 4}, "pad to 4 nodes: the batch has 5"),
        ({"nodes": 6, "graphs": 2}, "at least 3"),
        ({"nodes": 5, "edges": 4}, "'edge_index' must point to padding nodes.*at least 6"),
        ({"nodes": {"paper": 9}}, "type 'paper'"),
        ({"nodes": 7.5}, "must be a count"),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises(ValueError, match=message):
        collate([A(), B()]).pad_to(**sizes)
    with pytest.raises(ValueError, match=message):
        list(DataLoader(InMemory([A(), B()]), 2, pad_to=sizes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", [InMemory, list])
def test_the_loader_pads_as_a_batch_does(kind, source, every_gather):
    dataset, sizes = source(sample(kind, 6)), {"nodes": 50, "edges": 40, "graphs": 7}
    expected = [batch.pad_to(**sizes) for batch in collate(dataset).split(4)]
    assert all(batch.validate() for batch in expected)
    for output in ("pyg", "graph_batch"):
        for batch, padded in zip(DataLoader(dataset, 4, pad_to=sizes, output=output), expected, strict=True):
            assert_same(batch if output == "pyg" else batch.to_pyg(), padded.to_pyg())


def test_heterogeneous_sizes():
    batch = collate(sample(citation, 3))
    padded = batch.pad_to(nodes={"paper": 20, "author": 12}, edges=16)
    assert [len(padded[kind].node_mask) for kind in ("paper", "author")] == [20, 12]
    for kind in (CITES, WRITES):
        edges, mask = padded[kind].edge_index, padded[kind].edge_mask
        assert_same_value(edges[:, mask], batch[kind].edge_index)
        assert (
            not padded[kind[0]].node_mask[edges[0, ~mask]].any()
            and not padded[kind[2]].node_mask[edges[1, ~mask]].any()
        )


@pytest.mark.parametrize("output", ["pyg", "graph_batch"])
@pytest.mark.parametrize(("pad_to", "allowed"), [({"nodes": 41, "edges": 64, "graphs": 21}, 1), (None, 2)])
def test_a_training_run_compiles_once(output, pad_to, allowed):
    dataset, conv, counter = InMemory(molecules(150)), GINConv(torch.nn.Linear(4, 1)), CompileCounter()

    def loss(batch):
        h = conv(batch.x, batch.edge_index)
        pooled = batch.pool(h) if output == "graph_batch" else nn.global_add_pool(h, batch.batch, len(batch.y))
        errors = (pooled[:, 0] - batch.y).square()
        return (errors * batch.graph_mask).sum() if pad_to else errors.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=counter, dynamic=False if pad_to else None)
    order = {"batch_sampler": BudgetSampler(dataset, 40, 64, 20, shuffle=True)} if pad_to else {"batch_size": 25}
    loader = DataLoader(dataset, **order, pad_to=pad_to, output=output)
    for batch in [*loader, *loader]:
        torch.testing.assert_close(compiled(batch), loss(batch))
    assert counter.frame_count <= allowed


@pytest.mark.parametrize("source", [InMemory, list])
def test_a_guess_never_changes_a_shape(source):
    def shapes(sizes, **options):
        graphs = [graph([0] * size, [(0, 0)], w=torch.ones(3)) for size in sizes]
        loader = DataLoader(source(graphs), pad_to={"nodes": 10, "edges": 16}, **options)
        return [len(batch.w) for batch in loader]

    assert shapes([4, 3, 5]) == [6, 6, 6]
    assert shapes([3, 3], fields={"w": Field("node")}) == [10, 10]
    if source is list:
        with pytest.raises(ValueError, match="'w' could go with"):
            shapes([3, 4])
    rings = [graph([1, 2], [(0, 1), (1, 0)], w=torch.arange(2))] * 2
    with pytest.raises(ValueError, match="'w' could go with the nodes or the edges"):
        list(DataLoader(source(rings), pad_to={"nodes": 10, "edges": 16}))


@pytest.mark.parametrize("output", ["pyg", "graph_batch"])
def test_a_short_last_batch_compiles_nothing_with_dynamic_shapes(output):
    counter = CompileCounter()
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=counter, dynamic=True)
    def pooled(batch):
        h = batch.x[batch.edge_index[0]].sum() * batch.x
        return batch.pool(h) if output == "graph_batch" else nn.global_add_pool(h, batch.batch, len(batch.y))

    assert [len(pooled(batch)) for batch in DataLoader(InMemory(molecules(85)), 25, output=output)] == [25, 25, 25, 10]
    assert counter.frame_count <= 2


@pytest.mark.parametrize("source", [InMemory, list])
@pytest.mark.parametrize("sizes", [(2, 4), (3, 3)])
def test_padding_graphs_have_a_cell_too(source, sizes):
    graphs = [graph([0] * size, cell=torch.eye(3), pbc=torch.ones(3), y=torch.ones(5)) for size in sizes]
    padded = collate(graphs).pad_to(nodes=8, graphs=4)
    (loaded,) = DataLoader(source(graphs), 2, pad_to={"nodes": 8, "graphs": 4})
    for batch in (padded, loaded):
        assert torch.equal(batch.cell, torch.cat([torch.eye(3), torch.eye(3), torch.zeros(6, 3)]))
        assert batch.pbc.shape == (12,) and batch.y.shape == (20,) and batch[3].cell.shape == (3, 3)
