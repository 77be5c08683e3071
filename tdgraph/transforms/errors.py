"""How a transform reports a graph that it cannot take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class BadGraph(ValueError):
    """`text` says "{graph}" where it names the graph, since only the caller knows its number in the data set."""

    def __init__(self, text: str, graph: int = 0) -> None:
        super().__init__(text.replace("{graph}", f"graph {graph}"))
        self.text, self.graph = text, graph


class NoBatchedForm(Exception):
    """These graphs must go to PyG's transform, one by one. The message says why."""


@contextlib.contextmanager
def numbered(numbers: Sequence[Any]) -> Iterator[None]:
    """Messages call graph i by `numbers[i]`."""
    try:
        yield
    except BadGraph as error:
        raise BadGraph(error.text, numbers[error.graph]).with_traceback(error.__traceback__) from None
