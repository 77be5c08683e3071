"""Gather and reduce, on each back end. Nothing here knows about graphs.

A back end's module is imported when it is first chosen, so that importing tdgraph compiles nothing.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch

BACKENDS = ("torch", "numba", "triton", "torch_scatter")

# Taken when tdgraph is imported, since the numba modules may first be imported after a fork.
FIRST_PID = os.getpid()
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_triton_works: bool | None = None  # until the first CUDA tensor


def forced_backend() -> str:
    """The back end that TDGRAPH_BACKEND names, or "" if it is unset."""
    name = os.environ.get("TDGRAPH_BACKEND", "")
    if name and name not in BACKENDS:
        raise ValueError(f"TDGRAPH_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}, or unset")
    return name


@torch.compiler.assume_constant_result  # so that torch.compile calls it, and does not trace it
def _can_use_triton() -> bool:
    global _triton_works
    if _triton_works is None:
        try:
            load("triton", "probe").check()
            _triton_works = True
        except Exception as error:
            _triton_works = False
            warnings.warn(
                f"Triton cannot run here, so CUDA tensors take tdgraph's slower torch back end. Set "
                f"TDGRAPH_BACKEND=torch to choose that without this warning. The cause: {error.__cause__ or error}",
                stacklevel=2,
            )
    return _triton_works


def backend_for(tensor: torch.Tensor) -> str:
    """The name of the back end that serves `tensor`."""
    name = forced_backend()
    if not name:
        if tensor.is_cpu:
            return "numba"
        return "triton" if tensor.is_cuda and _HAS_TRITON and _can_use_triton() else "torch"
    if name == "numba" and not tensor.is_cpu:
        raise RuntimeError(f"TDGRAPH_BACKEND=numba needs CPU tensors, and this one is on {tensor.device}")
    if name == "triton" and not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            f"TDGRAPH_BACKEND=triton needs CUDA tensors or TRITON_INTERPRET=1, and this one is on {tensor.device}"
        )
    return name


@functools.cache
def load(backend: str, job: str) -> ModuleType:
    """The module in which `backend` does `job`, such as "segments" or "gather"."""
    try:
        return importlib.import_module(f"{__name__}.{backend}_{job}")
    except ImportError as error:
        raise RuntimeError(
            f"The {backend} back end cannot run ({error}). Install it, or choose another by TDGRAPH_BACKEND."
        ) from error
