"""Take a transform apart into its steps, and tell which of them can run on packed graphs."""

from __future__ import annotations

from typing import Any

from torch_geometric.transforms import Compose

from tdgraph.packed.model import Packed


class PackedStep:
    """What the layers below `tdgraph.transforms` know of a `BatchTransform`."""

    def _takes_batches(self) -> bool:
        """Whether a whole batch gives what each of its graphs would."""
        return True

    def _run(self, packed: Packed) -> Packed:
        raise NotImplementedError

    def _steps(self) -> list[Any] | None:
        """Its parts, if it does nothing but call them in turn."""
        return None


def steps_of(transform: Any) -> list[Any]:
    """Through either library's `Compose`."""
    if type(transform) is Compose:
        parts = transform.transforms
    else:
        parts = transform._steps() if isinstance(transform, PackedStep) else None
    if parts is None:
        return [] if transform is None else [transform]
    return [step for part in parts for step in steps_of(part)]


def takes_batches(step: Any) -> bool:
    return isinstance(step, PackedStep) and step._takes_batches()


def split_chain(transform: Any) -> tuple[list[Any], list[Any]]:
    """The steps up to the last one that needs single graphs, and the rest."""
    steps = steps_of(transform)
    cut = max((at + 1 for at, step in enumerate(steps) if not takes_batches(step)), default=0)
    return steps[:cut], steps[cut:]
