"""The operations under torch.compile, and as registered operators."""

import pytest
import torch

from tdgraph import nn, ops
from tdgraph.ops import reduce, softmax


def inputs(lengths, device, width=5):
    ptr = torch.tensor([0, *lengths], device=device).cumsum(0)
    return torch.randn(sum(lengths), width, device=device, requires_grad=True), ptr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
class TestCompiled:
    def test_opcheck(self, device):
        x, ptr = inputs([3, 0, 4], device)
        pooled = torch.randn(3, 5, device=device, requires_grad=True)
        kept = [stat.detach() for stat in reduce.reduce_op(x, ptr, "sum max", True)[2:]]
        calls = [(reduce.reduce_op, (x, ptr, names, True)) for names in ("mean", "sum max std logsumexp")] + [
            (reduce.reduce_op, (x.detach().half().T.contiguous().T, ptr.int(), "min var", False)),
            (reduce.reduce_backward_op, (x.detach(), ptr, "sum max", kept, [pooled.detach()] * 2, 7)),
            (softmax.softmax_op, (x, ptr)),
            (softmax.softmax_backward_op, (x.detach(), ptr, x.detach())),
            (reduce.broadcast_op, (pooled, ptr, 7)),
        ]
        for operator, args in calls:
            assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}

    def test_one_graph_for_all_sizes(self, device):
        def model(x, ptr):
            pooled = ops.segment_reduce(ops.segment_softmax(x, ptr) * x, ptr, ("sum", "max", "std", "logsumexp"))
            return ops.segment_broadcast(sum(pooled), ptr, x.shape[0]) * x

        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        for at, lengths in enumerate([[3, 0, 4], [2, 2, 9, 1, 0, 6], [30, 7]]):
            x, ptr = inputs(lengths, device)
            with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
                got, expected = compiled(x, ptr), model(x, ptr)
            torch.testing.assert_close(got, expected)
            torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (got, expected)))

    def test_an_unsorted_batch_vector(self, device):
        x, batch = torch.randn(9, 2, device=device), torch.randint(4, (9,), device=device)
        compiled = torch.compile(nn.global_max_pool, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x, batch, 5), nn.global_max_pool(x, batch, 5))
        assert torch.equal(compiled(x, batch), nn.global_max_pool(x, batch))
