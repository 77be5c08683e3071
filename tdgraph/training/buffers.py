"""The fixed memory of one padded size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph import ops
from tdgraph.internals import pyg
from tdgraph.nn.masks import Masks
from tdgraph.ops.segments import upload
from tdgraph.packed.indices import along_rows
from tdgraph.packed.keys import GRAPH, NODE, own_set, set_name
from tdgraph.training.layout import Column, Counts, Layout


def filler(shape: Sequence[int]) -> Tensor:
    """Fixed values between 0.5 and 1.5, in no pattern. So no distance, angle or norm of them is degenerate."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32) + 0.5


class Buffers:
    """`fill` copies a batch in. `padded` then works on the device alone, so it can be a part of a CUDA graph.

    All padding rows belong to the last graph. Their floats are a `filler`, and their indices point to padding. Their
    other integers are zeros, or what an earlier batch left there.
    """

    def __init__(self, layout: Layout, size: Counts, device: torch.device) -> None:
        self.layout, self.size, self.counts, self.device = layout, size, size, device
        self.tensors = [torch.zeros(each.shape(size), dtype=each.dtype, device=device) for each in layout.columns]
        self._fillers = [
            filler(each.shape).to(each) if each.is_floating_point() and not own.points_to else None
            for own, each in zip(layout.columns, self.tensors)
        ]
        self._counts = torch.zeros(len(size), dtype=torch.int64, device=device)
        self._places = torch.arange(max(size.values()) + 1, device=device)
        self._sets = {rows: key for key, rows in size.items()}

    def fill(self, batch: Any, counts: Counts) -> None:
        fields, self.counts = pyg.mappings(batch), counts
        for each, buffer in zip(self.layout.columns, self.tensors):
            value = fields[each.store][each.name]
            value = value.as_tensor() if hasattr(value, "as_tensor") else value
            buffer.narrow(each.dim, 0, value.shape[each.dim]).copy_(value, non_blocking=buffer.is_cuda)
        self._counts.copy_(upload(np.array([counts[key] for key in self.size]), self.device))

    def padded(self, pools: bool) -> tuple[Any, Masks]:
        """A `Batch` of new tensor objects, and its masks. With `pools`, it has `pool` and `broadcast` for its nodes."""
        counts = dict(zip(self.size, self._counts.unbind()))
        real = {key: self._places[:rows] < counts[key] for key, rows in self.size.items()}
        fields: pyg.Mappings = {store: {} for store in self.layout.names}
        for each, buffer, spare in zip(self.layout.columns, self.tensors, self._fillers):
            if each.kind == "offsets":
                places = self._places[: len(buffer)]
                later = torch.where(places < self.size[GRAPH], counts[each.set], self.size[each.set])
                buffer = torch.where(places <= counts[GRAPH], buffer, later.to(buffer.dtype))
            elif each.kind == "owners":
                buffer = torch.where(real[each.set], buffer, self.size[GRAPH] - 1)
            elif each.points_to or spare is not None:
                spare = self._spread(each, buffer, counts) if spare is None else spare
                buffer = torch.where(along_rows([real[each.set]], buffer, each.dim), buffer, spare.to(buffer.dtype))
            fields[each.store][each.name] = buffer.detach()
        vectors = []
        for store, own in fields.items():
            if "num_nodes" in self.layout.names[store]:
                own["num_nodes"] = self.size.get(own_set(store), 0)
            names = [each.name for each in self.layout.columns if each.store == store and each.kind == "owners"]
            vectors += [(own[name], own[twin]) for name in names if (twin := name.removesuffix("batch") + "ptr") in own]
        batch = self._batch(fields, self.size[GRAPH])
        if pools and (ptr := fields[None].get("ptr")) is not None:
            vars(batch)["pool"] = lambda values, reduce="sum": ops.segment_reduce(
                batch[values] if isinstance(values, str) else values, ptr, reduce
            )
            vars(batch)["broadcast"] = functools.partial(ops.segment_broadcast, ptr=ptr, size=self.size[NODE])
        return batch, Masks(list(real.values()), vectors)

    def _spread(self, column: Column, buffer: Tensor, counts: dict[Any, Tensor]) -> Tensor:
        """The padding of an index goes round the spare rows of its target, and an edge joins two neighbours there."""
        places = along_rows([self._places[: buffer.shape[column.dim]]], buffer, column.dim)
        shape = column.shape({column.set: 1})
        places = places + torch.arange(math.prod(shape), device=self.device).view(shape)
        ends = [counts[key] + places % (self.size[key] - counts[key]) for key in column.points_to]
        across = 1 - column.dim
        return (
            ends[0] if len(ends) == 1 else torch.stack([end.select(across, at) for at, end in enumerate(ends)], across)
        )

    def graph_fields(self) -> Any:
        """A `Batch` with the real graphs' own fields, and no nodes or edges."""
        fields: pyg.Mappings = {store: {} for store in self.layout.names}
        for each, buffer in zip(self.layout.columns, self.tensors):
            if self.follows_graphs(self.size[each.set]) and not each.kind:
                fields[each.store][each.name] = buffer.narrow(each.dim, 0, self.counts[each.set])
        return self._batch(fields, self.counts[GRAPH])

    def _batch(self, fields: pyg.Mappings, graphs: int) -> Any:
        return pyg.build_batch(self.layout.data_class, fields, graphs, {None: {}}, {None: {}}, {})

    def __str__(self) -> str:
        return ", ".join(f"{rows} {set_name(key)}" for key, rows in self.size.items())

    def follows_graphs(self, rows: int) -> bool:
        """Whether the real share of a tensor with so many rows depends on the number of graphs alone."""
        return (key := self._sets.get(rows, GRAPH)) == GRAPH or key in self.layout.tied

    def real(self, value: Any) -> Any:
        """The real rows of a tensor of a padded set. Any other value as it is."""
        is_padded = isinstance(value, Tensor) and value.dim() and len(value) in self._sets
        return value[: self.counts[self._sets[len(value)]]] if is_padded else value
