"""The first tags: which set each field of a padded batch belongs to, and which sets its indices count in."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from tdgraph.internals import pyg
from tdgraph.nn.masks import Tracker
from tdgraph.nn.provenance import Axis, Tag


def mark_fields(tracker: Tracker, batch: Any) -> None:
    """Tag the tensors of a padded `Batch` or `GraphBatch`."""
    (_mark_packed if hasattr(type(batch), "_current") else _mark_pyg)(tracker, batch)


def _mask(ptr: Tensor, size: int, graphs: Tensor) -> Tensor:
    """bool [size]: the rows of the real graphs, for a set with the offsets `ptr`."""
    return torch.arange(size, device=graphs.device) < ptr.to(graphs.device)[graphs.sum()[None]]


def _mark_vector(tracker: Tracker, vector: Tensor, ptr: Tensor, rows: Tensor, graphs: Tensor) -> None:
    tracker.mark(vector, Tag((Axis(0, rows),), (graphs,)))
    tracker.mark(ptr, Tag(targets=(graphs,)))
    tracker.vectors.append((vector, ptr))


def _mark_packed(tracker: Tracker, batch: Any) -> None:
    packed, graphs = batch._current(), batch.graph_mask
    masks = {key: _mask(rows.ptr, rows.total, graphs) for key, rows in packed.segments.items()}
    tracker.sets += masks.values()
    for key, rows in packed.segments.items():
        _mark_vector(tracker, rows.index, rows.ptr, masks[key], masks["graph", None])
    for key, column in packed.tensors().items():
        role = packed.schema.roles[key]
        axes = (Axis(role.dim % column.dim(), masks[role.set]),)
        tracker.mark(column, Tag(axes))
        if role.points_to:
            with contextlib.suppress(IndexError, ValueError):  # it is raised again if the model reads this field
                tracker.mark(batch._index(packed, key), Tag(axes, tuple(masks[target] for target in role.points_to)))


def _mark_pyg(tracker: Tracker, batch: Any) -> None:
    """A field's set is known by the slices that collation recorded. One that was assigned since has only its length."""
    graphs, stores, (_, all_slices, _) = batch.graph_mask, pyg.stores(batch), pyg.bookkeeping(batch)
    masks = {tuple(range(len(graphs) + 1)): graphs}

    def mask_of(ptr: Tensor) -> Tensor:
        if (offsets := tuple(ptr.tolist())) not in masks:
            masks[offsets] = _mask(ptr, offsets[-1], graphs)
        return masks[offsets]

    def recorded(kind: Any) -> dict[str, Any]:
        return all_slices if kind is None else all_slices.get(kind, {})

    def set_mask(kind: Any, level: str) -> Tensor | None:
        store, cuts = stores[kind], recorded(kind)
        for name in (f"{level}_mask", *(("x", "pos") if level == "node" else ("edge_index",))):
            if isinstance(cuts.get(name), Tensor):
                return mask_of(cuts[name])
        if f"{level}_mask" in store:
            return store[f"{level}_mask"]
        return mask_of(store["ptr"]) if level == "node" and "ptr" in store else None

    def mark(kind: Any, name: str, value: Any, cuts: Any) -> None:
        if isinstance(value, dict):
            for key, part in value.items():
                mark(kind, key, part, cuts.get(key) if isinstance(cuts, dict) else None)
        elif isinstance(value, (list, tuple)) and isinstance(cuts, list):
            for part, part_cuts in zip(value, cuts):
                mark(kind, name, part, part_cuts)
        elif isinstance(value, Tensor) and value.dim() and value.layout is torch.strided:
            dim = (batch.__cat_dim__(name, value, stores[kind]) or 0) % value.dim()
            if isinstance(cuts, Tensor) and cuts.dim() == 1 and int(cuts[-1]) == value.shape[dim]:
                fits = [mask_of(cuts)]
            else:
                known = [set_mask(kind, "node"), set_mask(kind, "edge"), graphs]
                fits = [mask for mask in known if mask is not None and len(mask) == value.shape[dim]]
            ends = [set_mask(end, "node") for end in (kind[::2] if isinstance(kind, tuple) else [kind])]
            targets = tuple(end for end in ends if end is not None) if name == "edge_index" else ()
            if len(fits) == 1:
                tracker.mark(value, Tag((Axis(dim, fits[0]),), targets if len(targets) == len(ends) else ()))
            elif fits or name == "edge_index":
                tracker.mark(value, Tag(lost=f"the field {name}, which was assigned after padding"))

    for kind, store in stores.items():
        for name, value in store.items():
            mark(kind, name, value, recorded(kind).get(name))
        if "ptr" in store and "batch" in store and (nodes := set_mask(kind, "node")) is not None:
            _mark_vector(tracker, store["batch"], store["ptr"], nodes, graphs)
        for name in recorded(kind):
            if f"{name}_batch" in store and f"{name}_ptr" in store:
                _mark_vector(
                    tracker, store[f"{name}_batch"], store[f"{name}_ptr"], mask_of(recorded(kind)[name]), graphs
                )
    tracker.sets += masks.values()
