"""torchdata's `StatefulDataLoader`.

It resumes a `BudgetSampler` through the `state_dict` and `load_state_dict` of that sampler's iterator.
"""

from __future__ import annotations

from tdgraph.integrations.callers import callers, is_in, module_of


def resumed_position() -> int:
    """If tdgraph was called by a `StatefulDataLoader` that is resuming, the batches that it had drawn. Else 0.

    A checkpoint from tdgraph 0.1.0 has no state for the iterator. torchdata then neither skips batches nor tells the
    iterator of its position.
    """
    frame = next(frame for frame in callers() if not module_of(frame).startswith("tdgraph.") or frame.f_back is None)
    resumes = any(is_in(frame, ".stateful_dataloader", name) for name in ("load_state_dict", "_restore_main_state"))
    return getattr(frame.f_locals["self"], "_sampler_iter_yielded", 0) if resumes else 0


def mark_stateless(dataset_class: type) -> None:
    """torchdata saves the state of any data set that has a `load_state_dict`, which TensorClass defines."""
    dataset_class.load_state_dict = None  # type: ignore[attr-defined]
