"""How a transform reports a graph that it cannot take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tdgraph.ops.errors import BadGraph as BadGraph


class NoBatchedForm(Exception):
    """These graphs must go to PyG's transform, one by one. The message says why."""


@contextlib.contextmanager
def numbered(numbers: Sequence[Any]) -> Iterator[None]:
    """Messages call graph i by `numbers[i]`."""
    try:
        yield
    except BadGraph as error:
        raise BadGraph(error.text, numbers[error.graph]).with_traceback(error.__traceback__) from None
