"""Pack any source of graphs, `GraphBatch` among them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from tdgraph.batch.core import Core
from tdgraph.packed.field import Fields, IfPresent, check_declarations, has_fills, with_defaults
from tdgraph.packed.fill import filled_alike
from tdgraph.packed.join import cat
from tdgraph.packed.model import Packed
from tdgraph.pyg import read
from tdgraph.pyg.chains import steps_of
from tdgraph.pyg.snapshot import snapshot


@snapshot.register(Core)
def _snapshot(batch: Core) -> Core:
    packed = batch._current()
    return batch._like(packed.updated(columns={key: snapshot(column) for key, column in packed.columns.items()}))


class Stored:
    """A data set that keeps its graphs packed."""

    transform: Any
    info: dict[str, Any]

    def _why_not_packed(self) -> str:
        """Why its graphs must be fetched one by one, or ""."""
        raise NotImplementedError

    def _declarations(self) -> Fields:
        """Its declared roles, which its separate graphs cannot carry."""
        raise NotImplementedError

    def _runs(self, size: int) -> Iterator[Packed]:
        """Its graphs before the transform, in at least one run of at most `size`."""
        raise NotImplementedError


def infos_of(source: Any) -> list[Mapping[Any, Any]]:
    """The `info` of each data set that `source` is, wraps or was taken from."""
    if isinstance(source, Core):
        return list(source._current().schema.infos)
    if isinstance(source, Stored):
        return [copy.copy(source.info)]
    if isinstance(source, Subset):
        return infos_of(source.dataset)
    return [info for part in source.datasets for info in infos_of(part)] if isinstance(source, ConcatDataset) else []


def read_any(given: Any, fields: Fields | None) -> tuple[Packed, bool]:
    """The graphs of `given`, and whether it is a single one."""
    packed, single = _read(given, fields)
    return packed.with_infos(infos_of(given) or packed.schema.infos), single


def read_all(given: Any, fields: Fields | None) -> tuple[Packed, bool]:
    """As `read_any`, where no further graphs will come, so that one of these must have each declared field."""
    packed, single = read_any(given, fields)
    if has_fills(fields) and len(packed):
        check_declarations(fields, packed.schema.roles, are_all=True)
    return packed, single


def _read(given: Any, fields: Fields | None) -> tuple[Packed, bool]:
    if isinstance(given, Core):
        return read.redeclare(given._current(), fields), given._single
    if isinstance(given, Stored) and not given._why_not_packed():
        runs = list(given._runs(sys.maxsize))
        return _transformed(
            read.redeclare(runs[0] if len(runs) == 1 else cat(runs), IfPresent(fields or {})), given, fields
        ), False
    if isinstance(given, Stored):
        fields = with_defaults(fields, given._declarations())
    given = read.as_pyg(given)
    if read.is_one_graph(given):
        return read.read(given, fields), True
    if read.is_packed(given):
        return read.read(given, fields), False
    if not read.why_not_packed(given, transformed=True):
        return _transformed(read.read(given, IfPresent(fields or {})), given, fields), False
    samples = list(read.samples(given))
    if not any(issubclass(kind, (Core, read.Batch)) for kind in set(map(type, samples))):
        return read.read(samples, fields), False
    return cat(filled_alike([read_any(sample, fields)[0] for sample in samples], fields)), False


def _transformed(packed: Packed, dataset: Any, fields: Fields | None) -> Packed:
    for step in steps_of(dataset.transform):
        packed = step._run(packed)
    return read.redeclare(packed, fields)
