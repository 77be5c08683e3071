"""The terms of GAT's scores, and GAT at the widths for which the CPU has loops of their own."""

import copy

import pytest
import torch
from torch_geometric import nn as pyg

from tdgraph.nn import fuse
from tdgraph.ops.head_scores import head_scores


def inputs(rows, heads, span, count, device="cpu", dtype=torch.float64):
    values = torch.randn(heads * span, rows, dtype=dtype, device=device).T
    vectors = [torch.randn(1, heads, span, dtype=dtype, device=device) for _ in range(count)]
    return [tensor.requires_grad_() for tensor in (values, *vectors)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(130, 4, 16, 2), (5, 1, 48, 1), (0, 2, 16, 2), (7, 3, 5, 2)])
def test_equal_to_a_sum_of_products(device, dtype, sizes):
    values, *vectors = given = inputs(*sizes, device, dtype)
    expected = [(values.unflatten(1, sizes[1:3]) * vector).sum(2) for vector in vectors]
    got, grads = head_scores(*given), [torch.randn_like(scores) for scores in expected]
    tolerance = 1e-4 if dtype is torch.float32 else 1e-11
    results = [(*scores, *torch.autograd.grad(scores, given, grads)) for scores in (got, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_other_derivatives():
    given = inputs(2, 2, 16, 2)
    assert "HeadScores" in head_scores(*given)[0].grad_fn.name()
    assert torch.autograd.gradcheck(head_scores, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(head_scores, given, fast_mode=True)


def test_the_thread_count_changes_no_bit():
    given, before, results = inputs(3000, 2, 32, 2, dtype=torch.float32), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            scores = head_scores(*given)
            results.append((*scores, *torch.autograd.grad(scores, given, scores)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("heads", "span"), [(1, 64), (2, 16), (3, 16), (4, 16), (8, 32)])
def test_gat_equals_pyg(heads, span):
    plain = pyg.GATConv(5, span, heads, edge_dim=2).double()
    x, edges = torch.randn(20, 5, dtype=torch.float64, requires_grad=True), torch.randn(60, 2, dtype=torch.float64)
    index, results = torch.randint(20, (2, 60)), []
    for layer in (plain, fuse(copy.deepcopy(plain))):
        out = layer(x, index, edges)
        results.append((out, torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results)
