"""Pack the source of a `GraphDataset` without freezing one draw of a random transform."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch.utils.data import Dataset as TorchDataset
from torch_geometric.data import Dataset

from tdgraph.batch.convert import read_any
from tdgraph.packed.model import Packed
from tdgraph.pyg.read import overrides
from tdgraph.pyg.snapshot import snapshot

PROBES = 16  # graphs that are transformed twice, for a transform with a generator of its own


def _random_state() -> list[Any]:
    _, keys, *position = np.random.get_state()
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [random.getstate(), np.asarray(keys).tobytes(), position, *map(_bytes, (torch.get_rng_state(), *devices))]


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _split(source: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The data set without its transform, and that transform."""
    if type(source) is Subset:
        plain, transform = _split(source.dataset)
        return Subset(plain, source.indices), transform
    if not isinstance(source, Dataset) or source.transform is None or overrides(source, Dataset, "__getitem__"):
        return source, None
    plain = copy.copy(source)
    plain.transform = None
    return plain, source.transform


def _is_random(source: Any) -> bool:
    """Whether its transform draws numbers or gives two results, on copies of a few graphs."""
    if isinstance(source, ConcatDataset):
        return any(map(_is_random, source.datasets))
    plain, transform = _split(source)
    if transform is None:
        return type(source) is Subset and _is_random(source.dataset)

    def result(graph: Any) -> dict[Any, bytes]:
        tensors = read_any(transform(snapshot(graph)), None)[0].tensors()
        return {key: _bytes(tensor) for key, tensor in tensors.items()}

    graphs, before = [plain[at] for at in range(min(len(plain), PROBES))], _random_state()
    return any(result(graph) != result(graph) for graph in graphs) or _random_state() != before


def read_source(source: Any) -> tuple[Packed, Callable[[Any], Any] | None]:
    """Its graphs, and its transform if that is random and so has not been applied."""
    if not isinstance(source, TorchDataset) or isinstance(source, IterableDataset):
        return read_any(source, None)[0], None
    if not _is_random(source):
        before, packed = _random_state(), read_any(source, None)[0]
        if _random_state() == before:
            return packed, None
    plain, transform = _split(source)
    if transform is None:
        raise ValueError(
            f"This {type(source).__name__} draws random numbers as it is read, and a GraphDataset would keep one draw. "
            "Pass the random part as transform=, or write GraphDataset(GraphBatch.from_pyg(source)) for one draw."
        )
    return read_source(plain)[0], transform
