"""Read the call stack."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")  # type: ignore[no-any-return]


def is_in(frame: FrameType, module: str, function: str) -> bool:
    """`module` is the end of a dotted name, since Lightning ships under two package names."""
    return frame.f_code.co_name == function and module_of(frame).endswith(module)


def callers() -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
