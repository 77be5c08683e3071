"""The memory that kernels read and write."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from tdgraph.internals.torch import is_lazy

CPU = torch.device("cpu")
HUGE = 1 << 22


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`. Faulting in fresh memory can cost more than filling it, and NumPy asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE:
        return torch.empty(*shape, dtype=dtype, device=CPU)  # torch parses separate sizes faster
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape).data


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What a kernel may read through its address."""
    if dtype is not None and tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return (tensor.clone() if is_lazy(tensor) else tensor).contiguous()
