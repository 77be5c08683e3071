"""What differs between devices: with stand-ins on the CPU, and then on a GPU."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

from tdgraph import kernels, ops
from tdgraph.nn import fuse
from tdgraph.ops import derived, messages, surface
from tdgraph.ops.segments import Segments


def test_a_stream_waits_once_for_the_one_that_made_a_value(monkeypatch):
    maker, reader, cache, source = mock.Mock(), mock.Mock(), derived.Derived(), torch.ones(2)
    monkeypatch.setattr(torch.Tensor, "record_stream", recorded := mock.Mock())
    monkeypatch.setattr(derived, "_stream", mock.Mock(side_effect=[maker, maker, reader, reader, reader, maker]))
    values = [cache.fetch("copy", [source], source.clone) for _ in range(4)]
    assert all(value is values[0] for value in values) and not maker.wait_stream.called
    reader.wait_stream.assert_called_once_with(maker)
    recorded.assert_called_once_with(reader)
    source += 1  # the other stream makes the next one
    assert [cache.fetch("copy", [source], source.clone).tolist() for _ in range(2)] == [[2, 2]] * 2
    maker.wait_stream.assert_called_once_with(reader)


@pytest.mark.parametrize(("hip", "limit"), [(None, 255), ("6.4", None)])
def test_rocm_gets_no_limit_on_registers(monkeypatch, hip, limit):
    pytest.importorskip("triton")
    attention, kernel, q = kernels.load("triton", "attention"), mock.MagicMock(), torch.zeros(5, 1, 4)
    monkeypatch.setattr(attention, "attention_kernel", kernel)
    monkeypatch.setattr(torch.version, "hip", hip)
    attention.forward(q, q, q, torch.tensor([0, 5]), torch.tensor(0), 0.0, 1.0)
    options = kernel.__getitem__.return_value.call_args.kwargs
    assert options.get("maxnreg") == limit and ("maxnreg" in options) == (hip is None)


def test_one_capture_copies_no_faults_to_the_host(device, monkeypatch):
    x, index = torch.ones(3, 2, device=device), torch.tensor([[0, 1], [1, 2]], device=device)
    if kernels.backend_for(x) != "triton":
        pytest.skip("only Triton's kernels report late")

    def copies():
        with mock.patch.object(messages._LATE, "collect") as collect:
            messages.gsddmm(x, messages.gspmm(x, None, index, 0, 1, 3), index, 0, 1, 1)
        return collect.call_count

    with derived.one_capture():
        assert copies() == 2  # as on a thread that captures nothing
        monkeypatch.setattr(derived, "_is_capturing", lambda value: True)
        assert copies() == 0
    assert copies() == 2  # as in a CUDA graph of the user's own


class OnMps(torch.Tensor):
    """Refuses float64, as a tensor on MPS does."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        result = super().__torch_function__(function, types, args, kwargs)
        assert not (isinstance(result, cls) and result.dtype is torch.float64), function
        return result


def test_faces_are_chosen_without_float64_on_mps():
    pos, draws = torch.randn(9, 3), torch.rand(2, 20, dtype=torch.float64)
    given = torch.arange(9).view(3, 3), Segments(np.array([0, 1, 3])), draws
    torch.testing.assert_close(surface.choose_faces(pos.as_subclass(OnMps), *given), surface.choose_faces(pos, *given))


@pytest.mark.gpu
def test_two_streams_may_share_an_edge_index():
    plain = pyg.GraphConv(8, 8).cuda().requires_grad_(False)
    fused, x = fuse(copy.deepcopy(plain)), torch.randn(30_000, 8, device="cuda")
    warm_up, index = (torch.randint(len(x), (2, 200_000), device="cuda") for _ in range(2))
    fused(x, warm_up)  # compiling would give the first stream time to finish
    expected, results = plain(x, index), []
    torch.cuda.synchronize()
    for delay in (10**9, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(fused(x, index))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [expected] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width", "limit"), [(torch.float32, 24, 2e-5), (torch.float32, 128, 2e-5), (torch.float64, 8, 1e-12)]
)
def test_attention_launches_and_keeps_its_digits(dtype, width, limit):
    """On ROCm too, and with no TF32 in its products."""

    def attended(device, dtype):
        q, k, v, grad = (tensor.to(device, dtype).requires_grad_() for tensor in given)
        out = ops.segment_attention(q, k, v, torch.tensor([0, 2, 2, 40, 300], device=device))
        return [result.detach().cpu().double() for result in (out, *torch.autograd.grad(out, (q, k, v), grad))]

    given = torch.randn(4, 300, 2, width) * 2
    for got, expected in zip(attended("cuda", dtype), attended("cpu", torch.float64)):
        assert (got - expected).norm() < limit * expected.norm()
