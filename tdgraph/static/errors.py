"""Why a call cannot be replayed, and which line of the user's it comes from."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

LIBRARIES = frozenset({"torch", "torch_geometric", "tdgraph", "tensordict", "numpy", "numba", "sympy", "triton"})
LIBRARIES |= sys.stdlib_module_names - {"__main__", "test"}


class Line(NamedTuple):
    """The innermost line of the user's code, and the innermost function of PyG's that it called, if any."""

    file: str = ""
    number: int = 0
    within: str = ""

    def __str__(self) -> str:
        parts = [f"{self.file}:{self.number}" if self.file else "", self.within and f"in PyG's {self.within}"]
        return ", ".join(filter(None, parts))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def current_line() -> Line:
    frame: FrameType | None = sys._getframe(1)
    within = ""
    while frame is not None:
        if (package := package_of(frame)) not in LIBRARIES:
            return Line(frame.f_code.co_filename, frame.f_lineno, within)
        if package == "torch_geometric" and not within:
            within = frame.f_code.co_name
        frame = frame.f_back
    return Line(within=within)


class CannotReplay(RuntimeError):
    """The model does something that a replay cannot follow.

    Args:
        fault: what it does, as the rest of a sentence that begins with "it".
        remedy: what to write instead.
    """

    def __init__(self, fault: str, remedy: str = "", line: Line | None = None) -> None:
        super().__init__(fault)
        self.fault, self.remedy, self.line = fault, remedy, line

    def __str__(self) -> str:
        place = f" ({self.line})" if self.line and str(self.line) else ""
        return f"The model cannot be replayed: it {self.fault}{place}. {self.remedy}".rstrip()


def no_rule(what: str, line: Line | None = None) -> CannotReplay:
    remedy = "Write it with other operations, or move it out of the model's forward, into the loss or the loader."
    return CannotReplay(f"calls {what}, for which there is no padding rule", remedy, line)
