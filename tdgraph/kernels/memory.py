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
    return _aligned(np.empty(size + 64, np.uint8), shape, dtype)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `empty`, for `torch.zeros`. Fresh pages are zero already, and NumPy does not fill them again."""
    size = math.prod(shape) * dtype.itemsize
    return (
        torch.zeros(shape, dtype=dtype, device=CPU)
        if size < HUGE
        else _aligned(np.zeros(size + 64, np.uint8), shape, dtype)
    )


def _aligned(raw: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    start = -raw.ctypes.data % 64
    return torch.from_numpy(raw[start : start + len(raw) - 64]).view(dtype).view(shape).data


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What a kernel may read through its address."""
    if dtype is not None and tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return (tensor.clone() if is_lazy(tensor) else tensor).contiguous()
