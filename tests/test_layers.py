"""The fused layers against PyG's, in float64: values, first and second derivatives, and `state_dict`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import tdgraph.nn as fused
from tdgraph.nn import explain, fuse
from tdgraph.ops import aggregate, derived
from tests.graphs import random_edges

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BACK = {"flow": "target_to_source"}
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
        ("GINConv", *each)
        for each in [({}, ""), ({"train_eps": True, "aggr": "mean", **BACK}, ""), ({"aggr": "max"}, "pair")]
    ),
    *(
        ("GINEConv", *each)
        for each in [({}, "attr"), ({"edge_dim": 4, "aggr": "mean", **BACK}, "attr"), ({}, "attr pair")]
    ),
    *(
        ("SAGEConv", *each)
        for each in [({}, ""), ({"aggr": "min", "normalize": True}, "pair"), ({"project": True, **BACK}, "")]
    ),
    *(
        ("GraphConv", *each)
        for each in [({}, "weight"), ({"aggr": "mean"}, "weight pair"), ({"aggr": "max", **BACK}, "weight")]
    ),
    *(
        ("GCNConv", options, given)
        for given in ("", "weight")
        for options in ({}, {"improved": True, **BACK}, {"normalize": False}, {"cached": True})
    ),
    ("GCNConv", {"add_self_loops": False, "bias": False}, ""),
    *((name, *each) for name in ("GATConv", "GATv2Conv") for each in GAT),
    ("GATv2Conv", {"share_weights": True}, ""),
    *(
        ("TransformerConv", *each)
        for each in [
            ({"heads": 2}, "pair"),
            ({"edge_dim": 4, "beta": True, "concat": False, "heads": 3, **BACK}, "attr"),
        ]
    ),
]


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
    return out, first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves, materialize_grads=True)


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
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), x)) for each in (got, expected)))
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
            lambda: [setattr(each, "improved", True) for each in (ours, theirs)],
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
        *(torch.autograd.grad(each(x, index, weight).sum(), x) for each in (fuse(copy.deepcopy(model)), model))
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


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_vectorized_jacobian(name):
    theirs, (x, index) = make(pyg, name, {}), inputs("")
    jacobians = (
        torch.autograd.functional.jacobian(lambda x, layer=layer: layer(x, index), x, vectorize=True)
        for layer in (fuse(copy.deepcopy(theirs)), theirs)
    )
    assert_close(*jacobians)


def test_dropout_keeps_the_mean():
    layer, (x, index) = make(fused, "GATConv", {"dropout": 0.4}), inputs("")
    many = layer(x.repeat(3000, 1), (index[:, None] + 8 * torch.arange(3000)[:, None]).flatten(1)).view(3000, 8, 3)
    assert many.std(0).min() > 0
    assert_close(many.mean(0), layer.eval()(x, index), atol=0.03, rtol=0)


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
    with mock.patch.object(type(ours), "_route", autospec=True, side_effect=type(ours)._route) as route:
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
            (out := each(x, index), torch.autograd.grad(out.sin().sum(), [x, *each.parameters()]))
            for each in (ours, theirs)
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
    "options", [{}, {"norm": "layer_norm", "attn_kwargs": {"bias": False}}, {"norm": None, "conv": None}], ids=str
)
def test_gps(options):
    theirs = pyg.GPSConv(4, **{"conv": pyg.GCNConv(4, 4), "heads": 2, **options}).double()
    ours, (x, index), batch = fuse(copy.deepcopy(theirs)), inputs(""), torch.tensor([0, 0, 0, 2, 3, 3, 3, 3])
    assert type(ours) is fused.GPSConv and "not fused" not in explain(ours)
    for given in (batch, None):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = derivatives(lambda *own, given=given: theirs(*own, given), x, index, owner=theirs)
        assert_close(derivatives(lambda *own, given=given: ours(*own, given), x, index, owner=ours), expected)
    assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(ValueError, match="sorted"):
        ours(x, index, batch.flip(0))
    if "norm" not in options:
        torch.compiler.reset()
        assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x, index, batch), theirs(x, index, batch))
        assert "PerformerAttention" in explain(fused.GPSConv(4, None, attn_type="performer"))


def test_gps_with_a_residual_in_place_hooks_and_export():
    theirs, (x, index) = pyg.GPSConv(4, None, heads=2).double().eval(), inputs("")
    theirs.attn.out_proj.register_forward_hook(lambda *given: 2 * given[2])
    ours, hidden = fuse(copy.deepcopy(theirs)), x * 1
    hidden += ours(hidden, index)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (hidden, x + theirs(x, index))))
    assert_close(torch.export.export(ours, (x.detach(), index)).module()(x, index), theirs(x, index))
    ours.attn.register_full_backward_hook(lambda *_: None)
    assert "has hooks" in explain(ours)


@pytest.mark.parametrize("name", ["GINConv", "GCNConv", "GATConv"])
def test_a_propagate_of_the_instance(name):
    theirs, (x, index) = make(pyg, name, {}), inputs("")
    ours = fuse(copy.deepcopy(theirs))
    for layer in (ours, theirs):
        layer.propagate = lambda *args, plain=layer.propagate, **kwargs: 2 * plain(*args, **kwargs)
    assert_close(ours(x, index), theirs(x, index))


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
    results = [each(distances) for each in (fuse(copy.deepcopy(theirs)), theirs)]
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), distances)) for each in results), atol=1e-6, rtol=1e-6)
    assert [bool(each[each > 0].min() < torch.finfo().tiny) for each in results] == [False, True]


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("fill", ["mean", "add", 0.5])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_features_of_a_replaced_loop_do_not_matter(name, fill, value):
    theirs, (x, index, attr) = make(pyg, name, {"edge_dim": 4, "fill_value": fill}), inputs("attr")
    attr = attr.detach().masked_fill((index[0] == index[1])[:, None], value).requires_grad_()
    assert_close(*(derivatives(layer, x, index, attr) for layer in (fuse(copy.deepcopy(theirs)), theirs)))


def test_an_infinite_feature_on_a_loop_of_gcn(device):
    theirs, index = pyg.GCNConv(1, 1).to(device), torch.tensor([[0, 0, 0, 2], [0, 0, 1, 2]], device=device)
    x = torch.tensor([[torch.inf], [1.0], [2.0]], device=device)
    assert_close(fuse(copy.deepcopy(theirs))(x, index), theirs(x, index))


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


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_attention_in_float16(name):
    """The sum of the edges' features, and the scores of `TransformerConv`, do not fit that type."""
    layer, index = getattr(fused, name)(1, 1, edge_dim=1), torch.tensor([[0, 1], [2, 2]])
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 0.5)
    x, edge = torch.full((3, 1), 8.0), torch.full((2, 1), 4e4)
    expected = layer(x, index, edge).half()
    assert_close(layer.half()(x.half(), index, edge.half()), expected)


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
