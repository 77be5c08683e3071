"""`padded_index` on every back end."""

import pytest
import torch

from tdgraph.ops import padded_index as module
from tdgraph.ops.padded_index import FAULT_SLOTS, padded_index


def test_an_example(device):
    index, padding = torch.tensor([2, -1, 99, -99, 99], device=device), torch.arange(5, device=device) > 1
    safe, fault = padded_index(index, padding, torch.tensor(3, device=device), 5, True)
    assert safe.tolist() == [2, 2, 3, 4, 3] and fault.tolist() == [0] * FAULT_SLOTS
    assert padded_index(index, padding, torch.tensor(3, device=device), 5, False)[1].any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("size", "rows"), [(7, 10), (10, 10), (0, 1), (-3, 4), (2**40, 6), (2**33, 2**33 + 5)])
def test_equal_to_the_formula(device, dtype, size, rows):
    index = torch.randint(-7, 7, (40, 3), dtype=dtype, device=device)[:, 1]
    index[-2], index[-1] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    padding, size = (torch.rand(40, 2, device=device) < 0.3)[:, 0], torch.tensor(size, device=device)
    padding[-2:] = True
    for given in [(index, mask, size, rows, wraps) for mask in (None, padding) for wraps in (False, True)]:
        (safe, fault), expected = padded_index(*given), module._formula(*given, FAULT_SLOTS)
        torch.testing.assert_close((safe, fault.any()), (expected[0], expected[1].any()))
        assert fault.shape == (FAULT_SLOTS,) and safe.min() >= 0 and safe.max() < rows


@pytest.mark.parametrize("place", [0, 5000, 17_999])
def test_one_fault_in_a_long_index(device, place):
    index, size = torch.randint(50, (2, 9000), device=device), torch.tensor(50, device=device)
    safe, fault = padded_index(index, None, size, 64, False)
    assert torch.equal(safe, index) and not fault.any()
    index.view(-1)[place] = 50
    assert padded_index(index, None, size, 64, False)[1].any()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (4, 3)])
def test_shapes(device, shape):
    index = torch.tensor(2, device=device).expand(shape)
    safe, fault = padded_index(index, None, torch.tensor(3, device=device), 4, False)
    assert torch.equal(safe, index) and safe.is_contiguous() and not fault.any()


def test_as_an_operator():
    index, size = torch.arange(6), torch.tensor(4)
    torch.library.opcheck(padded_index, (index, index > 3, size, 8, True))
    for given in [(index, index[:3] > 0, size, 8), (index.short(), None, size, 8), (index, None, size, 0)]:
        with pytest.raises(ValueError, match="padd"):
            padded_index(*given, False)
