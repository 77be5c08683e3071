"""Passes that leave no trace, and the comparison of their results."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.training.buffers import filler

Outcome = dict[str, list[Any]]  # what a pass gave, such as "gradients"
# For values and for gradients. Rounding may flip a ReLU or a maximum, and a gradient then jumps.
_TOLERANCES = {torch.float64: (1e-7, 1e-6), torch.float32: (2e-3, 0.05)}
_TF32, _HALF = (0.01, 0.15), (0.05, 0.3)


class Refusal(RuntimeError):
    """The model cannot take the padded or the captured path."""


def host_chance() -> Any:
    """Changes when Python's or NumPy's global generator draws."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


@contextlib.contextmanager
def untouched(
    buffers: Sequence[tuple[Any, str, Tensor]], others: Sequence[Tensor], device: torch.device
) -> Iterator[None]:
    """Afterwards the modules' `buffers`, the `others` and the random generators are as before."""
    tensors = [*(each for _, _, each in buffers), *others]
    values, python, numpy = [each.detach().clone() for each in tensors], random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for holder, name, each in buffers:
                holder[name] = each
            for each, value in zip(tensors, values):
                each.data.copy_(value)


def copied(values: Sequence[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, Tensor) else each for each in values]


@contextlib.contextmanager
def awakened(parameters: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Parameters that start at or near zero get other values meanwhile, since they would hide what they multiply."""
    dormant = [each for each in parameters if each.requires_grad and each.numel() and each.detach().abs().max() < 1e-3]
    with untouched((), dormant, device):
        for each in dormant:
            each.data.copy_((filler(each.shape) - 1) / math.sqrt(each[0].numel() if each.dim() else 1))
        yield


def difference(got: Outcome, expected: Outcome, is_rough: bool = False) -> str:
    """What differs by more than rounding, in words, or "". `is_rough` says that it was computed in half precision."""
    tensors = [each for values in expected.values() for each in values if isinstance(each, Tensor)]
    limits = [_TOLERANCES.get(each.dtype, _HALF) for each in tensors if each.is_floating_point()] + [_HALF] * is_rough
    if any(each.is_cuda and each.dtype is torch.float32 for each in tensors):
        limits += [_TF32] * (torch.backends.cuda.matmul.fp32_precision == "tf32")
    for name, values in expected.items():
        error = _error(got[name], values, together=name == "gradients")
        if error > max(limits, default=(0, 0))[name == "gradients"]:
            return (
                f"the {name} by {error:.2g} of their size"
                if np.isfinite(error)
                else f"the {name} in shape, or in being finite"
            )
    return ""


def _error(got: list[Any], expected: list[Any], together: bool) -> float:
    """Gradients count `together`, since one that should be zero is all rounding."""
    norms = []
    for one, other in zip(got, expected):
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            if isinstance(one, Tensor) or isinstance(other, Tensor) or one != other:
                return np.inf
            continue
        one, other = (
            each.to_dense().cpu().to(torch.complex128 if each.is_complex() else torch.float64) for each in (one, other)
        )
        if one.shape != other.shape or not one.isfinite().equal(finite := other.isfinite()):
            return np.inf
        norms.append((float((one - other)[finite].norm()), float(other[finite].norm())))
    errors, sizes = np.array(norms).reshape(-1, 2).T
    if together:
        errors, sizes = np.linalg.norm(errors), np.linalg.norm(sizes)
    floor = 1e-3 * np.max(sizes, initial=0) + 1e-30
    return float(np.max(errors / np.maximum(sizes, floor), initial=0)) if len(got) == len(expected) else np.inf
