"""The padding of `TrainStep`, and the models that it must refuse or protect."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Batch

from tdgraph import TrainStep
from tdgraph.packed.keys import EDGE, GRAPH, NODE
from tdgraph.training import program
from tdgraph.training.buffers import Buffers
from tdgraph.training.layout import Layout
from tests.training.models import WIDTH, Net, Pair, alike, batches, captured, graph_loss, sgd, tolerance


def test_python_state_is_noticed(where, monkeypatch):
    monkeypatch.setattr(program, "AUDIT_EVERY", 4)
    weight, data = [1.0], alike(4, where)
    pair = captured(where, loss=lambda out, batch: weight[0] * graph_loss(out, batch))
    pair.train(data, tolerance(where))
    weight[0] = 0.5
    with pytest.warns(UserWarning, match="Python state"):
        pair.train(data, tolerance(where))
    weight[0] = 0.1
    pair.step.reset()
    pair.train(data, tolerance(where))


@pytest.mark.parametrize(
    "twist",
    [
        lambda x, batch: x * x.mean(0),
        lambda x, batch: x / (1 + x.amax(0)),
        lambda x, batch: x * batch.x.max(),
        lambda x, batch: x / batch.num_nodes,
        lambda x, batch: F.dropout(x.softmax(0), 0.5),
        lambda x, batch: x + x[torch.randperm(len(x))],
        lambda x, batch: x * len(batch.name),
    ],
)
def test_a_model_that_sees_the_padding(twist, taped):
    pair, data = Pair(Net(twist=twist), "padded"), batches(6, 6)
    with pytest.raises(RuntimeError, match="sees the padding"):
        pair.step(data[0])
    assert_close(*(each.state_dict() for each in pair.models))
    pair = Pair(pair.models[0], "auto")
    with pytest.warns(UserWarning, match="sees the padding") as caught:
        for batch in data:
            torch.manual_seed(0)
            loss = pair.step(batch)
            torch.manual_seed(0)
            assert_close(loss, pair.plain(batch))
    assert len(caught) == 1 and "Training is eager" in pair.step.explain()


@pytest.mark.parametrize(
    ("kind", "twist", "message"),
    [
        ("GCN", None, r"in PyG's GCNConv. Call tdgraph.nn.fuse"),
        ("GIN", lambda x, batch: pyg.global_max_pool(x, batch.batch)[batch.batch], "Use tdgraph.nn.global_max_pool"),
        ("GIN", lambda x, batch: x * int(batch.z[0] + 1), r"waits for the device, in <lambda> \(test_checks.py"),
        (
            "GIN",
            lambda x, batch: pyg.SoftmaxAggregation()(x, batch.batch)[batch.batch],
            "SoftmaxAggregation. Give it dim_size",
        ),
        ("GIN", lambda x, batch: x * random.random(), "Python's or NumPy's generator"),
    ],
)
def test_a_model_that_cannot_be_captured(kind, twist, message, where):
    data = alike(2, where)
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{message}"):
        captured(where, Net(kind, twist), fuse=False).step(data[0])
    assert Pair(Net(kind, twist).to(where), "padded", fuse=False).step(data[0]).isfinite()


def test_padding_that_is_not_finite_reaches_no_gradient():
    class Distances(Net):
        def nodes(self, batch):
            source, target = batch.edge_index
            near = 1 / (batch.x[source] - batch.x[target] + (source == target)[:, None]).norm(dim=1, keepdim=True)
            filters = self.first(near.expand(-1, 3)).tanh().square().sqrt()
            return checkpoint(self.convs[0], self.atoms(batch.z), batch.edge_index, filters, use_reentrant=False)

    Pair(Distances("GINE"), "padded").train(batches(6, 6))


def test_sizes_waste_little_and_cut_nothing():
    layout, sizes, waste = Layout(batches(3)[0]), [], []
    for _ in range(600):
        nodes = int((25 * torch.exp(0.45 * torch.randn(128))).sum())
        counts = {GRAPH: 128, NODE: nodes, EDGE: int(nodes * random.uniform(2.12, 2.18))}
        size = layout.choose(counts, sizes)
        sizes += [size] * (size not in sizes)
        assert all(size[key] > counts[key] for key in counts) and len(set(size.values())) == 3
        waste.append(1 - nodes / size[NODE])
    assert len(sizes) <= 6 and sum(waste) / len(waste) < 0.12
    pair = Pair(Net("GCN"), "padded")
    pair.train(batches(*(int(2 * 1.6**at) for at in range(10))))
    assert "larger than all sizes" in pair.step.explain()


def test_padding_edges_form_no_hub():
    batch = batches(40)[0]
    layout = Layout(batch)
    counts = layout.measure(batch)
    buffers = Buffers(layout, layout.choose(counts, []), torch.device("cpu"))
    buffers.fill(batch, counts)
    spare = buffers.padded(False)[0].edge_index[:, batch.num_edges :]
    assert spare.min() == batch.num_nodes and spare[1].bincount().max() <= 3 and (spare[0] != spare[1]).all()
    assert not layout.fits(counts, buffers.size | {NODE: batch.num_nodes + 1})


def test_a_parameter_beside_a_division_by_distances():
    class Bessel(Net):
        def nodes(self, batch):
            source, target = batch.edge_index
            radius = (batch.x[source] - batch.x[target] + (source == target)[:, None]).norm(dim=1, keepdim=True)
            x = self.atoms(batch.z)
            return x.index_add(0, target, x[source] * (self.frequencies * radius).sin() / radius)

    model = Bessel()
    model.frequencies = nn.Parameter(torch.rand(WIDTH).double())
    Pair(model, "padded").train(batches(6, 6, 5))


def test_a_leak_behind_weights_of_zero():
    def forward(model, batch):
        x = model.nodes(batch)
        return model.head[1](model.pool(x + model.gate * x.mean(0), batch.batch))

    model = Net()
    model.gate = nn.Parameter(torch.zeros(()).double())
    nn.init.zeros_(model.head[1].weight)
    with pytest.raises(RuntimeError, match="sees the padding"):
        Pair(model, "padded", forward=forward).step(batches(6)[0])
    assert not model.gate and not model.head[1].weight.any()


def test_a_count_of_graphs_from_the_batch_vector():
    def forward(model, batch):
        return model.head(pyg.global_add_pool(model.nodes(batch), batch.batch, int(batch.batch[-1]) + 1)) + batch.y

    pair = Pair(Net(), "padded", forward=forward)
    pair.train([first := batches(20)[0], Batch.from_data_list(first[:19])])
    assert len(pair.step._sizes.popitem()[1]) == 1


def test_a_loss_that_reads_what_the_model_stored(taped):
    def forward(model, batch):
        stored[:] = [model.first.weight.square().sum()]
        return model.nodes(batch)

    stored, model = [], Net()
    step = TrainStep(model, lambda out, batch: out.mean() + stored[0], sgd(model), "captured", forward=forward)
    with pytest.raises(RuntimeError, match="Return it as an output"):
        step(batches(6)[0])
