"""The fused parts of `SchNet` against PyG's."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tdgraph.nn import explain, fuse
from tests.nn.layers import derivatives, inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_the_convolution_of_schnet(device):
    theirs = pyg.models.schnet.CFConv(4, 3, 5, nn.Linear(4, 5), 2.0).double().to(device)
    (x, index, attr), ours = inputs("attr", device), fuse(copy.deepcopy(theirs))
    arguments = x, index, torch.rand(index.shape[1], device=device).double().requires_grad_(), attr
    expected = derivatives(theirs, *arguments)
    with mock.patch.object(pyg.MessagePassing, "propagate", side_effect=AssertionError("not fused")):
        assert_close(derivatives(ours, *arguments), expected)
    assert explain(ours).endswith(": fused")


def test_the_gaussians_of_schnet():
    theirs, distances = pyg.models.schnet.GaussianSmearing(0, 5, 50), torch.linspace(0, 6, 300).requires_grad_()
    results = [layer(distances) for layer in (fuse(copy.deepcopy(theirs)), theirs)]
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), distances)) for out in results), atol=1e-6, rtol=1e-6)
    assert [bool(out[out > 0].min() < torch.finfo().tiny) for out in results] == [False, True]
