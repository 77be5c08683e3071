"""Fixed examples, which always run, and random calls beside torch-scatter, where it is installed."""

import inspect
import math
import random

import pytest
import torch

from tdgraph import scatter as ours

SRC, INDEX, PTR = torch.tensor([2.0, 5, 5, -1, 4]), torch.tensor([0, 0, 0, 2, 2]), torch.tensor([0, 3, 3, 5])


@pytest.mark.parametrize(
    ("reduce", "expected"), [("sum", [12, 0, 3]), ("mean", [4, 0, 1.5]), ("min", [2, 0, -1]), ("max", [5, 0, 4])]
)
def test_reductions(reduce, expected, device):
    src, index, ptr = (tensor.to(device) for tensor in (SRC, INDEX, PTR))
    assert ours.scatter(src.flip(0), index.flip(0), reduce=reduce).tolist() == expected
    assert ours.segment_coo(src, index, reduce=reduce).tolist() == expected
    assert ours.segment_csr(src, ptr, reduce=reduce).tolist() == expected
    assert ours.segment_csr(src.expand(2, -1), ptr.expand(2, -1), reduce=reduce).tolist() == [expected] * 2


def test_the_first_maximum_or_minimum_gets_the_gradient(device):
    src = SRC.to(device, copy=True).requires_grad_()
    values, args = ours.scatter_max(src, INDEX.to(device))
    assert args.tolist() == [1, 5, 4] and torch.autograd.grad(values.sum(), src)[0].tolist() == [0, 1, 0, 0, 1]


def test_out_and_the_rest():
    out = torch.tensor([7.0, 1, 0])
    assert ours.scatter_max(SRC, INDEX, out=out)[1].tolist() == [5, 5, 4] and out.tolist() == [7, 1, 4]
    assert ours.scatter_add(SRC, INDEX, out=out) is out and out.tolist() == [19, 1, 7]
    assert ours.segment_sum_csr(SRC, PTR, out) is out and out.tolist() == [12, 0, 3]
    assert ours.gather_csr(out, PTR).tolist() == ours.gather_coo(out, INDEX).tolist() == [12, 12, 12, 3, 3]
    assert ours.scatter_mul(SRC, INDEX).tolist() == [50, 1, -4]
    torch.testing.assert_close(ours.scatter_std(SRC, INDEX)[0], SRC[:3].std())
    torch.testing.assert_close(ours.scatter_logsumexp(SRC, INDEX)[:2], torch.tensor([SRC[:3].logsumexp(0), 0]))
    torch.testing.assert_close(ours.scatter_softmax(SRC, INDEX)[3:], SRC[3:].softmax(0))
    torch.testing.assert_close(ours.scatter_log_softmax(SRC, INDEX)[3:], SRC[3:].log_softmax(0))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_bad_input_raises(reduce):
    with pytest.raises((IndexError, RuntimeError)):
        ours.scatter(SRC, INDEX, dim_size=2, reduce=reduce)
    with pytest.raises(ValueError, match=r"ptr\[3\] = 6"):
        ours.segment_csr(SRC, torch.tensor([0, 3, 3, 6]), reduce=reduce)


@pytest.fixture
def theirs():
    return pytest.importorskip("torch_scatter")


def test_the_same_names_and_signatures(theirs):
    assert set(ours.__all__) == {name for name in theirs.__all__ if name.startswith(("scatter", "segment", "gather"))}
    for name in ours.__all__:
        first, second = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, theirs))
        assert [(parameter.name, parameter.default) for parameter in first] == [
            (parameter.name, parameter.default) for parameter in second
        ]


def random_call(name):
    shape = [random.randint(1, 5) for _ in range(random.randint(1, 3))]
    dim, size = random.randrange(len(shape)), random.randint(1, 4)
    composite = name.endswith(("std", "exp", "softmax"))
    dtype = torch.float64 if composite else random.choice([torch.float64, torch.float32, torch.int64])
    src = torch.randint(-3, 4, shape).to(dtype) if not composite else torch.randn(shape, dtype=dtype)
    result, options = [*shape[:dim], size, *shape[dim + 1 :]], {}
    if name.startswith("scatter"):
        index = torch.randint(size, random.choice([[shape[dim]], shape[: dim + 1], shape]))
        index = index.sort(min(dim, index.dim() - 1))[0] if random.random() < 0.5 else index
        options["dim"] = dim - random.choice([0, len(shape)])
        if name == "scatter_mul":
            src = src + (src == 0)  # at a zero, torch-scatter's gradient is wrong
    else:
        leading = random.choice([shape[:dim], [1] * dim]) if name.endswith("csr") else shape[:dim]  # as it allows
        index = torch.randint(size, [*leading, shape[dim]]).sort()[0]
        if name.endswith("csr"):
            index = torch.searchsorted(index, torch.arange(size + 1).expand(*leading, -1).contiguous())
    if name.startswith("gather"):
        src, result = torch.randint(9, result).to(dtype), shape
    parameters = inspect.signature(getattr(ours, name)).parameters
    if "out" in parameters and random.random() < 0.3:
        options["out"] = torch.randint(3, result).to(dtype)
        if name.endswith(("std", "exp")):  # torch-scatter loses any other entry of an empty group
            options["out"] = options["out"] * 0
        if name.endswith("coo"):  # torch-scatter starts the first group from the first row of `out`, whichever it is
            options["out"] = options["out"].narrow(dim, 0, 1).expand(result).contiguous()
    elif "dim_size" in parameters and random.random() < 0.5:
        options["dim_size"] = size + 1
    if "reduce" in parameters:
        options["reduce"] = random.choice(["sum", "add", "mean", "min", "max"])
    return src, index, options


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", ours.__all__)
def test_random_calls(name, backend, theirs, monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", backend)
    for _ in range(120):
        src, index, options = random_call(name)
        results = []
        for module in (ours, theirs):
            x = src.clone().requires_grad_(src.is_floating_point() and "out" not in options)
            copied = {key: value.clone() if key == "out" else value for key, value in options.items()}
            result = getattr(module, name)(x, index, **copied)
            values = result[0] if isinstance(result, tuple) else result
            if name.endswith("coo") and "out" in options and isinstance(result, tuple):
                result[1][values == options["out"]] = -1  # where `out` wins, torch-scatter leaves a stale place
            weights = torch.arange(values.numel()).view(values.shape).to(values)
            grad = torch.autograd.grad(values, x, weights)[0] if x.requires_grad and not name.endswith("exp") else None
            results.append((result, grad))
        torch.testing.assert_close(
            *results, equal_nan=True, msg=lambda text, call=(src, index, options): f"{text}\n{call}"
        )


def test_values_that_are_not_finite(theirs):
    src = torch.tensor([math.nan, 1, -math.inf, -math.inf, math.inf, math.nan])
    index = torch.tensor([0, 0, 1, 1, 2, 3])
    for name in ("scatter_max", "scatter_min", "scatter_sum", "scatter_mean", "scatter_logsumexp"):
        torch.testing.assert_close(getattr(ours, name)(src, index), getattr(theirs, name)(src, index), equal_nan=True)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.startswith("scatter")])
@pytest.mark.parametrize("index", [[1, 0, 1], [0, 1, 1]])
def test_an_int32_index_and_a_tensor_as_the_size(name, index):
    results = []
    for dtype, size in ((torch.int64, 2), (torch.int32, torch.tensor(2))):
        x = torch.arange(1.0, 97).view(3, 32).div(50).requires_grad_()
        result = getattr(ours, name)(x, torch.tensor(index, dtype=dtype), 0, dim_size=size)
        values = result[0] if isinstance(result, tuple) else result
        results.append((result, torch.autograd.grad(values, x, values.detach().cumsum(0))))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_a_large_entry_of_out_does_not_overflow():
    got = ours.scatter_logsumexp(torch.tensor([1.0, 2]), torch.tensor([0, 0]), out=torch.tensor([100.0]))
    assert got.tolist() == [100]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["scatter_max", "scatter_sum", "scatter_softmax"])
def test_a_trace_does_not_keep_values(name):
    def call(x):
        return getattr(ours, name)(x, torch.tensor([0, 0]))[0]

    assert torch.jit.trace(call, torch.tensor([1.0, 2]))(torch.tensor([9.0, 2])) == call(torch.tensor([9.0, 2]))


def test_a_bad_index_type_or_dimension():
    with pytest.raises(TypeError, match="int64 or int32, not torch.float32"):
        ours.scatter_max(torch.ones(2), torch.ones(2))
    with pytest.raises(IndexError, match="dim is 1"):
        ours.scatter_max(torch.ones(2), torch.tensor([0, 0]), 1)


@pytest.fixture(params=["ours", "theirs"])
def module(request):
    """So that the expected values are shown to be torch-scatter's too, where it is installed."""
    return ours if request.param == "ours" else request.getfixturevalue("theirs")


INF, NAN, HALF, MOST = math.inf, math.nan, math.log(0.5), torch.finfo(torch.float64).max


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [9, 0, 2, 4, 6, 8, 1, 3, 5, 7]])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scatter_softmax", [NAN, NAN, 0, 1, NAN, NAN, NAN, NAN, 0.5, 0.5]),
        ("scatter_log_softmax", [-INF, -INF, -INF, 0, NAN, NAN, NAN, NAN, HALF, HALF]),
        ("scatter_logsumexp", [0, 1, MOST, 1, 0, 3 - HALF]),
        ("scatter_std", [NAN, NAN, NAN, NAN, 0, 0]),
    ],
)
def test_composites_of_values_that_are_not_finite(module, name, expected, order):
    src = torch.tensor([-INF, -INF, -INF, 1, INF, 1, NAN, 1, 3, 3], dtype=torch.float64)
    index, expected = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 5, 5]), src.new_tensor(expected)
    got = getattr(module, name)(src[order], index[order])
    torch.testing.assert_close(got, expected[order] if "softmax" in name else expected, equal_nan=True)


def test_a_large_eps(module):
    src, index = torch.tensor([0.0, -INF], requires_grad=True), torch.tensor([0, 0])
    first = module.scatter_log_softmax(src, index, eps=1.0)[0]
    assert first.item() == pytest.approx(HALF) and torch.autograd.grad(first, src)[0].tolist() == [0, 0]
    got = module.scatter_logsumexp(src.detach(), index, out=torch.tensor([math.log(3)]), eps=1.0)
    assert got.item() == pytest.approx(math.log(5))


def test_a_group_of_the_least_finite_value():
    src = torch.full((2,), torch.finfo(torch.float32).min)
    assert ours.scatter_log_softmax(src, torch.tensor([0, 0])).tolist() == pytest.approx([HALF, HALF])


@pytest.mark.parametrize("rows", [(), (1,), (2,)])
@pytest.mark.parametrize(
    ("name", "by", "expected"),
    [
        ("scatter_max", INDEX, [0, 1, 0, 0, 1]),
        ("scatter_min", INDEX, [1, 0, 0, 1, 0]),
        ("scatter_sum", INDEX, [1, 1, 1, 1, 1]),
        ("segment_max_coo", INDEX, [0, 1, 0, 0, 1]),
        ("segment_min_csr", PTR, [1, 0, 0, 1, 0]),
        ("segment_sum_csr", PTR, [1, 1, 1, 1, 1]),
        ("gather_coo", INDEX, [3, 0, 2, 0, 0]),
        ("gather_csr", torch.tensor([0, 3, 3, 5, 5, 5]), [3, 0, 2, 0, 0]),
    ],
)
def test_src_may_be_written_before_the_backward_pass(module, name, by, expected, rows):
    src = SRC.repeat(*rows, 1).requires_grad_()
    hidden = src * 1
    result = getattr(module, name)(hidden, by.repeat(*rows, 1))
    hidden.zero_()
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    assert src.grad.view(-1, 5).tolist() == [expected] * math.prod(rows)


@pytest.mark.parametrize("value", [-3.0, INF, -INF, NAN])
@pytest.mark.parametrize("name", [name for name in ours.__all__ if name[:3] == "sca" and "softmax" not in name])
def test_an_empty_group_keeps_its_entry_of_out(name, value):
    out = torch.tensor([value, 0.0])
    result = getattr(ours, name)(torch.tensor([1.0]), torch.tensor([1]), out=out)
    assert (result[0] if isinstance(result, tuple) else result) is out
    torch.testing.assert_close(out[0], torch.tensor(value), equal_nan=True)


def test_logsumexp_and_std_into_out():
    src, start = torch.tensor([1.0], requires_grad=True), torch.tensor([-3.0, 0], requires_grad=True)
    results = ours.scatter_logsumexp(src, torch.tensor([1]), out=start * 1)
    expected = torch.stack([start[0], start[1].logaddexp(src[0])])
    torch.testing.assert_close(*((got, torch.autograd.grad(got.sum(), [src, start])) for got in (results, expected)))
    out = torch.zeros(3)
    ours.scatter_std(SRC, INDEX, out=out)
    torch.testing.assert_close(out, torch.tensor([SRC[:3].std(), 0, SRC[3:].std()]))
    assert torch.autograd.grad(ours.scatter_std(src, torch.tensor([0])), src)[0] == 0
    with pytest.raises(TypeError, match="out is torch.int64"):
        ours.segment_mean_csr(SRC, PTR, out.long())


def test_small_integers_do_not_wrap_around():
    src, index, ptr = torch.tensor([200, 200], dtype=torch.uint8), torch.tensor([0, 0]), torch.tensor([0, 2])
    for function, by in ((ours.scatter, index), (ours.segment_coo, index), (ours.segment_csr, ptr)):
        for out in (None, src.new_zeros(1)):
            torch.testing.assert_close(function(src, by, out=out, reduce="mean"), src[:1])
            with pytest.raises(OverflowError, match=r"does not fit torch.uint8. Pass src.long\(\)"):
                function(src, by, out=out)
        torch.testing.assert_close(function(src // 2, by), src[:1])
    with pytest.raises(OverflowError):
        ours.scatter_mul(src.repeat(40), index.repeat(40))
    assert ours.scatter_mul(src // 20, index).tolist() == [100] and ours.scatter_std(src, index).tolist() == [0]
    assert ours.segment_csr(src.repeat(2), torch.tensor([0, 1])).tolist() == [200]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float32])
@pytest.mark.parametrize("greatest", [False, True])
def test_an_extreme_at_the_limit_of_its_type(dtype, greatest):
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    src = torch.full((2,), limits.min if greatest else limits.max, dtype=dtype)
    values, places = (ours.scatter_max if greatest else ours.scatter_min)(src, torch.tensor([1, 1]))
    assert values.tolist() == [0, src[0]] and places.tolist() == [2, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sum", "mean", "std", "logsumexp", "softmax", "log_softmax"])
def test_half_precision_is_added_up_in_float32(name, dtype):
    src, index, function = torch.rand(9000).to(dtype), torch.arange(9000) % 2, getattr(ours, f"scatter_{name}")
    torch.testing.assert_close(function(src, index), function(src.double(), index).to(dtype))
    if "softmax" not in name:
        expected = function(src.double(), index, out=torch.ones(2).double())
        torch.testing.assert_close(function(src, index, out=src.new_ones(2)), expected.to(dtype))
