"""Values and derivatives on every back end, against a plain loop over the segments."""

import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tdgraph.ops import segment_broadcast, segment_reduce, segment_softmax

LOOP = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "var": lambda x: x.var(0, correction=0),
    "std": lambda x: x.std(0, correction=0),
    "logsumexp": lambda x: x.logsumexp(0),
}
ALL = tuple(LOOP)
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Triton's interpreter computes in NumPy, which warns of the infinities in lanes that are masked off.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def offsets(lengths, device="cpu", start=0):
    return torch.tensor([start, *lengths], device=device).cumsum(0)


def loop_reduce(x, ptr, name):
    parts = [x[a:b] for a, b in itertools.pairwise(ptr.tolist())]
    return torch.stack([LOOP[name](part) if len(part) else part.sum(0) for part in parts])


def loop_softmax(x, ptr):
    bounds = ptr.tolist()
    parts = [x[a:b].softmax(0) for a, b in itertools.pairwise(bounds)]
    return torch.cat([torch.zeros_like(x[: bounds[0]]), *parts, torch.zeros_like(x[bounds[-1] :])])


def compare(ours, loop, x):
    """Results and gradients agree with `loop` in float64."""
    x, exact = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    got, want, tolerance = ours(x), loop(exact), TOLERANCE[x.dtype]
    grads = [torch.randn_like(result) for result in got]
    for result, expected in zip(got, want, strict=True):
        assert result.dtype == x.dtype
        assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)
    torch.autograd.backward(got, grads)
    torch.autograd.backward(want, [grad.double() for grad in grads])
    assert_close(x.grad.double(), exact.grad, rtol=tolerance, atol=tolerance * len(got))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("trailing", [(), (3,), (2, 10)])
def test_each_reduction(device, name, trailing):
    ptr = offsets([0, 5, 1, 0, 37, 2, 0], device)
    x = torch.randn(45, *trailing, device=device)
    compare(lambda x: [segment_reduce(x, ptr, name)], lambda x: [loop_reduce(x, ptr, name)], x)


@pytest.mark.parametrize(
    ("width", "before", "lengths", "after"),
    [
        (1, 301, [3, 2048, 0, 2049, 4500, 2], 530),
        (2, 301, [255, 256, 257, 1, 2100], 530),
        (7, 301, [700, 3], 530),
        (8, 5, [2049, 5], 5),
        (70, 255, [256, 0, 260, 3], 5),
    ],
)
def test_long_segments_and_rows_outside(device, width, before, lengths, after):
    ptr = offsets(lengths, device, start=before)
    x = torch.randn(before + sum(lengths) + after, width, device=device).round(decimals=1)  # with ties
    compare(lambda x: segment_reduce(x, ptr, ALL), lambda x: [loop_reduce(x, ptr, name) for name in ALL], x)
    compare(lambda x: [segment_softmax(x, ptr)], lambda x: [loop_softmax(x, ptr)], x)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *((dtype, width) for dtype in (torch.float64, torch.float32) for width in (1, 3, 16)),
        *((torch.float16, 1), (torch.float16, 16), (torch.bfloat16, 3)),  # these two are read alike
    ],
)
def test_types_strides_and_int32_offsets(device, dtype, width):
    ptr = offsets([4, 0, 9, 30], device).int().repeat_interleave(2)[::2]
    x = torch.randn(2 * width, 43, device=device).to(dtype)[::2].t()
    compare(lambda x: segment_reduce(x, ptr, ALL), lambda x: [loop_reduce(x, ptr, name) for name in ALL], x)
    compare(lambda x: [segment_softmax(x, ptr)], lambda x: [loop_softmax(x, ptr)], x)
    compare(lambda x: [segment_broadcast(x, ptr)], lambda x: [x.repeat_interleave(ptr.diff(), 0)], x[:4])


@pytest.mark.parametrize("length", [3, 2600])
@pytest.mark.parametrize("width", [1, 8])
def test_nan_and_infinities_propagate(device, length, width):
    x = torch.randn(6, length, width, device=device)
    x[0, 0], x[1, -1], x[2, 1], x[3, 1], x[4] = math.nan, math.nan, math.inf, -math.inf, -math.inf
    x, ptr = x.flatten(0, 1), offsets([length] * 6, device)
    for name, result in zip(ALL, segment_reduce(x, ptr, ALL)):
        assert_close(result, loop_reduce(x, ptr, name), equal_nan=True, rtol=1e-4, atol=1e-3, msg=name)
    result = segment_softmax(x, ptr).view(6, length, width)
    assert result.isnan().any(1).all(1).tolist() == [True, True, True, False, True, False]
    assert_close(result[3], x.view(6, length, width)[3].softmax(0))


@pytest.mark.parametrize("width", [1, 9])
def test_products(device, width):
    """With no, one, two and three zeros, an empty segment, and one that is cut into pieces."""
    ptr = offsets([4, 3, 3, 3, 0, 2100 if width == 1 else 5], device, start=1)
    x = (1 + torch.randn(int(ptr[-1]) + 1, width, device=device) / 50) * (
        torch.rand(1, width, device=device) - 2
    ).sign()
    x[[5, 8, 9, 11, 12, 13]] = 0

    def loop(x):
        return torch.stack([x[a:b].prod(0) for a, b in itertools.pairwise(ptr.tolist())])

    compare(lambda x: [segment_reduce(x, ptr, "prod")], lambda x: [loop(x)], x)
    assert segment_reduce(
        torch.tensor([3**20, 3**19, 0], device=device), offsets([2, 1, 0], device), "prod"
    ).tolist() == [3**39, 0, 1]


def test_second_derivatives_of_products():
    x = torch.tensor([2.0, -3, 5, 0, 4, 7, 0, 0, 6, 0, 0, 0], dtype=torch.float64)
    hessian = torch.autograd.functional.hessian
    ours = hessian(lambda x: segment_reduce(x, offsets([3] * 4), "prod").sum(), x)
    assert_close(ours, hessian(lambda x: (x[::3] * x[1::3] * x[2::3]).sum(), x))


def test_ties_share_the_gradient(device):
    x = torch.tensor([0.0, 0, -1, -math.inf, -math.inf, 1, math.nan], device=device, requires_grad=True)
    segment_reduce(x, offsets([3, 2, 2], device), "max").sum().backward()
    assert x.grad.tolist() == [0.5, 0.5, 0, 0.5, 0.5, 0, 1]


def test_an_unused_result_adds_no_gradient(device):
    x = torch.tensor([1.0, math.inf], device=device, requires_grad=True)
    segment_reduce(x, offsets([2], device), ("var", "min"))[1].sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_half_types_accumulate_in_float32(device):
    x = torch.full((1000,), 100.0, dtype=torch.float16, device=device)
    assert segment_reduce(x, offsets([1000], device), "mean").item() == 100
    x = torch.full((5000,), 3.0, dtype=torch.bfloat16, device=device)
    assert segment_reduce(x, offsets([5000], device), "sum").item() == 14976


def test_variance_far_from_zero(device):
    x, ptr = torch.randn(3020, 2, device=device) + 1e6, offsets([20, 3000], device)
    compare(lambda x: [segment_reduce(x, ptr, "var")], lambda x: [loop_reduce(x, ptr, "var")], x)


def test_integers_are_exact(device):
    ptr = offsets([2, 0, 1], device)
    x = torch.tensor([2**60 + 1, 2**60, -7], device=device)
    total, top, bottom = segment_reduce(x, ptr, ("sum", "max", "min"))
    assert total.tolist() == [2**61 + 1, 0, -7]
    assert (top.tolist(), bottom.tolist()) == ([2**60 + 1, 0, -7], [2**60, 0, -7])
    assert segment_broadcast(x, ptr).tolist() == [2**60 + 1, 2**60 + 1, -7]
    small = torch.tensor([100, 101, 3], dtype=torch.int8, device=device)
    total, top, mean = segment_reduce(small, ptr, ("sum", "max", "mean"))
    assert (total.tolist(), top.dtype, mean.tolist()) == ([201, 0, 3], torch.int8, [100.5, 0, 3])
    assert segment_reduce(small > 100, ptr, "max").tolist() == [True, False, False]


@pytest.mark.parametrize(("rows", "lengths", "width"), [(0, [], 2), (0, [0, 0], 2), (3, [], 2), (3, [3], 0)])
def test_nothing_to_reduce(device, rows, lengths, width):
    x, ptr = torch.randn(rows, width, device=device, requires_grad=True), offsets(lengths, device)
    results = segment_reduce(x, ptr, ALL)
    assert all(result.shape == (len(lengths), width) and not result.any() for result in results)
    (sum(result.sum() for result in results) + segment_softmax(x, ptr).sum()).backward()
    assert x.grad.shape == x.shape and not x.grad.any()


@pytest.mark.parametrize("name", [*ALL, "softmax", "broadcast"])
def test_second_derivatives(device, name, request):
    if name in ("min", "var") and "triton" in request.node.name:
        pytest.skip("slow in the interpreter, and their formulas are those of max and std")
    ptr = offsets([2, 0, 3], device, start=1)
    x = torch.randn(3 if name == "broadcast" else 7, 2, dtype=torch.float64, device=device)
    function = {"softmax": segment_softmax, "broadcast": segment_broadcast}.get(name)
    run = (lambda x: function(x, ptr)) if function else (lambda x: segment_reduce(x, ptr, name))
    assert torch.autograd.gradgradcheck(lambda x: run(x).square(), x.requires_grad_(), fast_mode=True)
    plain, graphed = (torch.autograd.grad(run(x).square().sum(), x, create_graph=flag) for flag in (False, True))
    assert_close(plain, graphed)


def test_results_and_inputs_may_be_written_in_place(device):
    x, ptr = torch.randn(5, 2, device=device, requires_grad=True), offsets([2, 3], device)
    hidden = x * 1
    total = segment_reduce(hidden, ptr, "sum")
    hidden.zero_()
    (total.mul_(2).sum() + segment_reduce(x, ptr, "max").mul_(3).sum()).backward()
    assert x.grad.sum() == 2 * 10 + 3 * 4


@pytest.mark.parametrize("name", ["sum", "max", "std"])
def test_torch_func_and_batched_gradients(name):
    x, ptr = torch.randn(5, 2, dtype=torch.float64), offsets([2, 0, 3])
    want = torch.autograd.functional.jacobian(lambda x: loop_reduce(x, ptr, name), x)
    assert_close(torch.func.jacrev(segment_reduce)(x, ptr, name), want)
    assert_close(torch.func.jacfwd(segment_reduce)(x, ptr, name), want)
    assert_close(torch.autograd.functional.jacobian(lambda x: segment_reduce(x, ptr, name), x, vectorize=True), want)


def test_autocast_and_inference_mode(device):
    x, ptr = torch.randn(5, 2, device=device), offsets([2, 3], device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert_close(segment_reduce(x, ptr, "mean"), loop_reduce(x, ptr, "mean"))
        assert segment_softmax(x @ x.t(), ptr).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("ptr", "message"),
    [([0, 3, 2, 4], r"ptr\[2\] = 2 is less than"), ([0, 5], "outside the 4 rows"), ([-1, 4], r"ptr\[0\] = -1")],
)
def test_bad_offsets_raise_on_the_cpu(device, ptr, message):
    if device != "cpu":
        pytest.skip("a GPU clamps them")
    ptr = torch.tensor(ptr)
    for run in (segment_reduce, segment_softmax, lambda x, ptr: segment_broadcast(x[: len(ptr) - 1], ptr, 4)):
        with pytest.raises(ValueError, match=message):
            run(torch.ones(4, 2), ptr)


def test_bad_arguments():
    x, ptr = torch.ones(4), offsets([4])
    for error, message, call in [
        (ValueError, "'median'", lambda: segment_reduce(x, ptr, "median")),
        (ValueError, "one or more", lambda: segment_reduce(x, ptr, ())),
        (TypeError, "int32 or int64", lambda: segment_reduce(x, ptr.float())),
        (TypeError, "tensors", lambda: segment_reduce(x, [0, 4])),
        (TypeError, "complex64", lambda: segment_reduce(x.cfloat(), ptr)),
        (ValueError, "shape", lambda: segment_reduce(x, ptr[:0])),
        (ValueError, "scalar", lambda: segment_reduce(x[0], ptr)),
        (ValueError, "meta", lambda: segment_reduce(x.to("meta"), ptr)),
        (TypeError, "floating", lambda: segment_softmax(x.long(), ptr)),
        (ValueError, "4 rows.*1 segments", lambda: segment_broadcast(x, ptr)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_forced_back_end_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, where, message in [("triton", "cpu", "CUDA"), ("numba", "meta", "CPU"), ("fast", "cpu", "one of")]:
        monkeypatch.setenv("TDGRAPH_BACKEND", name)
        with pytest.raises((RuntimeError, ValueError), match=message):
            segment_reduce(torch.ones(2, device=where), offsets([2], where))


@pytest.mark.parametrize("width", [1, 3, 40, 130])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_reduction_equals_the_same_among_several(width, dtype):
    """On the CPU these take different kernels."""
    lengths = torch.cat([torch.randint(70, (20,)), torch.tensor([0, 32, 33, 290, 1, 2])])
    ptr, rows = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) + 2, int(lengths.sum()) + 5
    x = torch.randint(-9, 9, (rows, width)).to(dtype)
    x[40, 0], x[90, -1], x[200, 0] = torch.nan, torch.inf, -torch.inf
    slopes = torch.randn(len(lengths), width, dtype=dtype)
    for name in ("sum", "mean", "max", "min"):
        alone, among = segment_reduce(x.requires_grad_(), ptr, name), segment_reduce(x, ptr, (name, "var"))[0]
        torch.testing.assert_close(alone, among, equal_nan=True)
        torch.testing.assert_close(*(torch.autograd.grad(out, x, slopes) for out in (alone, among)))
    alone, general = segment_softmax(x, ptr), segment_softmax(x, ptr.int())
    torch.testing.assert_close(alone, general, equal_nan=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, x, x.detach().cos()) for out in (alone, general)), equal_nan=True
    )


@pytest.mark.parametrize("name", [*ALL, "softmax", "broadcast"])
def test_a_gradient_of_zeros_without_memory(name, device):
    x, ptr = torch.randn(3, 2, device=device, requires_grad=True), offsets([2, 0, 1], device)
    others = {"softmax": segment_softmax, "broadcast": segment_broadcast}
    result = others[name](x, ptr) if name in others else segment_reduce(x, ptr, name)
    result.sgn().sum().backward()
    assert x.grad.tolist() == [[0, 0]] * 3


def test_integers_on_a_device_without_float64(monkeypatch):
    def run(x, ptr):
        return segment_reduce(x, ptr, ("mean", "var", "sum"))

    monkeypatch.setattr("tdgraph.ops.reduce._has_float64", lambda x: False)
    x, ptr = torch.tensor([2**40 + 3, -(2**40), 1, 4]), offsets([2, 0, 2])
    mean, var, total = run(x, ptr)
    assert (mean.tolist(), var[1:].tolist(), total.tolist()) == ([1.5, 0, 2.5], [0, 2.25], [3, 0, 5])
    values = [node.meta.get("val") for node in make_fx(run)(x, ptr).graph.nodes]
    assert {value.dtype for value in values if torch.is_tensor(value)} == {torch.int64, torch.float32, torch.bool}
