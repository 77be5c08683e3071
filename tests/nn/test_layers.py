"""Each fused layer against PyG's, in float64: values, first and second derivatives, and `state_dict`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import fuse
from tdgraph.ops import aggregate
from tests.graphs import random_edges
from tests.nn.layers import BACK, check, inputs, make

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
GAT = [
    ({"heads": 2}, ""),
    ({"heads": 3, "concat": False, "residual": True, "bias": False, **BACK}, ""),
    ({"heads": 2, "edge_dim": 4, "negative_slope": 0.1}, "attr"),
    ({"edge_dim": 4, "fill_value": "add", **BACK}, "attr"),
    ({"edge_dim": 1, "fill_value": 0.5}, "weight"),
    ({"edge_dim": 4, "fill_value": torch.arange(4.0), "heads": 2}, "attr"),
    ({"edge_dim": 4, "add_self_loops": False}, "attr pair"),
    ({"heads": 2}, "pair"),
]
# Each layer with its options, and what it is given beside `x` and the edges.
CASES = [
    *(
        ("GINConv", *case)
        for case in [({}, ""), ({"train_eps": True, "aggr": "mean", **BACK}, ""), ({"aggr": "max"}, "pair")]
    ),
    *(
        ("GINEConv", *case)
        for case in [({}, "attr"), ({"edge_dim": 4, "aggr": "mean", **BACK}, "attr"), ({}, "attr pair")]
    ),
    *(
        ("SAGEConv", *case)
        for case in [({}, ""), ({"aggr": "min", "normalize": True}, "pair"), ({"project": True, **BACK}, "")]
    ),
    *(
        ("GraphConv", *case)
        for case in [({}, "weight"), ({"aggr": "mean"}, "weight pair"), ({"aggr": "max", **BACK}, "weight")]
    ),
    *(
        ("GCNConv", options, given)
        for given in ("", "weight")
        for options in ({}, {"improved": True, **BACK}, {"normalize": False}, {"cached": True})
    ),
    ("GCNConv", {"add_self_loops": False, "bias": False}, ""),
    *((name, *case) for name in ("GATConv", "GATv2Conv") for case in GAT),
    ("GATv2Conv", {"share_weights": True}, ""),
    *(
        ("TransformerConv", *case)
        for case in [
            ({"heads": 2}, "pair"),
            ({"edge_dim": 4, "beta": True, "concat": False, "heads": 3, **BACK}, "attr"),
        ]
    ),
]


@pytest.mark.parametrize(("name", "options", "given"), CASES, ids=str)
def test_each_option(name, options, given):
    theirs, arguments, expected = check(name, options, given)
    parameters = list(theirs.parameters())
    assert fuse(theirs) is theirs and type(theirs) is getattr(fused, name)
    assert all(one is other for one, other in zip(theirs.parameters(), parameters))
    assert_close(pickle.loads(pickle.dumps(theirs))(*arguments), expected[0])


@pytest.mark.parametrize("name", ["GINEConv", "GCNConv", "GATv2Conv", "TransformerConv"])
def test_each_back_end(device, name):
    options = {"GCNConv": {}, "GINEConv": {}}.get(name, {"edge_dim": 4, "heads": 2})
    check(name, options, "weight" if name == "GCNConv" else "attr", device)


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_compiled_and_with_no_shape_from_the_data(name):
    layer, (x, index) = make(fused, name, {}), inputs("")
    torch.compiler.reset()
    graphs = []

    def backend(graph, given):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, given)

    got, expected = torch.compile(layer, fullgraph=True, backend=backend)(x, index), layer(x, index)
    assert "tdgraph.scatter_messages" in graphs[0]
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), x)) for out in (got, expected)))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert layer(mode.from_tensor(x), mode.from_tensor(index)).shape == (8, 3)
    assert layer(x, index[:, :0]).shape == (8, 3) and layer(x[:0], index[:, :0]).shape == (0, 3)


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_autocast(name):
    theirs, (x, index) = make(pyg, name, {}).float(), inputs("")
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = fuse(copy.deepcopy(theirs))(x.float(), index), theirs(x.float(), index)
    assert_close(got, expected, atol=0.1, rtol=0.05)
    got.sum().backward()


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_a_pair_against_the_flow(name):
    options = {"add_self_loops": False} if "GAT" in name else {}
    theirs, (x, index) = make(pyg, name, options, "pair"), inputs("pair")
    ours = make(fused, name, options | BACK, "pair")
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, index.flip(0)), theirs(x, index))
    ours.register_message_forward_hook(lambda *_: None)
    assert_close(ours(x, index.flip(0)), theirs(x, index))


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_vectorized_jacobian(name):
    theirs, (x, index) = make(pyg, name, {}), inputs("")
    jacobians = (
        torch.autograd.functional.jacobian(lambda x, layer=layer: layer(x, index), x, vectorize=True)
        for layer in (fuse(copy.deepcopy(theirs)), theirs)
    )
    assert_close(*jacobians)


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "GATConv", "TransformerConv"])
@pytest.mark.parametrize(("heads", "width"), [(2, 16), (2, 32), (1, 19)])
def test_first_derivatives_on_threads(name, heads, width):
    """The kernels that only a plain backward pass takes. The number of threads changes no bit of a sum."""
    options = {"heads": heads} if name in ("GATConv", "TransformerConv") else {}
    theirs = (
        pyg.GINConv(nn.Identity(), 0.5) if name == "GINConv" else getattr(pyg, name)(width, width, **options)
    ).double()
    x, index = torch.randn(700, width).double().requires_grad_(), random_edges(20_000, 700)
    ours, before = fuse(copy.deepcopy(theirs)), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        results = [
            (out := layer(x, index), torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()]))
            for layer in (ours, theirs)
        ]
        threaded = aggregate(x, index)
        with pytest.raises(IndexError, match="holds 700 at edge"):
            ours(x, index + 1)
        torch.set_num_threads(1)
        assert aggregate(x, index).equal(threaded)
    finally:
        torch.set_num_threads(before)
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "options", "given", "written"),
    [
        ("GINEConv", {}, "attr", 2),
        ("GINEConv", {"aggr": "mean"}, "attr", 2),
        ("GraphConv", {}, "weight pair", 0),
        ("GCNConv", {}, "weight", 1),
        ("GCNConv", {}, "weight", 2),
        ("GATConv", {"edge_dim": 4}, "attr", 1),
        ("GATv2Conv", {"edge_dim": 4}, "attr", 2),
    ],
    ids=str,
)
def test_an_input_is_written_before_the_backward_pass(name, options, given, written):
    theirs, (x, index, edge) = make(pyg, name, options, given), inputs(given)
    senders = x[0] if "pair" in given else x

    def gradients(layer):
        arguments = [senders * 1, index.clone(), edge * 1]
        out = layer((arguments[0], x[1]) if "pair" in given else arguments[0], *arguments[1:])
        arguments[written].sub_(5)
        return torch.autograd.grad(out.square().sum(), [senders, edge])

    assert_close(gradients(fuse(copy.deepcopy(theirs))), gradients(theirs))


@pytest.mark.parametrize("channels", [-1, (-1, -1)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"residual": True, "edge_dim": -1}),
        ("GATv2Conv", {"residual": True, "edge_dim": -1}),
        ("TransformerConv", {"edge_dim": -1}),
        ("SAGEConv", {}),
        ("GraphConv", {}),
    ],
)
def test_lazy_weights_are_pyg_s_from_the_same_seed(name, options, channels):
    arguments, states = inputs("attr" if options else ""), []
    for library in (fused, pyg):
        torch.manual_seed(1)
        layer = getattr(library, name)(channels, 3, **options).double()
        layer(*arguments)
        states.append(layer.state_dict())
    assert_close(*states, rtol=0, atol=0)
