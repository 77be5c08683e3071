"""`ignore_padding`. It changes no model: while it lasts, it replaces a few functions, and adds two global hooks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.nn import Linear

from tdgraph.internals.torch import has_own_parameters, hooking_all_modules
from tdgraph.nn import norms
from tdgraph.nn.masks import Active, Masks, guarded, guarded_apart, guarded_result


def ignore_padding(batch: Any) -> contextlib.AbstractContextManager[None]:
    """Within this block, batch norm, PyG's graph-wise norms and tdgraph's pools leave out the padding of `batch`.

    Args:
        batch: a `Batch` or a `GraphBatch` that `pad_to` padded, with a different size for each set.

    >>> import torch
    >>> from torch_geometric.data import Data
    >>> from tdgraph import GraphBatch
    >>> from tdgraph.nn import global_mean_pool, ignore_padding
    >>> batch = GraphBatch.from_pyg([Data(x=torch.ones(2, 1))]).pad_to(nodes=4)
    >>> with ignore_padding(batch):
    ...     global_mean_pool(batch.x, None)
    tensor([[1.]])
    """
    kinds = [*getattr(batch, "node_types", ()), *getattr(batch, "edge_types", ())]
    stores = {"": batch, **{f" of {kind!r}": batch[kind] for kind in kinds}}
    masks, sets = Masks([], []), {}
    for label, store in stores.items():
        sizes = {}
        for level in ("node", "edge", "face", "graph"):
            if (mask := getattr(store, f"{level}_mask", None)) is not None:
                masks.real.append(mask)
                sizes[level] = len(mask)
        if "edge" not in sizes and (edges := getattr(store, "edge_index", None)) is not None:
            sizes["edge"] = edges.shape[1]
        sets.update({f"{level}s{label}": size for level, size in sizes.items()})
        if "node" in sizes and getattr(store, "ptr", None) is not None:
            masks.vectors.append((store.batch, store.ptr))
    if getattr(batch, "graph_mask", None) is None:
        raise ValueError("This batch has no 'graph_mask'. Pad it first, by pad_to.")
    for mask in masks.real:
        if len(alike := [name for name, size in sets.items() if size == len(mask)]) > 1:
            raise ValueError(
                f"The batch has {len(mask)} {' and as many '.join(alike)}. Pad each set to a size of its own, since "
                "a tensor's rows must tell which set it belongs to."
            )
    return masking(masks)


def _is_guarded(module: torch.nn.Module) -> bool:
    return has_own_parameters(module) and not isinstance(module, torch.nn.BatchNorm1d)  # which guards itself


def _before(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    guard = guarded if isinstance(module, (torch.nn.Linear, Linear)) else guarded_apart
    return tuple(guard(each) for each in args) if _is_guarded(module) and torch.is_grad_enabled() else None


def _after(module: torch.nn.Module, args: Any, out: Any) -> Any:
    is_needed = torch.is_grad_enabled() or (Active.masks is not None and Active.masks.is_loud)
    return guarded_result(out) if _is_guarded(module) and is_needed else None


@functools.cache  # torch.compile compiles again for another function object
def _standing_in(function: Callable[..., Any], plain: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(plain, *args, **kwargs)


_REPLACED = [(F, "batch_norm", norms.batch_norm), *((each, "forward", norms.graph_norm) for each in norms.GRAPH_NORMS)]


@contextlib.contextmanager
def masking(masks: Masks) -> Iterator[None]:
    """`ignore_padding` for known masks. An inner block takes the place of an outer one."""
    with contextlib.ExitStack() as stack:
        if Active.masks is None:
            for owner, name, function in _REPLACED:
                plain = getattr(owner, name)
                stack.callback(setattr, owner, name, plain)
                setattr(owner, name, _standing_in(function, plain))
            stack.enter_context(hooking_all_modules(_before, _after))
        stack.callback(setattr, Active, "masks", Active.masks)
        Active.masks = masks
        yield
