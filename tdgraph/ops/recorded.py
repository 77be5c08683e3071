"""What the searches share so that `capture` can replay them.

Each search has two operators. One is recorded, and the data gives the size of its result. The other, `padded_...`,
is replayed. Its result has a fixed capacity, and it also returns the true size, even beyond the capacity, and whether
the first would have raised an error. It is safe on any values, and waits for no GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.dispatch import FakeTensor, is_running_other_tracer
from tdgraph.internals.torch import is_traced
from tdgraph.kernels.memory import empty

_LIBRARY = torch.library.Library("tdgraph", "FRAGMENT")  # the operators last as long as it does


def is_recorded(tensor: Tensor) -> bool:
    """Whether `capture` is recording, so that no value may be read. A buffer is a real tensor until it is used."""
    return is_traced(tensor) and not is_running_other_tracer() and isinstance(tensor.detach(), FakeTensor)


def as_operator(name: str, shapes: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function as `tdgraph::name`, without the cost that `custom_op` adds to each call.

    Args:
        shapes: gives empty results, for `torch.compile`.
    """

    def register(function: Callable[..., Any]) -> Any:
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        if shapes is not None:
            torch.library.register_fake(f"tdgraph::{name}", shapes, lib=_LIBRARY)
        return getattr(torch.ops.tdgraph, name).default

    return register


def device_kernel(operation: str, tensor: Tensor) -> Any:
    """The module that does `operation` without reading a size on the host, or None."""
    return kernels.load("triton", operation) if kernels.backend_for(tensor) == "triton" else None


def real_rows(ptr: Tensor, rows: int) -> int:
    """Where offsets end that rise from 0 to at most `rows`. Any others are a `ValueError`."""
    offsets = ptr.cpu().numpy()
    if offsets[0] or offsets[-1] > rows or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"The offsets of the graphs must rise from 0 to the {rows} points, and are {ptr}")
    return int(offsets[-1])


def check_covered(ptr: Tensor, rows: int) -> None:
    if real_rows(ptr, rows) != rows:
        raise ValueError(f"The offsets of the graphs end at {int(ptr[-1])}, but there are {rows} points")


def buffer(like: Tensor, *shape: int) -> Tensor:
    """int64, for a result at its capacity."""
    return (
        empty(shape, torch.int64) if like.is_cpu and not is_traced(like) else like.new_empty(shape, dtype=torch.int64)
    )


def fill(out: Tensor, found: Tensor, dim: int) -> None:
    """Put as much of `found` as fits at the start of `out`, unless a kernel wrote it there, and zeros after it."""
    count = min(found.shape[dim], out.shape[dim])
    if found.data_ptr() != out.data_ptr():
        out.narrow(dim, 0, count).copy_(found.narrow(dim, 0, count))
    out.narrow(dim, count, out.shape[dim] - count).zero_()


def size_and_fault(like: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """The true size and the fault, both int64 []. A `count` of None stands for a fault."""
    return like.new_full((), count or 0, dtype=torch.int64), like.new_full((), int(count is None), dtype=torch.int64)
