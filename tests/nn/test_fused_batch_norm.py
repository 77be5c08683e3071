"""What `fuse` makes of batch norm, beside torch's own."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from tdgraph import GraphBatch, kernels
from tdgraph.nn import batch_norm, fuse, ignore_padding

EDGES = torch.tensor([[0, 1, 2, 3, 7, 5], [1, 2, 3, 4, 0, 8]])


def block(**options):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, **options), nn.ReLU(), nn.Linear(6, 2))


def twins(model):
    for parameter in model.double().parameters():
        nn.init.normal_(parameter)
    return model, fuse(copy.deepcopy(model))


def rows(*shape):
    return torch.randn(*shape or (9, 4), dtype=torch.float64)


def trained(model, x, *rest):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    out = model(x, *rest)
    return out, torch.autograd.grad(out.sin().sum(), [x, *model.parameters()], allow_unused=True), model.state_dict()


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(batch_norm, "LEAST_VALUES", 1)


@pytest.fixture
def relus(monkeypatch):
    """Gives the argument `relu` of each call of the kernel so far."""
    kernel = kernels.load("numba", "batch_norm")
    spy = mock.Mock(wraps=kernel.forward)
    monkeypatch.setattr(kernel, "forward", spy)
    return lambda: [call.args[-1] for call in spy.call_args_list]


MODELS = {
    "alone": (lambda: nn.BatchNorm1d(4, momentum=0.4, eps=0.1), [False]),
    "wrapper": (lambda: pyg.BatchNorm(4), [False]),
    "block": (block, [True]),
    "bare": (lambda: block(affine=False, track_running_stats=False), [True]),
    "cumulative": (lambda: block(momentum=None), []),
    "eval": (lambda: block().eval(), []),
    "in place": (
        lambda: nn.Sequential(pyg.BatchNorm(4), nn.ReLU(True), nn.BatchNorm1d(4), nn.ELU(1, True)),
        [True, False],
    ),
    "MLP": (lambda: pyg.MLP([4, 6, 6, 2], dropout=0.3), [True, True]),
    "MLP, ReLU first": (lambda: pyg.MLP([4, 6, 2], act_first=True), [False]),
    "MLP, tanh": (lambda: pyg.MLP([4, 6, 2], act="tanh"), [False]),
    "GIN": (lambda: pyg.GIN(4, 6, 2, norm="batch_norm", jk="cat"), [True] * 4),
    "GCN": (lambda: pyg.GCN(4, 6, 3, 2, norm="batch_norm"), [True] * 2),
    "GraphSAGE": (lambda: pyg.GraphSAGE(4, 6, 2, norm="batch_norm"), [True]),
    "GAT": (lambda: pyg.GAT(4, 6, 2, norm="batch_norm"), [True]),
}


@pytest.mark.parametrize("name", MODELS)
def test_equal_to_torch(name, relus):
    make, calls = MODELS[name]
    plain, fused = twins(make())
    for _ in range(2):
        given = (rows(), EDGES) if name.startswith("G") else (rows(),)
        torch.testing.assert_close(trained(fused, *given), trained(plain, *given))
    assert relus() == calls * 2 and repr(fused) == repr(plain)
    assert all(isinstance(ours, type(theirs)) for ours, theirs in zip(fused.modules(), plain.modules()))


def test_a_small_input_is_left_to_torch(monkeypatch, relus):
    monkeypatch.setattr(batch_norm, "LEAST_VALUES", 10 * 6)
    fused = twins(block())[1]
    assert fused(rows(9, 4)).shape == (9, 2) and not relus()
    assert fused(rows(10, 4)).shape == (10, 2) and relus() == [True]


def test_every_back_end(device):
    plain, fused = twins(block().to(device))
    x = rows().to(device)
    torch.testing.assert_close(trained(fused, x), trained(plain, x))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("place", [1, 2, None])
def test_hooks_see_what_they_would(kind, place, relus):
    def seen_by_hook(model):
        seen, owner = [], nn.modules.module if place is None else model[place]
        register = getattr(owner, f"register_{'module_' * (place is None)}{kind}_hook")
        with register(lambda module, *values: seen.append(values)):
            trained(model, x)
        return seen

    x, (plain, fused) = rows(), twins(block())
    with mock.patch.object(nn.modules.module, "_global_is_full_backward_hook", None):  # which torch never resets
        torch.testing.assert_close(seen_by_hook(fused), seen_by_hook(plain))
    assert relus() == [False]


def test_changes_after_fusing():
    plain, fused = twins(nn.Sequential(block(), pyg.MLP([2, 5, 3]), pyg.MLP([3, 5, 3])))
    for model in (plain, fused):
        model[0][2].forward, model[1].act = torch.sin, nn.Tanh()
        model[2].norms[0].eval()
    x = rows()
    torch.testing.assert_close(trained(fused, x), trained(plain, x))


def test_modes_and_padding_see_an_ordinary_call(relus):
    class Log(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x, (plain, fused) = [], rows(), twins(block())
    with Log():
        fused(x)
    assert F.batch_norm in seen and F.relu in seen
    batch = GraphBatch.from_pyg([Data(x=x)]).pad_to(nodes=12)
    with ignore_padding(batch):
        out = fused(batch.x)
    torch.testing.assert_close(out[:9], plain(x))
    assert not relus()


@pytest.mark.parametrize("x", [rows(1, 4), rows(5, 3), rows(4), rows(5, 4).float()], ids=["one", "width", "1D", "type"])
def test_errors_are_torch_s(x):
    plain, fused = twins(nn.BatchNorm1d(4))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        plain(x)
    with pytest.raises(expected.type) as got:
        fused(x)
    assert str(got.value) == str(expected.value)


def test_three_dimensions_and_autocast():
    plain, fused = twins(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    x = rows(5, 4, 3)
    torch.testing.assert_close(trained(fused, x), trained(plain, x))
    (plain, fused), x = (model.float() for model in twins(block())), rows().float()
    with torch.autocast("cpu"):
        assert torch.equal(fused(x), plain(x))


def test_other_derivatives():
    (plain, fused), x = twins(block(track_running_stats=False)), rows().requires_grad_()
    assert torch.autograd.gradcheck(fused, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, x)
    torch.testing.assert_close(torch.func.jacrev(fused)(x), torch.func.jacrev(plain)(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: pickle.loads(pickle.dumps(model)),
        nn.SyncBatchNorm.convert_sync_batchnorm,
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda model: torch.jit.trace(model, torch.eye(4).double(), check_trace=False),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["pickle", "sync", "fx", "script", "trace", "compile"],
)
@pytest.mark.parametrize("make", [block, lambda: nn.Sequential(pyg.MLP([4, 6, 2]))], ids=["Sequential", "MLP"])
def test_conversions(convert, make):
    plain, fused = map(convert, twins(make()))
    x = rows()
    torch.testing.assert_close(trained(fused, x), trained(plain, x))
    assert [type(module).__name__ for module in fused.modules()] == [
        type(module).__name__ for module in plain.modules()
    ]


def test_to_hetero():
    def hetero(model):
        torch.manual_seed(0)
        model = pyg.to_hetero(model, (["a"], [("a", "to", "a")]))
        return model({"a": x}, {("a", "to", "a"): EDGES})

    x = rows()
    torch.testing.assert_close(*map(hetero, twins(pyg.GraphSAGE(4, 6, 2, norm="batch_norm"))))
