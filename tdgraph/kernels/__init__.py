"""The compiled kernels, and the one place that chooses among them. Nothing here knows about graphs.

A back end is a folder with one module for each operation, named as the operation's file in `ops/`. Where it has
no such module, or the module's `VARIANTS` lacks what is asked for, the operation takes its formula in plain torch.
A module is imported when it is first chosen, so that importing tdgraph compiles nothing.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from tdgraph.internals.torch import is_raw, is_traced, is_transformed

BACKENDS = {"torch": None, "numba": "cpu", "triton": "cuda", "torch_scatter": "torch_scatter"}  # and their folders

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
            importlib.import_module(f"{__name__}.cuda.probe").check()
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
def load(backend: str, operation: str) -> Any:
    """The module in which `backend` does `operation`, or None."""
    name = f"{__name__}.{BACKENDS[backend]}.{operation}"
    if BACKENDS[backend] is None or importlib.util.find_spec(name) is None:
        return None
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RuntimeError(
            f"The {backend} back end cannot run ({error}). Install it, or choose another by TDGRAPH_BACKEND."
        ) from error


def kernel_for(operation: str, tensor: torch.Tensor) -> Any:
    """The module that does `operation` on `tensor`, or None."""
    backend = backend_for(tensor)
    if backend == "torch_scatter" and operation == "gather" and tensor.is_cpu:
        backend = "numba"  # it stands in for the pooling only
    return load(backend, operation)


def eager_kernel(operation: str, tensor: torch.Tensor) -> Any:
    """As `kernel_for`, for a kernel that is no registered operator: None unless it may read the tensor's memory."""
    return None if is_traced(tensor) or is_transformed() or not is_raw(tensor) else kernel_for(operation, tensor)


def supports(operation: str, tensor: torch.Tensor, variants: Iterable[str] = ()) -> bool:
    """Whether a kernel does these variants of `operation` on `tensor`. `torch.compile` can trace this."""
    return not is_transformed() and _supports(backend_for(tensor), operation, *variants)


@torch.compiler.assume_constant_result
def _supports(backend: str, operation: str, *variants: str) -> bool:
    kernel = load(backend, operation)
    return kernel is not None and all(variant in kernel.VARIANTS for variant in variants)


def on_host(operation: str) -> Any:
    """The numba module for work on NumPy arrays, such as offsets, which stay on the host under every back end."""
    return load("numba", operation)
