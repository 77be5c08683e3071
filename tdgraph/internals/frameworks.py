"""What tdgraph needs to know of the insides of Lightning and Accelerate. Neither is imported.

They offer no hook for a loader or a batch of another library, so a few of their calls are told by the caller.
tests/loading/test_frameworks.py and test_distributed.py run each of them.
"""

from __future__ import annotations

import sys
from types import FrameType


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module)


def accelerate_processes() -> int | None:
    """If the function that asks was called by `accelerator.prepare`, the number of processes that it shards for."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:  # a frame of its own until Python 3.12
        frame = frame.f_back
    if not _is_in(frame, "accelerate.data_loader", "prepare_data_loader"):
        return None
    return frame.f_locals["num_processes"] or 1


def lightning_asks_batch_size() -> bool:
    """Whether the function that asks was called by `self.log`, to find the length of a batch's first tensor."""
    return _is_in(sys._getframe(2), ".utilities.data", "_extract_batch_size")


def lightning_is_saving() -> bool:
    """Whether `Trainer.save_checkpoint` is collecting its loaders' states. All ranks do, and rank 0's is kept."""
    frame: FrameType | None = sys._getframe(1)
    collects = False
    while frame is not None:
        collects = collects or _is_in(frame, ".utilities.combined_loader", "_state_dicts")
        if _is_in(frame, ".trainer.trainer", "save_checkpoint"):
            return collects
        frame = frame.f_back
    return False
