"""What tdgraph needs to know of the insides of Lightning, Accelerate and torchdata. None is imported.

They offer no hook for a loader or a batch of another library, so a few of their calls are told by the caller.
tests/loading/test_frameworks.py and test_distributed.py run each of them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")  # type: ignore[no-any-return]


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and _module(frame).endswith(module)


def _callers() -> Iterator[FrameType]:
    """From the caller of this module outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _module(frame) != __name__:
            yield frame
        frame = frame.f_back


class Rebuild(NamedTuple):
    """The loader that Accelerate is building."""

    processes: int  # that it shards for
    is_stateful: bool


def accelerate_rebuild() -> Rebuild | None:
    """None unless the function that asks was called by `accelerator.prepare` or by `skip_first_batches`."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:  # a frame of its own until Python 3.12
        frame = frame.f_back
    if _is_in(frame, "accelerate.data_loader", "prepare_data_loader"):
        return Rebuild(frame.f_locals["num_processes"] or 1, bool(frame.f_locals.get("use_stateful_dataloader")))
    return Rebuild(1, False) if _is_in(frame, "accelerate.data_loader", "skip_first_batches") else None


def receiving_collate_fn() -> Any:
    """If the function that asks was called by a torch loader, the `collate_fn` that will be given its result."""
    frame = sys._getframe(2)
    return frame.f_locals["self"].collate_fn if _is_in(frame, "data._utils.fetch", "fetch") else None


def torchdata_position() -> int:
    """If tdgraph was called by a `StatefulDataLoader` that is resuming, the batches that it had drawn. Else 0."""
    frame = next(each for each in _callers() if not _module(each).startswith("tdgraph.") or each.f_back is None)
    resumes = any(_is_in(frame, ".stateful_dataloader", name) for name in ("load_state_dict", "_restore_main_state"))
    return getattr(frame.f_locals["self"], "_sampler_iter_yielded", 0) if resumes else 0


def lightning_asks_batch_size() -> bool:
    """Whether the function that asks was called by `self.log`, to find the length of a batch's first tensor."""
    return _is_in(sys._getframe(2), ".utilities.data", "_extract_batch_size")


def lightning_fetches_to_train() -> bool:
    """Whether Lightning is asking for batches to train on, and not for those of a validation within the training."""
    loops = (name.rpartition(".")[2] for name in map(_module, _callers()) if "lightning." in name and ".loops." in name)
    if next(loops, None) != "fetchers":
        return False
    return next((name for name in loops if name != "fetchers"), None) in ("fit_loop", "training_epoch_loop")


def lightning_is_saving() -> bool:
    """Whether `Trainer.save_checkpoint` is collecting its loaders' states. All ranks do, and rank 0's is kept."""
    collects = False
    for frame in _callers():
        collects = collects or _is_in(frame, ".utilities.combined_loader", "_state_dicts")
        if _is_in(frame, ".trainer.trainer", "save_checkpoint"):
            return collects
    return False
