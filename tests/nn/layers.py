"""What the tests of the fused layers share: a layer of either library, its inputs, and their comparison."""

import copy
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tests.graphs import random_edges

BACK = {"flow": "target_to_source"}


def make(library, name, options, given=""):
    if name.startswith("GIN"):
        return getattr(library, name)(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), **options).double()
    return getattr(library, name)((4, 4) if "pair" in given else 4, 3, **options).double()


def inputs(given, device="cpu", hub=40):
    """A hub, duplicates, loops and an isolated node, in any order. PyG's gradient is wrong for a repeated loop."""
    index = torch.cat([random_edges(14, 7, 5), random_edges(hub, 7, 1)], 1)
    index = torch.cat([index[:, index[0] != index[1]], torch.tensor([[0, 3], [0, 3]])], 1)
    index = index[:, torch.randperm(index.shape[1])].to(device)

    def values(*shape):
        return (
            torch.rand(shape, dtype=torch.float64, device=device) + ("weight" in given and len(shape) == 1) - 0.5
        ).requires_grad_()

    x = (values(8, 4), values(6, 4)) if "pair" in given else values(8, 4)
    return [x, index, *[values(index.shape[1], 4)] * ("attr" in given), *[values(index.shape[1])] * ("weight" in given)]


def derivatives(layer, x, index, *rest, owner=None):
    leaves = [*(x if isinstance(x, tuple) else [x]), *rest, *(owner or layer).parameters()]
    out = layer(x, index, *rest)
    first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True, materialize_grads=True)
    return (
        out,
        first,
        torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves, materialize_grads=True),
    )


def check(name, options, given, device="cpu"):
    theirs, ours, arguments = (
        make(pyg, name, options, given).to(device),
        make(fused, name, options, given).to(device),
        inputs(given, device),
    )
    ours.load_state_dict(theirs.state_dict())
    expected = derivatives(copy.deepcopy(theirs), *arguments)
    with mock.patch.object(pyg.MessagePassing, "propagate", side_effect=AssertionError("not fused")):
        assert_close(derivatives(ours, *arguments), expected)
    assert repr(ours) == repr(theirs)
    return theirs, arguments, expected
