"""`ignore_padding`, with NaN for padding, against the same modules on the real rows."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tdgraph import GraphBatch
from tdgraph.nn import Pool, global_max_pool, global_mean_pool, ignore_padding
from tests.training.models import Net, graphs

SIZES = {"nodes": 70, "edges": 140, "graphs": 9}
GRAPH_NORMS = [
    pyg.GraphNorm(3),
    pyg.InstanceNorm(3, affine=True),
    pyg.InstanceNorm(3, track_running_stats=True),
    pyg.LayerNorm(3),
    pyg.LayerNorm(3, mode="node"),
    pyg.PairNorm(),
    pyg.GraphSizeNorm(),
    pyg.MeanSubtractionNorm(),
]


def check(module, call, field="x", rows=None):
    batch = GraphBatch.from_pyg(graphs(5))
    ours, theirs = (copy.deepcopy(module).double() for _ in range(2))
    for padded, training in ((batch.pad_to(**SIZES), True), (batch.pad_to(**SIZES).to_pyg(), False)):
        x = batch[field].clone().requires_grad_()
        expected = call(theirs.train(training), x, batch)
        with ignore_padding(padded):
            got = call(ours.train(training), F.pad(x, (0, 0, 0, len(padded[field]) - len(x)), value=torch.nan), padded)
        assert len(got) == (rows or len(padded[field]))
        pairs = (got[: len(expected)], ours), (expected, theirs)
        assert_close(*((out, torch.autograd.grad(out.sin().sum(), [x, *own.parameters()])) for out, own in pairs))
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("field", ["x", "y"])
@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d, pyg.BatchNorm, functools.partial(nn.BatchNorm1d, momentum=None, affine=False)]
)
def test_batch_norm(norm, field):
    check(nn.Sequential(nn.Linear(3 if field == "x" else 1, 4), norm(4), nn.PReLU()), lambda own, x, _: own(x), field)


def test_batch_norm_with_a_further_dimension():
    check(nn.BatchNorm1d(1), lambda own, x, _: own(x[:, None]))


@pytest.mark.parametrize("norm", GRAPH_NORMS, ids=str)
def test_graph_norms(norm):
    check(norm, lambda own, x, batch: own(x, batch=batch.batch))
    check(norm, lambda own, x, batch: own(x))


@pytest.mark.parametrize("pool", [global_mean_pool, global_max_pool, Pool(["sum", "std"])])
def test_pools(pool):
    check(nn.Identity(), lambda _, x, batch: pool(x, batch.batch), rows=9)
    check(nn.Identity(), lambda _, x, batch: pool(x, None), rows=1)


def test_a_model_that_was_compiled_outside():
    model, batch = Net("GIN"), GraphBatch.from_pyg(graphs(5))
    padded, compiled = batch.pad_to(**SIZES).to_pyg(), torch.compile(model, backend="eager")
    outside = compiled(padded)
    with ignore_padding(padded):
        inside = compiled(padded)
    assert_close(inside[:5], model(batch))
    assert_close(compiled(padded), outside)


def test_it_ends_and_refuses():
    batch, plain = GraphBatch.from_pyg(graphs(2)), (F.batch_norm, pyg.GraphNorm.forward)
    with pytest.raises(KeyError), ignore_padding(batch.pad_to(**SIZES)), ignore_padding(batch.pad_to(nodes=80)):
        raise KeyError
    assert (F.batch_norm, pyg.GraphNorm.forward) == plain and not nn.modules.module._global_forward_hooks
    with pytest.raises(ValueError, match="Pad it first"):
        ignore_padding(batch)
    with pytest.raises(ValueError, match="64 nodes and as many edges"):
        ignore_padding(batch.pad_to(64, 64))
