"""Unchanged models train as the plain loop does, and are replayed."""

import copy
import gc
import tracemalloc

import pytest
import torch
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, HeteroData

import tdgraph
from tdgraph.graphed.capacities import MOST_CAPACITIES
from tests.graphed.models import MODELS, gin
from tests.replays import (
    Calling,
    assert_same,
    assert_same_state,
    batches,
    entries,
    graphs,
    poisoned_padding,
    recordings,
    replays,
    tape_graphs,
    twins,
)


def train_both(plain, mine, data, tolerance=1e-8):
    """Two epochs, of which the second must be replayed."""
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (plain, mine)]
    for epoch in range(2):
        before = replays(mine) if epoch else 0
        for batch in data:
            losses = []
            for model, optimizer in zip((plain, mine), optimizers):
                optimizer.zero_grad()
                losses.append(model(batch.clone()).sin().mean())
                losses[-1].backward()
                optimizer.step()
            assert_same(*losses, tolerance)
            assert_same_state(mine, plain, tolerance)
    assert replays(mine) - before == len(data), tdgraph.nn.explain(mine)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_the_plain_one(name):
    plain, mine = twins(MODELS[name]().double())
    with poisoned_padding():
        train_both(plain, mine, batches(4))
    assert recordings(mine) == 1


@pytest.mark.parametrize("name", ["virtual_node", "gcn", "gat", "gps", "coalesced"])
def test_fuse_and_capture_combine(name):
    plain = MODELS[name]().double()
    with poisoned_padding():
        train_both(plain, tdgraph.capture(tdgraph.nn.fuse(copy.deepcopy(plain)), "padded"), batches(4))


@pytest.mark.parametrize("name", ["virtual_node", "forces", "sag_pool"])
def test_graphs_that_share_their_memory(name):
    with tape_graphs():
        train_both(*twins(MODELS[name]().double(), "captured"), batches(3) + batches(2, size=14))


def heterogeneous(data):
    result = HeteroData()
    result["a"].x, result["b"].x = data.x, data.x[: int(data.x[0, 0] > 1) * 2]  # most graphs have no "b"
    result["a", "to", "a"].edge_index = data.edge_index
    result["b", "to", "a"].edge_index = torch.arange(len(result["b"].x)).repeat(2, 1)
    result["a", "to", "b"].edge_index = result["b", "to", "a"].edge_index.clone()
    return result


def test_empty_types_need_no_recording_of_their_own():
    data = list(map(heterogeneous, graphs(40)))
    data = sorted((Batch.from_data_list(data[at : at + 4]) for at in range(0, 40, 4)), key=lambda b: -len(b["b"].x))
    assert len(data[1]["b"].x) and not len(data[-1]["b"].x)

    def forward(self, b):
        return gnn.global_mean_pool(self.layer(b.x_dict, b.edge_index_dict)["a"], b["a"].batch)

    layers = {kind: gnn.SAGEConv(4, 4) for kind in data[0].edge_types}
    plain, mine = twins(Calling(forward, layer=gnn.HeteroConv(layers)).double())
    with poisoned_padding():
        train_both(plain, mine, data)
    assert recordings(mine) == 1


def test_a_graph_batch():
    def forward(self, b):
        assert isinstance(b, tdgraph.GraphBatch)
        b.x = self.layer(b.x, b.edge_index) - b.broadcast(b.pool("x", "mean"))
        dense = b.segments().to_dense(b.x)[0]
        return b.pool(b.x, "max") + b.pool(b.edge_attr, level="edge") / b.num_edges + dense.mean(1) * len(b)

    plain, mine = twins(Calling(forward, layer=gnn.GCNConv(4, 4)).double())
    data = list(map(tdgraph.GraphBatch.from_pyg, batches(4)))
    train_both(plain, mine, data)
    given = [data[0].clone(), data[0].clone()]
    mine(given[0]), plain(given[1])
    assert_same(given[0].x, given[1].x)


def test_compiled_graphs():
    train_both(*twins(gin().double(), compile=True), [batch for batch in batches(2) for _ in range(2)][::-1][2:] * 2)


def test_memory_stays_flat_as_sizes_vary():
    model = tdgraph.capture(
        Calling(lambda self, x: self.lin(x[x[:, 0] > 0]).sum(0), lin=torch.nn.Linear(2, 2)), "padded"
    )
    sizes = torch.randint(2, 400, (1200,)).tolist()

    def run(sizes):
        for size in sizes:
            model(torch.randn(size, 2)).sum().backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    run([*sizes[:400], 400])
    tracemalloc.start()
    try:
        (before, tensors), (after, later) = run(sizes[400:500]), run(sizes[500:])
    finally:
        tracemalloc.stop()
    (variant,) = entries(model)[0].variants
    assert len(variant.capacities.runners) <= MOST_CAPACITIES and replays(model) > 1190
    assert after - before < 300_000 and later - tensors < 30
