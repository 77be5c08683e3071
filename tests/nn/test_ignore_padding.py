"""`ignore_padding`, with NaN for padding, against the same modules on the real rows."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

import tdgraph.nn
from tdgraph import GraphBatch
from tdgraph.nn import Pool, fuse, global_max_pool, global_mean_pool, ignore_padding

SIZES = {"nodes": 64, "edges": 64, "graphs": 9}


def gradients(out, model):
    return torch.autograd.grad(out.sin().sum(), list(model.parameters()), retain_graph=True, materialize_grads=True)


def five_graphs():
    return GraphBatch.from_pyg(
        [
            Data(
                x=torch.randn(size, 4).double(),
                node_type=torch.randint(1, 3, (size,)),
                edge_index=torch.randint(size, (2, size + 3)),
                edge_attr=torch.randn(size + 3, 4).double(),
                y=torch.randn(1, 4).double(),
            )
            for size in (4, 7, 5, 9, 6)
        ]
    )


def with_nan(batch, as_pyg=False):
    padded = batch.pad_to(**SIZES)
    for name in ("x", "edge_attr", "y"):
        padded[name][len(batch[name]) :] = torch.nan
    return padded.to_pyg() if as_pyg else padded


def check(module, call, prepare=lambda module: module):
    """Results, gradients and running statistics, for both kinds of batch, in training and then in evaluation."""
    batch, theirs = five_graphs(), copy.deepcopy(module).double()
    ours = prepare(copy.deepcopy(theirs))
    for as_pyg, training in ((False, True), (True, True), (True, False)):
        expected, padded = call(theirs.train(training), batch), with_nan(batch, as_pyg)
        with ignore_padding(padded):
            got = call(ours.train(training), padded)
        assert_close(got[: len(expected)], expected)
        if expected.requires_grad:
            assert_close(gradients(got[: len(expected)], ours), gradients(expected, theirs))
        assert_close(ours.state_dict(), theirs.state_dict())


def after_linear(norm):
    return nn.Sequential(nn.Linear(4, 4), norm)


@pytest.mark.parametrize("field", ["x", "edge_attr", "y"])
@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d,
        nn.SyncBatchNorm,
        nn.LayerNorm,
        pyg.BatchNorm,
        functools.partial(nn.BatchNorm1d, momentum=None, affine=False),
        functools.partial(pyg.DiffGroupNorm, groups=2),
    ],
)
def test_norms_of_each_set(norm, field):
    check(nn.Sequential(nn.Linear(4, 4), norm(4), nn.PReLU()), lambda model, batch: model(batch[field]))


@pytest.mark.parametrize(
    "call",
    [
        lambda norm, x: norm(x.view(-1, 2, 2)),
        lambda norm, x: norm(x.view(-1, 2)),
        lambda norm, x: norm(x[:, :2].t()[None])[0].t(),
        lambda norm, x: norm(x.view(-1, 2, 2).permute(1, 2, 0)).permute(2, 0, 1),
        lambda norm, x: norm(torch.cat(x.chunk(2, 1))).view(2, -1, 2).transpose(0, 1),
        lambda norm, x: norm(torch.einsum("nab,nbc->nac", x.view(-1, 2, 2), x.view(-1, 2, 2))),
        lambda norm, x: norm(torch.stack(x.unbind(1)[:2], 1)),
        lambda norm, x: norm(x[:, :2][x[:, 0].nan_to_num(1) > 0]),
        lambda norm, x: norm(F.one_hot((x[:, 0] > 0).long(), 2).double()),
        lambda norm, x: norm(copy.deepcopy(x).sort(1)[0][:, :2]),
        lambda norm, x: norm(x[:, :2].clone().mul_(2).unsqueeze_(0).transpose_(1, 2))[0].t(),
        lambda norm, x: norm(torch.arange(x.size(0)).double()[:, None].repeat(1, 2)),
    ],
)
def test_batch_norm_follows_the_rows(call):
    check(nn.BatchNorm1d(2), lambda norm, batch: call(norm, batch.x))


GRAPH_NORMS = [
    pyg.InstanceNorm(4, affine=True),
    pyg.InstanceNorm(4, track_running_stats=True),
    pyg.LayerNorm(4),
    pyg.LayerNorm(4, mode="node"),
    pyg.PairNorm(),
    pyg.PairNorm(scale_individually=True),
    pyg.MeanSubtractionNorm(),
    pyg.GraphNorm(4),
    pyg.GraphSizeNorm(),
]


@pytest.mark.parametrize("norm", GRAPH_NORMS, ids=str)
def test_graph_norms(norm):
    check(after_linear(norm), lambda model, batch: model[1](model[0](batch.x), batch.batch))
    check(after_linear(norm), lambda model, batch: model(batch.x))


@pytest.mark.parametrize("norm", [pyg.HeteroBatchNorm(4, 3), pyg.HeteroLayerNorm(4, 3)], ids=str)
def test_norms_by_type(norm):
    check(after_linear(norm), lambda model, batch: model[1](model[0](batch.x), batch.node_type))
    check(after_linear(norm), lambda model, batch: model[1](model[0](batch.x), batch.node_type % 2))


@pytest.mark.parametrize(
    "pool", [global_mean_pool, global_max_pool, Pool(["sum", "std"]), pyg.global_mean_pool, pyg.global_max_pool]
)
def test_pools(pool):
    check(nn.Linear(4, 4), lambda linear, batch: pool(linear(batch.x), None))
    check(nn.Linear(4, 4), lambda linear, batch: pool(linear(batch.x), batch.node_type % 2))
    for vector in (lambda batch: batch.batch, lambda batch: batch.batch.clone()):
        check(
            after_linear(nn.BatchNorm1d(4)),
            lambda model, batch, vector=vector: model[1](pool(model[0](batch.x), vector(batch))[:, :4]),
        )


@pytest.mark.parametrize("pool", [Pool("mean"), pyg.aggr.MeanAggregation()])
def test_pools_by_ptr(pool):
    check(after_linear(nn.BatchNorm1d(4)), lambda model, batch: model[1](pool(model[0](batch.x), ptr=batch.ptr)))


def test_a_graph_batch_pools_and_broadcasts():
    batch = five_graphs()

    def call(batch):
        pooled = F.batch_norm(batch.pool("x", "mean"), None, None, training=True)
        return F.batch_norm(batch.broadcast(pooled), None, None, training=True)

    with ignore_padding(padded := with_nan(batch)):
        got = call(padded)
    assert_close(got[: len(batch.x)], call(batch))


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())


LAYERS = {
    "GIN": lambda: pyg.GINConv(mlp(), train_eps=True),
    "GINE": lambda: pyg.GINEConv(mlp()),
    "GCN": lambda: pyg.GCNConv(4, 4),
    "SAGE": lambda: pyg.SAGEConv(4, 4, "max"),
    "GAT": lambda: pyg.GATConv(4, 2, heads=2, edge_dim=4),
    "GATv2": lambda: pyg.GATv2Conv(4, 2, heads=2),
    "Transformer": lambda: pyg.TransformerConv(4, 2, heads=2),
    "GPS": lambda: pyg.GPSConv(4, pyg.GINConv(mlp()), heads=2),
}


class Net(nn.Module):
    """With batch norm over nodes and graphs, and in some layers over edges."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.types = kind, nn.Linear(4, 4), nn.Embedding(3, 4)
        self.bonds = mlp() if kind in ("GINE", "GAT") else None
        self.conv, self.norm, self.head = LAYERS[kind](), pyg.BatchNorm(4), mlp()

    def forward(self, batch):
        x = self.first(batch.x) + self.types(batch.node_type)
        rest = [self.bonds(batch.edge_attr)] if self.bonds else [batch.batch] if self.kind == "GPS" else []
        x = self.norm(self.conv(x, batch.edge_index, *rest)).relu()
        return self.head(global_mean_pool(x, batch.batch))


def fused(model):
    fuse(model)
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, fused], ids=["PyG", "fused"])
@pytest.mark.parametrize("kind", LAYERS)
def test_models(kind, prepare):
    check(Net(kind), lambda model, batch: model(batch), prepare)


def test_gps_without_a_batch_vector():
    check(after_linear(tdgraph.nn.GPSConv(4, None)), lambda model, batch: model[1](model[0](batch.x), batch.edge_index))


@pytest.mark.parametrize("as_pyg", [False, True])
def test_inference_mode_and_backward_within_the_block(as_pyg):
    model, batch = fused(Net("GAT").double()), five_graphs()
    expected = model(batch)
    expected_gradients = gradients(expected, model)
    with torch.inference_mode(), ignore_padding(padded := with_nan(batch, as_pyg)):
        assert_close(model(padded)[:5], expected.detach())
    with ignore_padding(padded := with_nan(batch, as_pyg)):
        model(padded)[padded.graph_mask].sin().sum().backward()
    assert_close([parameter.grad for parameter in model.parameters()], list(expected_gradients))


@pytest.mark.parametrize("as_pyg", [False, True])
def test_types_of_equal_size(as_pyg):
    graph = HeteroData()
    graph["a"].x, graph["b"].x = torch.randn(3, 4), torch.randn(5, 4)
    graph["a", "to", "b"].edge_index = torch.tensor([[0, 1, 2, 2], [0, 1, 3, 4]])
    batch, conv, norm = GraphBatch.from_pyg([graph, graph]), pyg.SAGEConv(4, 4, root_weight=False), nn.BatchNorm1d(4)
    padded = batch.pad_to(nodes=16, edges=16).to_pyg() if as_pyg else batch.pad_to(nodes=16, edges=16)

    def call(batch):
        return norm(conv((norm(batch["a"].x), batch["b"].x), batch["a", "to", "b"].edge_index))

    with ignore_padding(padded):
        got = call(padded)
    assert_close(got[:10], call(batch))


def two_rows():
    return GraphBatch.from_pyg([Data(x=torch.tensor([[1.0], [3.0]]))]).pad_to(nodes=5)


def test_unrelated_tensors_and_other_threads_are_untouched():
    batch, table, linear, norm = two_rows(), torch.arange(5.0)[:, None], nn.Linear(1, 1), nn.BatchNorm1d(1)
    calls = [linear, norm, pyg.GraphNorm(1), lambda x: global_mean_pool(x, None)]
    expected, unmasked = [call(table) for call in calls], norm(batch.x)
    with ignore_padding(batch), ThreadPoolExecutor(1) as pool:
        got, elsewhere, here = [call(table) for call in calls], pool.submit(norm, batch.x).result(), norm(batch.x)
    assert_close((got, elsewhere), (expected, unmasked))
    assert_close(here[:2, 0], torch.tensor([-1.0, 1.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.BatchNorm1d(1)(x.cumsum(0)), "lost track of them at 'cumsum'"),
        (lambda x: global_mean_pool(x.roll(1, 0), None), "lost track of them at 'roll'"),
        (lambda x: pyg.global_add_pool(x.roll(1, 0), None), "lost track of them at 'roll'"),
        (lambda x: global_mean_pool(torch.cat([x, x]), None), "among its real rows"),
        (lambda x: F.layer_norm(x.t(), (5,)), "native_layer_norm"),
        (lambda x: F.group_norm(x.t()[None], 1), "native_group_norm"),
        (lambda x: F.normalize(x, dim=0), "linalg_vector_norm"),
        (lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False), "batch_norm"),
        (lambda x: torch.batch_norm_stats(x, 1e-5), "batch_norm_stats"),  # of SyncBatchNorm among processes
        (lambda x: pyg.HeteroBatchNorm(1, 1)(x, torch.zeros(5, dtype=torch.long)), "does not come from the batch"),
        (lambda x: checkpoint(nn.BatchNorm1d(1), x, use_reentrant=False), "checkpoint"),
        (lambda x: checkpoint(nn.BatchNorm1d(1), x.requires_grad_(), use_reentrant=True), "checkpoint"),
    ],
)
def test_what_it_cannot_follow_is_an_error(call, message):
    with ignore_padding(batch := two_rows()), pytest.raises(ValueError, match=message):
        call(batch.x)


def test_a_model_that_was_compiled_outside():
    model, batch, runs = Net("GIN").double(), five_graphs(), []
    padded = batch.pad_to(**SIZES).to_pyg()
    compiled = torch.compile(model, backend=lambda graph, _: lambda *inputs: runs.append(1) or graph(*inputs))
    for _ in range(2):
        with ignore_padding(padded):
            inside = compiled(padded)
        assert_close(inside[:5], model(batch))
        runs.clear()
        assert_close(compiled(padded), model(padded))
        assert runs


def test_it_nests_ends_and_refuses():
    first, second = two_rows(), with_nan(five_graphs())
    with pytest.raises(KeyError), ignore_padding(first), ignore_padding(second):
        means = first.x.mean(), second.x.mean()
        raise KeyError
    assert_close(means, (torch.tensor(2.0), second.x.nanmean()))
    assert_close(first.x.mean(), torch.tensor(0.8))
    with pytest.raises(ValueError, match="Pad it first"):
        ignore_padding(five_graphs())
