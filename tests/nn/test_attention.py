"""The corners of the attention layers: loops, edge features, pairs, dropout and float16."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import fuse
from tests.nn.layers import derivatives, inputs, make

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_dropout_keeps_the_mean():
    layer, (x, index) = make(fused, "GATConv", {"dropout": 0.4}), inputs("")
    many = layer(x.repeat(3000, 1), (index[:, None] + 8 * torch.arange(3000)[:, None]).flatten(1)).view(3000, 8, 3)
    assert many.std(0).min() > 0
    assert_close(many.mean(0), layer.eval()(x, index), atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("fill", ["mean", "add", 0.5])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_features_of_a_replaced_loop_do_not_matter(name, fill, value):
    theirs, (x, index, attr) = make(pyg, name, {"edge_dim": 4, "fill_value": fill}), inputs("attr")
    attr = attr.detach().masked_fill((index[0] == index[1])[:, None], value).requires_grad_()
    assert_close(*(derivatives(layer, x, index, attr) for layer in (fuse(copy.deepcopy(theirs)), theirs)))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_attention_in_float16(name):
    """The sum of the edges' features, and the scores of `TransformerConv`, do not fit that type."""
    layer, index = getattr(fused, name)(1, 1, edge_dim=1), torch.tensor([[0, 1], [2, 2]])
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.5)
    x, edge = torch.full((3, 1), 8.0), torch.full((2, 1), 4e4)
    expected = layer(x, index, edge).half()
    assert_close(layer.half()(x.half(), index, edge.half()), expected)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("sizes", [(2, 3), (3, 2)])
@pytest.mark.parametrize("fill", ["mean", "max"])
def test_loops_with_edge_features_between_sides_of_two_sizes(name, flow, sizes, fill):
    theirs = getattr(pyg, name)((1, 1), 2, edge_dim=1, fill_value=fill, add_self_loops=False)
    ours = getattr(fused, name)((1, 1), 2, edge_dim=1, fill_value=fill, flow=flow)
    ours.load_state_dict(theirs.state_dict())
    x, edges = tuple(torch.randn(size, 1) for size in sizes), (1 - torch.eye(*sizes)).nonzero().T
    index, attr = edges if flow == "source_to_target" else edges.flip(0), torch.randn(edges.shape[1], 1)
    loops = torch.stack([getattr(attr[index[1] == node], fill)() for node in range(2)])[:, None]
    looped = torch.cat([edges, torch.arange(2).expand(2, 2)], 1)
    expected, (_, weights) = theirs(x, looped, torch.cat([attr, loops]), return_attention_weights=True)
    assert_close(ours(x, index, attr), expected)
    out, (_, got) = ours(x, index, attr, return_attention_weights=True)
    assert_close((out, got), (expected, weights))
    assert ours.fill_value == fill


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_gat_with_a_size_and_no_features_of_the_receivers(flow):
    theirs, ours = pyg.GATConv((1, 1), 2), fused.GATConv((1, 1), 2, flow=flow)
    ours.load_state_dict(theirs.state_dict())
    x, index = (torch.randn(2, 1), None), torch.tensor([[0, 1, 1], [2, 2, 0]])
    got = ours(x, index if flow == "source_to_target" else index.flip(0), size=(2, 3))
    assert_close(got, theirs(x, index, size=(2, 3)))
