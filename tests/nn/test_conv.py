"""The corners of the convolutions: GCN's normalization, GINE's rounding, and writes in place."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import fuse
from tdgraph.ops import derived
from tests.nn.layers import inputs, make

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_the_norm_follows_its_edges_weights_and_options():
    theirs, (x, index, weight) = make(pyg, "GCNConv", {}), inputs("weight")
    ours, weight = fuse(copy.deepcopy(theirs)), weight.detach()
    with mock.patch.object(fused.GCNConv, "_norm", autospec=True, side_effect=fused.GCNConv._norm) as norm:
        for change in (
            lambda: None,
            lambda: weight.mul_(3),
            lambda: weight.data.add_(1),
            lambda: index.copy_(index.roll(1, 0)),
            lambda: index.data.copy_(index.roll(1, 1)),
            lambda: [setattr(layer, "improved", True) for layer in (ours, theirs)],
        ):
            change()
            for _ in range(2):
                assert_close(ours(x, index, weight), theirs(x, index, weight))
        assert norm.call_count == 6
    with torch.inference_mode():
        index = index.clone()
        ours(x, index)
        assert_close(ours(x, index.copy_(index.roll(1, 0))), theirs(x, index))
        ours(x, (other := inputs("")[1]))
    index = other.clone()
    with torch.inference_mode():
        ours(x, index)
    ours(x, index).sum().backward()


def test_weights_from_inference_mode():
    model, (x, index) = pyg.GCN(4, 4, 2).double(), inputs("")
    with torch.inference_mode():
        weight = torch.rand(index.shape[1]).double()
    assert_close(
        *(torch.autograd.grad(variant(x, index, weight).sum(), x) for variant in (fuse(copy.deepcopy(model)), model))
    )


def test_few_values_are_kept_for_one_edge_index():
    layer, index = fused.GCNConv(1, 1), torch.tensor([[0], [1]])
    for count in range(2, 30):
        layer(torch.ones(count, 1), index)
    assert len(derived._of_tensors[id(index)][0]) < 20


def test_gine_where_its_terms_cancel_or_are_infinite(device):
    layer, star = fused.GINEConv(nn.Identity()).to(device), torch.tensor([[0], [1]], device=device).repeat(1, 300)
    x, edge = torch.tensor([[10.0], [0.0]], device=device), torch.full((300, 1), -9.9375, device=device)
    assert layer(x.bfloat16(), star, edge.bfloat16())[1] == 18.75
    assert layer(x, star, edge * torch.inf)[1] == 0


@pytest.mark.parametrize(("name", "options", "given"), [("GINEConv", {}, "attr"), ("SAGEConv", {"aggr": "max"}, "")])
def test_a_residual_in_place(name, options, given):
    theirs, (x, *rest) = make(pyg, name, options), inputs(given)
    theirs.root_weight = False

    def gradient(layer):
        hidden = x * 1
        hidden += layer(hidden, *rest).sum(1, keepdim=True)
        return torch.autograd.grad(hidden.square().sum(), x)

    assert_close(gradient(fuse(copy.deepcopy(theirs))), gradient(theirs))


def test_an_infinite_feature_on_a_loop_of_gcn(device):
    theirs, index = pyg.GCNConv(1, 1).to(device), torch.tensor([[0, 0, 0, 2], [0, 0, 1, 2]], device=device)
    x = torch.tensor([[torch.inf], [1.0], [2.0]], device=device)
    assert_close(fuse(copy.deepcopy(theirs))(x, index), theirs(x, index))


def test_gine_rounds_only_its_messages(device):
    index = torch.tensor([[0, 1], [2, 2]], device=device)
    x, edge = torch.tensor([[1e8], [1.0], [0.0]], device=device), torch.tensor([[8 - 1e8], [0.0]], device=device)
    assert fused.GINEConv(nn.Identity()).to(device)(x, index, edge)[2] == 9


@pytest.mark.parametrize("is_x_learned", [False, True])
def test_gine_compiled_and_with_only_its_edges_learned(is_x_learned):
    theirs, (x, index, attr) = make(pyg, "GINEConv", {}), inputs("attr")
    x, ours = x.detach().requires_grad_(is_x_learned), fuse(copy.deepcopy(theirs))
    torch.compiler.reset()
    for layer in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        leaves = [attr, *[x] * is_x_learned]
        assert_close(*(torch.autograd.grad(conv(x, index, attr).sum(), leaves) for conv in (layer, theirs)))


@pytest.mark.parametrize("name", ["GINConv", "GINEConv", "SAGEConv", "GraphConv"])
def test_a_mean_in_float16(name):
    is_gin = name.startswith("GIN")
    layer = getattr(fused, name)(*([nn.Identity()] if is_gin else [1, 1]), aggr="mean").half()
    for parameter in layer.parameters():
        nn.init.constant_(parameter, parameter.dim() - 1)
    x, index = torch.tensor([[4e4], [4e4], [0]]).half(), torch.tensor([[0, 1], [2, 2]])
    assert layer(x, index, *[torch.zeros(2, 1).half()] * (name == "GINEConv"))[2] == 4e4
