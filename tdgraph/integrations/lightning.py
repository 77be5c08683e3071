"""Lightning's `Trainer`.

It uses these protocols of the loader:

- It builds a loader again from the attributes that are named like its arguments, to add a `DistributedSampler`.
- It calls `set_epoch` on the `sampler` of a batch sampler, after `iter(loader)`.
- Its checkpoints hold the loader's `state_dict`.

Its hooks reach only modules and callbacks, so a loader or a batch learns the rest from the call stack.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from tdgraph.integrations.callers import callers, is_in, module_of


def is_inferring_batch_size() -> bool:
    """Whether the function that asks was called by `self.log`, to find the length of a batch's first tensor."""
    return is_in(sys._getframe(2), ".utilities.data", "_extract_batch_size")


def batch_size_tensors(batch: Any) -> Iterator[Tensor]:
    """What `self.log` must find in a `GraphBatch`, to weight a mean by the number of real graphs."""
    count = int(batch.graph_mask.sum()) if "graph_mask" in batch else batch.num_graphs
    return iter([torch.empty(count, 0, device="meta")])


def is_fetching_to_train() -> bool:
    """Whether Lightning is asking for batches to train on, and not for those of a validation within the training."""
    modules = map(module_of, callers())
    loops = (name.rpartition(".")[2] for name in modules if "lightning." in name and ".loops." in name)
    if next(loops, None) != "fetchers":
        return False
    return next((name for name in loops if name != "fetchers"), None) in ("fit_loop", "training_epoch_loop")


def is_saving() -> bool:
    """Whether `Trainer.save_checkpoint` is collecting its loaders' states."""
    collects = False
    for frame in callers():
        collects = collects or is_in(frame, ".utilities.combined_loader", "_state_dicts")
        if is_in(frame, ".trainer.trainer", "save_checkpoint"):
            return collects
    return False


def holds_a_batch(length: int | None, delivered: int) -> bool:
    """Whether it has yet to train on the last batch that it took. It reads ahead in a loader that has no length."""
    return length is None and delivered > 0


def with_all_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """All ranks collect their states, but the checkpoint keeps rank 0's. So each gets the others' too, as "ranks"."""
    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
        return state
    ranks: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(ranks, state)
    return {**state, "ranks": ranks}


def check_optimizer(optimizer: Any) -> None:
    """Raise for the wrapper that `LightningModule.optimizers()` returns."""
    if any(base.__name__ == "LightningOptimizer" for base in type(optimizer).__mro__):
        raise TypeError(
            "TrainStep cannot step a Lightning optimizer, since Lightning would not synchronize the gradients. "
            "Keep Lightning's loop, and call tdgraph.capture(model) instead."
        )
