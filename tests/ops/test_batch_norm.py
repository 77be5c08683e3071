"""Batch norm over the real rows, on every back end."""

import pytest
import torch
import torch.nn.functional as F

from tdgraph import kernels
from tdgraph.ops import batch_norm as norm
from tdgraph.ops.batch_norm import batch_norm_backward_op, batch_norm_op


def inputs(rows, width, device="cpu", dtype=torch.float64, parameters=None):
    """x, its result's gradient, and then the weight, the bias and both running statistics."""
    matrices = [torch.randn(rows, width).to(device, dtype) for _ in range(2)]
    return *matrices, *(torch.randn(width).to(device, parameters or dtype) for _ in range(4))


def by_operator(x, grad, weight, bias, mean, var, count, relu):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    out, statistics = batch_norm_op(leaves[0], count, *leaves[1:], mean, var, 0.3, 1e-3, relu)
    return out, *torch.autograd.grad(out, leaves, grad), *statistics[2:]


def by_torch(x, grad, weight, bias, mean, var, count, relu):
    """In float64, on the real rows."""
    x, grad, weight, bias, mean, var = (given.cpu().double().clone() for given in (x, grad, weight, bias, mean, var))
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    out = F.batch_norm(x[:count], mean, var, weight, bias, True, 0.3, 1e-3)
    out = F.pad(out.relu() if relu else out, (0, 0, 0, len(x) - count))
    return out, *torch.autograd.grad(out, leaves, grad), mean, var


def assert_near(got, expected, tolerance):
    for result, right in zip(got, expected, strict=True):
        torch.testing.assert_close(result.cpu().double(), right, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("rows", "count", "width"), [(2, 2, 1), (70, 33, 3), (40, 39, 32), (101, 97, 70)])
def test_equal_to_torch_on_the_real_rows(device, rows, count, width, relu):
    given = inputs(rows, width, device)
    given[0][count:], given[1][count:] = torch.nan, torch.inf
    got = by_operator(*given, torch.tensor(count, device=device), relu)
    assert_near(got, by_torch(*given, count, relu), 1e-10)
    assert not got[0][count:].any() and not got[1][count:].any()


@pytest.mark.parametrize("wide_parameters", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_types(device, dtype, tolerance, wide_parameters):
    given = inputs(50, 37, device, dtype, torch.float32 if wide_parameters else dtype)
    got = by_operator(*given, None, True)
    assert [result.dtype for result in got] == [dtype] * 2 + [given[2].dtype] * 2 + [torch.float32] * 2
    assert_near(got, by_torch(*given, 50, True), tolerance)


@pytest.mark.parametrize("count", [None, -(2**40), 0, 1, 9, 2**40])
@pytest.mark.parametrize("has_vectors", [False, True])
def test_equal_to_the_formulas_for_any_count_and_strides(device, count, has_vectors):
    x, grad = (matrix.T for matrix in inputs(5, 12, device)[:2])
    vectors = torch.randn(5, 4, dtype=x.dtype, device=device).unbind(1) if has_vectors else [None] * 4
    x[12 if count is None else max(count, 0) :] = torch.nan
    given = x, count if count is None else torch.tensor(count, device=device), *vectors
    out, statistics = batch_norm_op(*given, 0.1, 1e-5, True)
    torch.testing.assert_close((out, statistics), norm._formula(*given, 0.1, 1e-5, True))
    given = grad, *given[:4], statistics, True
    torch.testing.assert_close(batch_norm_backward_op(*given), norm._backward_formula(*given))


@pytest.mark.parametrize("outlier", [0, 300])
def test_a_large_mean_leaves_the_variance_accurate(device, outlier):
    x = torch.randn(3000, 2, device=device) + 1e4
    x[0] += outlier
    _, statistics = batch_norm_op(x, None, None, None, None, None, 1.0, 1e-5, False)
    torch.testing.assert_close(statistics[3].double(), x.double().var(0), rtol=2e-5, atol=0)


def test_a_real_nan_spoils_its_column_alone(device):
    given = inputs(9, 3, device)
    given[0][4, 1] = torch.nan
    for result, right in zip(by_operator(*given, None, True), by_torch(*given, 9, True)):
        torch.testing.assert_close(result.cpu(), right, equal_nan=True)


def test_programs_that_take_many_tiles(device, monkeypatch):
    if kernels.backend_for(torch.empty(0, device=device)) == "triton":
        monkeypatch.setattr(kernels.load("triton", "batch_norm"), "WRITERS", 3)
    given = inputs(2200, 17, device)
    assert_near(by_operator(*given, torch.tensor(2150, device=device), True), by_torch(*given, 2150, True), 1e-10)


def test_the_thread_count_changes_no_bit():
    given, before, results = inputs(5000, 40, dtype=torch.float32), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(by_operator(*given, torch.tensor(4990), False))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))
    assert_near(results[1], by_torch(*given, 4990, False), 1e-4)


def test_no_kernel_reads_a_vector_that_is_too_short(device):
    x, grad, weight, *_ = inputs(4, 40, device)
    with pytest.raises(RuntimeError, match="size"):
        batch_norm_op(x, None, weight[:3], None, None, None, 0.1, 1e-5, False)
    with pytest.raises(RuntimeError, match="size"):
        batch_norm_backward_op(grad[:2], x, None, None, None, x, False)


def test_as_an_operator():
    x, _, weight, bias, mean, var = inputs(7, 3)
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]

    def normed(x, weight, bias):
        return batch_norm_op(x, torch.tensor(5), weight, bias, mean, var, 0.1, 1e-5, True)[0]

    assert torch.autograd.gradcheck(normed, leaves) and torch.autograd.gradgradcheck(normed, leaves)
    torch.library.opcheck(batch_norm_op, (x, torch.tensor(5), weight, bias, mean, var, 0.1, 1e-5, True))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_count():
    given, count = inputs(30_000, 300, "cuda"), torch.tensor(9, device="cuda")
    by_operator(*given, count, True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = by_operator(*given, count, True)
    for rows in (29_999, 2, 1000):
        count.fill_(rows)
        graph.replay()
        assert_near(got, by_torch(*given, rows, True), 1e-9)
