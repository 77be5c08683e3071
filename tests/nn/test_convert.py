"""`fuse` and `explain`, and the calls that take PyG's own path."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import explain, fuse
from tests.nn.layers import inputs, make

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_what_takes_pyg_s_path():
    class Doubled(fused.GraphConv):
        def message(self, x_j, edge_weight):
            return 2 * x_j

    class Child(fused.GraphConv):
        pass

    (x, index), plain = inputs(""), make(pyg, "GraphConv", {})
    layers = nn.ModuleDict({"child": Child(4, 3), "own": Doubled(4, 3), "hooked": fused.GraphConv(4, 3)}).double()
    for layer in layers.values():
        layer.load_state_dict(plain.state_dict())
    layers["hooked"].register_message_forward_hook(lambda layer, given, out: 2 * out)
    for name in ("own", "hooked"):
        assert_close(layers[name](x, index), plain((2 * x, x), index))
    with mock.patch.object(pyg.MessagePassing, "propagate", side_effect=AssertionError("not fused")):
        assert_close(layers["child"](x, EdgeIndex(index)), plain(x, index))
    adjacency = torch.sparse_coo_tensor(index.flip(0), torch.ones(index.shape[1]).double(), (8, 8)).coalesce()
    for arguments in ((x, adjacency), (x.expand(2, 8, 4), index)):
        assert_close(layers["child"](*arguments), plain(*arguments))
    assert len(make(fused, "GATConv", {})(x, index, return_attention_weights=True)) == 2
    layers.update({"std": fused.SAGEConv(4, 3, "std"), "other": pyg.TAGConv(4, 3), "plain": plain})
    layers["pool"] = fused.SAGEConv(4, 3, fused.Pool("sum"))
    assert explain(layers).splitlines() == [
        "child (Child): fused",
        "own (Doubled): not fused, since it has its own message()",
        "hooked (GraphConv): not fused, since it is being explained, or has hooks on its messages",
        "std (SAGEConv): not fused, since its aggregation is StdAggregation()",
        "other (TAGConv): not fused, since tdgraph has no such layer",
        "plain (GraphConv): not fused, since fuse() has not been called",
        "pool (SAGEConv): fused",
    ]


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "GATConv"])
def test_explanations(name):
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    theirs, (x, index) = make(pyg, name, {}), inputs("")
    ours, mask = fuse(copy.deepcopy(theirs)), torch.randn(index.shape[1]).double()
    for layer in (ours, theirs):
        set_masks(layer, mask, index)
    assert_close(ours(x, index), theirs(x, index))
    for layer in (ours, theirs):
        clear_masks(layer)
    with mock.patch.object(pyg.MessagePassing, "propagate", side_effect=AssertionError("not fused")):
        assert_close(ours(x, index), fuse(theirs)(x, index))
        assert "propagate" not in vars(theirs)
    with mock.patch.object(type(ours), "_message_graph", autospec=True, side_effect=type(ours)._message_graph) as route:
        ours(x, index)
    assert route.called


def test_within_containers():
    (x, other), index = inputs("pair")
    chain = pyg.Sequential(
        "x, e", [(pyg.GCNConv(-1, 4), "x, e -> x"), nn.Tanh(), (pyg.SAGEConv(4, 2), "x, e -> x")]
    ).double()
    typed = pyg.HeteroConv({("a", "to", "b"): pyg.GATConv((-1, -1), 2, add_self_loops=False)}).double()
    for model, arguments in ((chain, (x, index)), (typed, ({"a": x, "b": other}, {("a", "to", "b"): index}))):
        ours = fuse(copy.deepcopy(model)).double()  # PyG 2.6 copies a lazy weight as float32
        got = ours(*arguments)
        model.load_state_dict(ours.state_dict())
        assert_close(got, model(*arguments))
        assert "not fused" not in explain(ours)


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "GATConv"])
def test_a_propagate_of_the_instance(name):
    theirs, (x, index) = make(pyg, name, {}), inputs("")
    ours = fuse(copy.deepcopy(theirs))
    for layer in (ours, theirs):
        layer.propagate = lambda *args, plain=layer.propagate, **kwargs: 2 * plain(*args, **kwargs)
    assert_close(ours(x, index), theirs(x, index))
