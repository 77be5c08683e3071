"""How far each iterator of a loader has come, and which of them a checkpoint describes."""

from __future__ import annotations

import weakref
from typing import Any

from tdgraph.loading.sampling import ResumableSampler


class Progress:
    """The position of one iterator. It outlives the iterator, and so must not hold its workers."""

    def __init__(self, iterator: Any, resumable: ResumableSampler | None, delivered: int) -> None:
        self.iterator, self.resumable, self.delivered = weakref.ref(iterator), resumable, delivered
        self.first, self.has_ended = delivered, False

    @property
    def is_alive(self) -> bool:
        return self.iterator() is not None

    @property
    def is_peek(self) -> bool:
        """Whether it gave at most one batch, as for `next(iter(loader))`."""
        return self.delivered - self.first <= 1

    def is_unfinished(self, length: int | None) -> bool:
        """Trainers stop at the last of `length` batches, and never see the iterator end."""
        return not self.has_ended and (self.resumable is None or length is None or self.delivered < length)


class ProgressTracker:
    """The iterators of one loader.

    Attributes:
        latest: the one that was used last.
        earlier: those before it that may go on, the latest first.
        training: the latest that a trainer trained on, if the trainer tells that from a validation.
    """

    def __init__(self) -> None:
        self.latest: Progress | None = None
        self.earlier: list[Progress] = []
        self.training: Progress | None = None

    def activate(self, progress: Progress) -> None:
        others = filter(None, (self.latest, *self.earlier))
        self.latest, self.earlier = progress, [other for other in others if other is not progress and other.is_alive]

    def current(self, length: int | None, of_training: bool) -> Progress | None:
        """The iterator to resume: the latest, or the one that it interrupted if it is over or was a dropped peek."""
        if of_training and self.training is not None:
            return self.training if self.training.is_unfinished(length) else None
        latest = self.latest if self.latest is not None and self.latest.is_unfinished(length) else None
        if latest is not None and (latest.is_alive or not latest.is_peek):
            return latest
        running = (other for other in self.earlier if other.is_alive and not other.is_peek)
        return next((other for other in running if other.is_unfinished(length)), latest)
