"""`aggregate` on every back end, against a plain loop over the nodes."""

import math

import pytest
import torch
from torch.testing import assert_close

from tdgraph.ops import aggregate, derived, messages
from tests.graphs import random_edges
from tests.ops.test_segment_ops import LOOP

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REDUCTIONS = ("sum", "mean", "max", "min")


def loop(x, index, reduce, weight, size):
    values = x[index[0]] if weight is None else x[index[0]] * weight.view(-1, *[1] * (x.dim() - 1))
    parts = [values[index[1] == node] for node in range(size)]
    return torch.stack([LOOP[reduce](part) if len(part) else part.sum(0) for part in parts])


def derivatives(function, *inputs):
    out = function(*inputs)
    first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return out, first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("trailing", "is_weighted"), [((), False), ((2, 5), True)])
def test_values_and_derivatives(device, reduce, trailing, is_weighted):
    """With a hub that is cut into pieces, duplicates, ties, and a node without edges."""
    index = torch.cat([random_edges(20, 6, 4), random_edges(600, 6, 1)], 1)[:, torch.randperm(620)].to(device)
    inputs = [torch.randn(6, *trailing).round() / 64, *[torch.randn(620).round()] * is_weighted]
    inputs = [tensor.to(device, torch.float64).requires_grad_() for tensor in inputs]
    assert_close(
        *(derivatives(lambda x, weight=None, f=f: f(x, index, reduce, weight, 5), *inputs) for f in (aggregate, loop))
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_types_and_values_that_are_not_finite(device, reduce):
    x, index = torch.randn(70, 6, device=device).T, random_edges(30, 6).to(device)
    x[0, 0], x[1, 1], x[2, 2] = math.nan, math.inf, -math.inf
    for dtype in (torch.float32, torch.bfloat16):
        got = aggregate(x.to(dtype).requires_grad_(), index.int(), reduce)
        assert_close(got, loop(x.to(dtype).float(), index, reduce, None, 6).to(dtype), equal_nan=True)
    counts = torch.arange(6, device=device)
    assert aggregate(counts, index, reduce).tolist() == pytest.approx(
        loop(counts.double(), index, reduce, None, 6).tolist()
    )
    assert aggregate(x, index[:, :0], reduce, size=2).tolist() == [[0] * 70] * 2


@pytest.mark.parametrize("edge", [(3, 0), (0, 3), (-1, 0), (0, -1)])
def test_an_edge_outside_the_nodes(device, edge, request):
    if "torch" in request.node.name:
        pytest.skip("torch's own operations have their own errors")
    with pytest.raises(IndexError, match="at edge 1"):
        for _ in range(2):  # on a GPU, the error comes at the next call
            aggregate(torch.ones(3, 2, device=device), torch.tensor([(0, 1), edge], device=device).T).cpu()


def test_bad_arguments():
    x, index = torch.ones(3, 2), random_edges(4, 3)
    for message, arguments in [
        ("'median'", (x, index, "median")),
        ("edge_index must be", (x, index.T)),
        ("there are 4 edges", (x, index, "sum", torch.ones(3))),
        ("is on meta", (x.to("meta"), index)),
        ("size must not", (x, index, "sum", None, -1)),
    ]:
        with pytest.raises(ValueError, match=message):
            aggregate(*arguments)


def test_what_is_kept_for_an_index(device):
    x, index = torch.eye(3, device=device), torch.tensor([[0, 1], [2, 2]], device=device)
    assert aggregate(x, index, "mean")[2].tolist() == [0.5, 0.5, 0]
    index[1, 0] = 0
    assert aggregate(x, index, "mean")[2].tolist() == [0, 1, 0]
    index.data = index.flip(0)
    assert aggregate(x, index, "mean")[1].tolist() == [0, 0, 1]
    key = id(index)
    assert key in derived._of_tensors
    del index
    assert key not in derived._of_tensors


def test_no_messages_are_kept():
    x, weight, saved = torch.randn(9, 16, requires_grad=True), torch.rand(500, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        for reduce in REDUCTIONS:
            aggregate(x, random_edges(500, 9), reduce, weight)
    assert max(saved) == 1000


def test_as_operators():
    x, weight, index = torch.randn(5, 4, requires_grad=True), torch.rand(9, 2, requires_grad=True), random_edges(9, 5)
    gate = x.detach(), None, None, 1, 0, 0.5
    for operator, arguments in (
        (messages.gspmm_op, (x, weight, index, 0, 1, 5, "sum")),
        (messages.gsddmm_op, (x, x * 2, index, 0, 1, 2)),
    ):
        assert set(
            torch.library.opcheck(operator, (*arguments, *gate), test_utils=("test_schema", "test_faketensor")).values()
        ) == {"SUCCESS"}
    want = torch.autograd.functional.jacobian(lambda x: loop(x, index, "max", None, 5), x)
    assert_close(torch.func.jacrev(aggregate)(x, index, "max"), want)
    assert_close(torch.autograd.functional.jacobian(lambda x: aggregate(x, index, "max"), x, vectorize=True), want)


@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 200), (torch.int8, -100), (torch.int32, 2**30)])
def test_integers_do_not_wrap_around(dtype, value):
    x, index = torch.full((2,), value, dtype=dtype), torch.tensor([[0, 1], [0, 0]])
    assert aggregate(x, index, "mean").tolist() == [value, 0]
    assert aggregate(x, index).tolist() == [2 * value, 0]
    assert aggregate(x, index, "max", torch.full((2,), 2, dtype=dtype)).tolist() == [2 * value, 0]
    assert aggregate(x, index, "min").dtype is dtype


def test_booleans_are_counted():
    x, index = torch.tensor([True, True, False, False]), torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]])
    assert [aggregate(x, index, reduce, size=1).item() for reduce in ("sum", "mean", "max")] == [2, 0.5, True]
