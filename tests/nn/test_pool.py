"""The pools, `softmax` and `to_dense_batch` against PyG's."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric import nn as pyg_nn
from torch_geometric import utils

from tdgraph import nn

POOLS = ["global_add_pool", "global_mean_pool", "global_max_pool"]


@pytest.fixture(params=["sorted", "unsorted"])
def index(request, device):
    index = torch.tensor([0, 0, 0, 2, 2, 3, 5, 5, 5], device=device)
    return index if request.param == "sorted" else index[torch.randperm(9)]


def assert_agree(ours, theirs, x):
    x = x.double().requires_grad_()
    got, expected = ours(x), theirs(x)
    torch.testing.assert_close(got, expected)
    weights = torch.rand_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights)[0] for out in (got, expected)))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("shape", [(9,), (9, 4), (2, 9, 3)])
def test_pools(name, shape, index):
    x = torch.randn(shape, device=index.device)
    for args in ((index,), (index, 8), (None,)):
        assert_agree(lambda x, a=args: getattr(nn, name)(x, *a), lambda x, a=args: getattr(pyg_nn, name)(x, *a), x)


@pytest.mark.parametrize(("shape", "dim"), [((9,), 0), ((9, 2), 0), ((3, 9), -1)])
def test_softmax(shape, dim, index):
    x = torch.randn(shape, device=index.device)
    assert_agree(lambda x: nn.softmax(x, index, dim=dim), lambda x: utils.softmax(x, index, dim=dim), x)
    ptr = torch.tensor([0, 4, 4, 9], device=index.device)
    owners = torch.repeat_interleave(ptr.diff())
    assert_agree(lambda x: nn.softmax(x, ptr=ptr, dim=dim), lambda x: utils.softmax(x, owners, dim=dim), x)


@pytest.mark.parametrize(
    "options", [{}, {"fill_value": -1, "batch_size": 7}, {"max_num_nodes": 2}, {"max_num_nodes": 5}]
)
def test_to_dense_batch(index, options):
    x, (ordered, order) = torch.randn(9, 2, device=index.device), index.sort(stable=True)
    torch.testing.assert_close(
        nn.to_dense_batch(x, index, **options), utils.to_dense_batch(x[order], ordered, **options)
    )
    torch.testing.assert_close(nn.to_dense_batch(x, **options), utils.to_dense_batch(x, **options))


def test_pool_is_an_aggregation(index):
    x = torch.randn(9, 4, device=index.device)
    theirs = pyg_nn.aggr.MultiAggregation(["max", "sum", "var"])
    assert_agree(lambda x: nn.Pool(("max", "sum", "var"))(x, index), lambda x: theirs(x, index), x)
    edge_index = torch.stack([torch.arange(9, device=index.device), index])
    assert_agree(
        lambda x: pyg_nn.SimpleConv(nn.Pool("mean"))(x, edge_index),
        lambda x: pyg_nn.SimpleConv("mean")(x, edge_index),
        x,
    )


def test_bad_and_empty_indices():
    for index, size in (([0, -1], None), ([0, 3], 3), ([3, 0], 3)):
        with pytest.raises(IndexError, match="The index holds"):
            nn.global_add_pool(torch.ones(2, 1), torch.tensor(index), size)
    with pytest.raises(ValueError, match="has 3 rows"):
        nn.global_add_pool(torch.ones(3, 1), torch.tensor([0, 0]))
    assert nn.global_max_pool(torch.ones(0, 2), torch.ones(0, dtype=torch.int64)).shape == (0, 2)


def test_one_graph_under_compile():
    x, index = torch.randn(9, 4), torch.randint(4, (9,))
    compiled = torch.compile(
        lambda x, index: nn.global_mean_pool(nn.softmax(x, index, num_nodes=4), index, 4),
        fullgraph=True,
        backend="aot_eager",
    )
    torch.testing.assert_close(compiled(x, index), pyg_nn.global_mean_pool(utils.softmax(x, index), index, 4))


def test_what_pyg_also_takes():
    x, batch = torch.ones(3, 2), torch.tensor([0, 0, 1])
    size = batch.max() + 1
    assert nn.global_add_pool(x, batch, size).tolist() == nn.Pool("add")(x, batch).tolist() == [[2, 2], [1, 1]]
    assert nn.softmax(x, batch, num_nodes=size)[:, 0].tolist() == [0.5, 0.5, 1]
    assert nn.to_dense_batch(x, batch, torch.tensor([7.0]))[0][1].tolist() == [[1, 1], [7, 7]]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x, batch: nn.global_add_pool(x, batch), [1, 1, 1]),
        (lambda x, batch: nn.global_mean_pool(x, batch), [0.5, 0.5, 1]),
        (lambda x, batch: nn.global_max_pool(x, None), [0, 1, 0]),
        (lambda x, batch: nn.softmax(x, batch)[2], [0, 0, 0]),
        (lambda x, batch: nn.to_dense_batch(x, batch)[0], [1, 1, 1]),
    ],
)
def test_the_input_may_be_written_where_pyg_allows_it(call, expected):
    x = torch.tensor([1.0, 5, 2], requires_grad=True)
    hidden = x * 1
    result = call(hidden, torch.tensor([0, 0, 1]))
    hidden.zero_()
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [(torch.float16, -1e9, -math.inf), (torch.float32, -0.5, -0.5), (torch.int64, -1.5, -1), (torch.bool, 0.0, False)],
)
def test_the_fill_value_is_made_on_the_device(dtype, value, expected):
    def dense(x, batch):
        return nn.to_dense_batch(x, batch, value, 2, 2)[0]

    x, batch = torch.ones(3, dtype=dtype), torch.tensor([0, 0, 1])
    assert dense(x, batch).tolist() == [[1, 1], [1, expected]]
    assert "get_attr" not in [node.op for node in make_fx(dense)(x, batch).graph.nodes]  # a tensor made on the host


@pytest.mark.gpu
def test_capture_in_a_cuda_graph():
    def step():
        return nn.global_add_pool(x, batch, 2), *nn.to_dense_batch(x, batch, -1.0, 2, 2)

    x, batch = torch.ones(3, 1, device="cuda"), torch.tensor([0, 0, 1], device="cuda")
    step()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pooled, dense, mask = step()
    x.copy_(torch.tensor([[1.0], [2], [4]]))
    batch.copy_(torch.tensor([1, 0, 1]))
    graph.replay()
    assert pooled.tolist() == [[2], [5]]
    assert dense[..., 0].tolist() == [[2, -1], [1, 4]] and mask.tolist() == [[True, False], [True, True]]
