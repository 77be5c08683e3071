"""`segment_attention` on every back end, against torch's attention on each segment."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tdgraph.ops import attention, segment_attention
from tests.ops.test_aggregate import derivatives

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
OFFSETS = [1, 2, 2, 39, 44]


def loop(q, k, v, ptr, scale=None):
    parts = [
        F.scaled_dot_product_attention(*(tensor[start:stop].transpose(0, 1) for tensor in (q, k, v)), scale=scale)
        for start, stop in zip(ptr.tolist(), ptr.tolist()[1:])
    ]
    return F.pad(torch.cat(parts, 1).transpose(0, 1), (0, 0, 0, 0, int(ptr[0]), len(q) - int(ptr[-1])))


def inputs(device, dtype=torch.float64, widths=(5, 5, 18)):
    tensors = [
        torch.randn(2, 45, width, device=device, dtype=dtype).transpose(0, 1).requires_grad_() for width in widths
    ]
    return tensors, torch.tensor(OFFSETS, device=device)


def first_derivatives(out, tensors):
    return out, torch.autograd.grad(out.sin().sum(), tensors)


def test_values_and_derivatives(device):
    tensors, ptr = inputs(device)
    expected = derivatives(lambda *qkv: loop(*qkv, ptr, -0.7), *tensors)
    assert_close(first_derivatives(segment_attention(*tensors, ptr.int(), scale=-0.7), tensors), expected[:2])
    ptr = ptr[:3] * 3
    assert_close(*(derivatives(lambda *qkv, f=f: f(*qkv, ptr), *tensors) for f in (segment_attention, loop)))


def test_dropout_is_the_formula_s(device):
    tensors, ptr = inputs(device, torch.float32)
    given = ptr, torch.tensor(2**31 - 5, device=device), 0.3, 0.5
    results = (first_derivatives(f(*tensors, *given), tensors) for f in (attention.attention_op, attention._formula))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_dropout_draws_each_weight_apart():
    q, v = torch.zeros(64, 8, 1), torch.eye(64)[:, None].expand(64, 8, 64)
    masks = torch.stack([segment_attention(q, q, v, torch.tensor([0, 64]), 0.25) for _ in range(4)]) * 48
    assert masks.round().unique().tolist() == [0, 1] and abs(masks.mean() - 0.75) < 0.01
    for dim in range(4):
        assert abs((masks * masks.roll(1, dim)).mean() - 0.75**2) < 0.01
    assert not segment_attention(q, q, v, torch.tensor([0, 64]), 1.0).any()


def test_a_nan_stays_in_its_segment(device):
    tensors, ptr = inputs(device, torch.float32)
    for tensor in tensors:
        tensor.data[[0, 40, 44]] = math.nan
    out, grads = first_derivatives(segment_attention(*tensors, ptr), tensors)
    assert out[39:44].isnan().all() and all(tensor[1:39].isfinite().all() for tensor in (out, *grads))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_compiled_under_autocast_and_empty(backend, monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", backend)
    tensors, ptr = inputs("cpu", torch.float32)
    torch.compiler.reset()
    compiled, expected = torch.compile(segment_attention, fullgraph=True, backend="aot_eager"), loop(*tensors, ptr)
    assert_close(first_derivatives(compiled(*tensors, ptr), tensors), first_derivatives(expected, tensors))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(segment_attention(*tensors, ptr), expected.bfloat16(), atol=0.05, rtol=0)
    assert segment_attention(*(tensor[:0] for tensor in tensors), ptr * 0).shape == (0, 2, 18)
    assert not segment_attention(*tensors, ptr[:1]).any()


def test_bad_input():
    (q, k, v), ptr = inputs("cpu")
    for given, error in [
        ((q, k[1:], v, ptr), "rows, heads, width"),
        ((q, k, v, ptr, 1.5), "between 0 and 1"),
        ((q, k, v, ptr + 2), "ptr"),
        ((q, k, v, ptr.flip(0)), "ptr"),
    ]:
        with pytest.raises(ValueError, match=error):
            segment_attention(*given)


def test_bad_offsets_and_scores_of_minus_infinity(device):
    (q, k, v), ptr = inputs(device)
    k.data[2:20, :, 0] = -math.inf
    assert_close(segment_attention(q.abs(), k, v, ptr), loop(q.abs(), k, v, ptr))
    if device == "cpu":
        with pytest.raises(ValueError, match="outside the 45 rows"):
            segment_attention(q, k, v, ptr + 2)
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.func.grad(lambda q: segment_attention(q, k, v, ptr + 2).sum())(q)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_backward_pass_under_a_dispatch_mode(device, dropout):
    inputs = [torch.randn(7, 2, width, device=device, requires_grad=True) for width in (4, 4, 3)]
    out = segment_attention(*inputs, torch.tensor([1, 4, 4, 6], device=device), dropout).square().sum()
    expected = torch.autograd.grad(out, inputs, create_graph=True)  # by autograd, through the formula
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.autograd.grad(out, inputs), expected)
