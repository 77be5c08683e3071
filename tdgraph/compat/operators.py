"""pyg-lib's search operators, which PyG calls as `torch.ops.pyg.knn` and so on."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tdgraph.compat.search import checked_offsets, only_neighbor
from tdgraph.neighbors import sample_segments, search_segments
from tdgraph.ops.grouping import batch_to_ptr
from tdgraph.ops.nearest_first import nearest_first
from tdgraph.ops.recorded import is_recorded
from tdgraph.static.decompositions import decomposes


@torch.compiler.disable
def offsets(batch: Tensor | None, batch_size: int | None = None) -> Tensor | None:
    """For PyG's own, which misreads a strided or unsorted `batch`."""
    return None if batch is None else batch_to_ptr(batch, "batch", batch_size)


def _search(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, r: float | None, cap: int, **options: bool
) -> Tensor:
    """[2, E]: rows of `y`, and the rows of `x` that they find."""
    ptrs = checked_offsets(ptr_x, x, "ptr_x"), checked_offsets(ptr_y, y, "ptr_y")
    if (ptr_x is None) != (ptr_y is None) and max(map(len, ptrs)) > 2:
        raise ValueError("There are several graphs, so give both batch_x and batch_y")
    return search_segments(x, y, *ptrs, r, cap, name="x", **options).flip(0)


def knn(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, workers: int) -> Tensor:
    index = _search(x, y, ptr_x, ptr_y, None, k, cosine=cosine)
    if k and x is y and ptr_x is ptr_y and (is_recorded(x) or (index[0] == index[1]).count_nonzero() < len(x)):
        index = _with_loops(index, len(x))
    return nearest_first(index, x, y, k, cosine)


def _with_loops(index: Tensor, count: int) -> Tensor:
    """PyG's knn_graph asks for one more and drops the loops, so a point must find itself even among equal ones.

    If it has not, it takes the place of its last neighbour.
    """
    rows, columns = index.unbind()
    places = torch.arange(len(rows), device=rows.device)
    chosen = rows.new_zeros(count).scatter_reduce(0, rows, torch.where(rows == columns, len(rows), places), "amax")
    return torch.stack([rows, torch.where(chosen.index_select(0, rows) == places, rows, columns)])


def radius(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, r: float, cap: int, workers: int, no_loops: bool
) -> Tensor:
    if no_loops and not (x is y and ptr_x is ptr_y):
        raise NotImplementedError("tdgraph.compat has ignore_same_index only for a search of points among themselves")
    return _search(x, y, ptr_x, ptr_y, r, cap, loop=not no_loops)


def fps(src: Tensor, ptr: Tensor | None, ratio: float, random_start: bool) -> Tensor:
    return sample_segments(src, checked_offsets(ptr, src, "ptr"), ratio, random_start)


def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    return only_neighbor(_search(y, x, ptr_y, ptr_x, None, 1), len(x))


_PAIR = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
_ARGUMENTS = (
    (knn, f"{_PAIR}, int k, bool cosine, int num_workers"),
    (radius, f"{_PAIR}, float r, int max_num_neighbors, int num_workers, bool ignore_same_index"),
    (fps, "Tensor src, Tensor? ptr, float ratio, bool random_start"),  # optional, as TorchScript sees PyG's `ptr`
    (nearest, _PAIR),
)


def _result_while_tracing(name: str, x: Tensor, *rest: object) -> Tensor:
    """A size that depends on the data makes `torch.compile` break its graph, and call the operator as it is."""
    size = x.shape[0] if name == "nearest" else torch.library.get_ctx().new_dynamic_size()
    return x.new_empty((2, size) if name in ("knn", "radius") else (size,), dtype=torch.int64)


def _opened(function: Callable[..., Tensor], op: object, **arguments: object) -> Tensor:
    """`capture` records the calls within an operator."""
    return function(*arguments.values())


@functools.cache  # the operators last as long as their library does
def register() -> torch.library.Library:
    library = torch.library.Library("pyg", "FRAGMENT")
    for function, arguments in _ARGUMENTS:
        name = function.__name__
        tags = (torch.Tag.nondeterministic_seeded,) if function is fps else ()
        library.define(f"{name}({arguments}) -> Tensor", tags=tags)
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pyg::{name}", functools.partial(_result_while_tracing, name), lib=library)
        decomposes(f"pyg::{name}")(functools.partial(_opened, function))
    return library
