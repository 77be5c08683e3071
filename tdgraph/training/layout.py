"""Which set each tensor of a PyG `Batch` belongs to, and the sizes to pad those sets to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph.batch.convert import read_any
from tdgraph.internals import pyg
from tdgraph.packed.keys import GRAPH, SetKey, Store, own_set

Counts = dict[SetKey, int]  # the rows of each set
HEADROOM, MOST_WASTE = 0.06, 0.15
TIGHT_SIZES, MOST_SIZES = 4, 8  # up to the first, a size is added to save waste; then only for a batch that fits none
MOST_DEGREE = 16  # of a padding node, or twice the mean of the real ones


class Column(NamedTuple):
    """A tensor of the batch, which has an entry along `dim` for each row of `set`."""

    store: Store
    name: str
    set: SetKey
    dim: int
    dtype: torch.dtype
    others: tuple[int, ...]  # its shape without `dim`
    points_to: tuple[SetKey, ...] = ()
    kind: str = ""  # "owners" for a `batch` vector; "offsets" for a `ptr`, which has an entry for each graph instead

    def shape(self, counts: Counts) -> tuple[int, ...]:
        rows = counts[GRAPH] + 1 if self.kind == "offsets" else counts[self.set]
        return (*self.others[: self.dim], rows, *self.others[self.dim :])


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested and value.dim() > 0


class Layout:
    """What is learned from one batch, and holds for those like it. Fields that are no plain tensors are left out.

    Attributes:
        tied: the further sets with the same number of rows in each graph, as a cell has three. They keep that ratio.
    """

    def __init__(self, batch: Any) -> None:
        packed, fields = read_any(batch, None)[0], pyg.mappings(batch)
        roles, self.data_class = packed.schema.roles, packed.schema.data_class
        self.names = {store: set(mapping) for store, mapping in fields.items()}
        self.columns: list[Column] = []
        for store, mapping in fields.items():
            for name, value in mapping.items():
                base, _, suffix = name.rpartition("_")
                kind = {"batch": "owners", "ptr": "offsets"}.get(suffix, "") if not base or base in mapping else ""
                role = roles.get((store, base if kind else name))
                if not _is_plain(value) or (role is None and (base or not kind)):
                    continue
                rows, dim = own_set(store) if role is None else role.set, 0 if kind or role is None else role.dim
                others = (*value.shape[:dim], *value.shape[dim + 1 :])
                targets = () if kind or role is None else role.points_to
                self.columns.append(Column(store, name, rows, dim, value.dtype, others, targets, kind))
        self.links = {(each.set, target) for each in self.columns for target in each.points_to}
        self.tied = {
            key: int(lengths[0])
            for key in {each.set for each in self.columns} - {target for _, target in self.links}
            if key[0] not in ("node", "edge", "graph") and (lengths := packed.lengths(key)).min() == lengths.max() > 1
        }

    def measure(self, batch: Any) -> Counts | None:
        """None if `batch` has another layout."""
        fields, counts = pyg.mappings(batch), {GRAPH: batch.num_graphs}
        if pyg.graph_class(batch) is not self.data_class or fields.keys() != self.names.keys():
            return None
        if any(mapping.keys() != self.names[store] for store, mapping in fields.items()):
            return None
        for each in self.columns:
            value = fields[each.store][each.name]
            if not _is_plain(value) or value.dim() <= each.dim or value.dtype is not each.dtype:
                return None
            if each.kind != "offsets":
                counts.setdefault(each.set, value.shape[each.dim])
            if value.shape != each.shape(counts):
                return None
        is_tied = all(counts[key] == rows * counts[GRAPH] for key, rows in self.tied.items())
        return counts if is_tied and all(target in counts for _, target in self.links) else None

    def fits(self, counts: Counts, size: Counts) -> bool:
        """Each set needs a spare row, and padding edges need enough spare nodes to form no loop and no hub."""
        spare = {key: size[key] - count for key, count in counts.items()}
        return min(spare.values()) > 0 and all(
            (spare[target] > 1 or target == GRAPH)
            and spare[rows] <= spare[target] * max(MOST_DEGREE, 2 * size[rows] / size[target])
            for rows, target in self.links
        )

    def choose(self, counts: Counts, sizes: Sequence[Counts]) -> Counts | None:
        """The smallest of `sizes` that suits, or a new size, or None when there are too many already."""
        best = min(
            (each for each in sizes if self.fits(counts, each)), key=lambda each: sum(each.values()), default=None
        )
        if best is not None and len(sizes) < TIGHT_SIZES:
            waste = sum(best.values()) - sum(counts.values())
            return (
                best if waste <= MOST_WASTE * sum(best.values()) + 16 * len(counts) else self._around(counts, 1, False)
            )
        if best is not None or len(sizes) >= MOST_SIZES:
            return best
        # If only the graphs are too many, as under a budget, their number varies.
        varies = any(self.fits(counts, each | self._of_graphs(counts[GRAPH] + 1)) for each in sizes)
        return self._around(counts, max(len(sizes) - TIGHT_SIZES + 2, 1), varies)

    def _of_graphs(self, graphs: int) -> Counts:
        return {GRAPH: graphs, **{key: rows * graphs for key, rows in self.tied.items()}}

    def _around(self, counts: Counts, factor: int, varies: bool) -> Counts:
        """No two sets get the same size, but for tied ones, whose padding then has the same rows."""
        size = self._of_graphs(math.ceil(counts[GRAPH] * (1.25 if varies else 1)) + 1)
        for key in [key for key in counts if key not in size]:
            rows = (math.ceil(counts[key] * (1 + factor * HEADROOM)) + 9) // 8 * 8
            while rows in size.values():
                rows += 8
            size[key] = rows
        return size
