"""What a worker sends to the main process."""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from tdgraph.disk.pickling import keep_molecules_whole
from tdgraph.loading.collater import leaves, map_leaves
from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.transformed import Untransformed
from tdgraph.packed.keys import field_name


class _Pickled:
    """Unpickles as `value`. A worker's queue pickles on a thread of its own, where an error would be a hang."""

    def __init__(self, value: Any) -> None:
        self.pickled = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def for_transport(fetched: Any) -> Any:
    """In a worker, put each `PackedBatch` in one block of shared memory. torch would take one for each tensor."""
    if get_worker_info() is None:
        return fetched
    keep_molecules_whole()  # the data set may import RDKit only now
    fetched = map_leaves(
        lambda value: value.bundle(shared=True) if isinstance(value, (PackedBatch, Untransformed)) else value, fetched
    )
    try:
        return _Pickled(fetched)
    except Exception as error:
        raise RuntimeError(f"{_unpicklable_field(fetched)}. Change that, or use num_workers=0.") from error


def _unpicklable_field(fetched: Any) -> str:
    if isinstance(fetched, Untransformed):
        try:
            ForkingPickler.dumps([group.steps for group in fetched.groups])
        except Exception:
            return "The data set's transform cannot be pickled, so it cannot leave a worker for the main process"
        fetched = [group.graphs for group in fetched.groups]
    for part in leaves(fetched):
        for key, column in part.packed.columns.items() if isinstance(part, PackedBatch) else ():
            if isinstance(column, Tensor):
                if column.requires_grad:
                    return f"{field_name(key)} requires a gradient, which cannot reach back into a worker"
                continue
            try:
                ForkingPickler.dumps(column)
            except Exception:
                return f"{field_name(key)} cannot be pickled, so it cannot leave a worker"
    return "A part of the batch cannot be pickled, so it cannot leave a worker"
