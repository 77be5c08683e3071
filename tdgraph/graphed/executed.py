"""Which Python code a call runs, and which names that code can read."""

from __future__ import annotations

import contextlib
import datetime
import dis
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from tdgraph.static.errors import LIBRARIES, Line, current_line, package_of

# Whatever runs below these belongs to an import, a compilation or the arithmetic of sizes.
_MACHINERY = frozenset({"importlib", "_frozen_importlib", "numba", "triton", "sympy", "warnings", "logging"})
_FOLLOWED = ("torch_geometric", "torch.nn.", "tdgraph.nn.")  # libraries whose code reads a model's attributes
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HOLDERS = ("threading", "os", "multiprocessing", "collections", "configparser", "argparse", "queue")  # of settings
_CLOCKS = {id(getattr(time, name + unit)) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")}
_TO_TEXT = (torch.SymInt.__repr__.__code__, torch.SymFloat.__repr__.__code__)
_SEEDING = frozenset({"manual_seed", "manual_seed_all", "seed", "set_rng_state", "fork_rng"})


class _Thread(threading.local):
    observer: Executed | None = None


thread = _Thread()


def is_users(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in LIBRARIES and not str(module_name).startswith("namedtuple_")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))


@functools.lru_cache(maxsize=4096)
def attribute_names(code: CodeType) -> frozenset[str]:
    """Strings count, since `getattr` takes them."""
    return frozenset([*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and len(text) < 80)])


class Executed:
    """The code that ran within `observing`, in this thread.

    Attributes:
        code: the user's and that of the libraries that models are made of, each with its globals.
        looked_up: the names that were given to `getattr` or `hasattr`, or that the standard library's code holds.
        originals: the code that each rewritten code object stands for.
        takes_derivatives: `torch.autograd.grad` ran.
        draw: where Python's `random` ran, the clock was read or torch's generator was set, if anywhere.
    """

    def __init__(self) -> None:
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.looked_up: set[str] = set()
        self.originals: dict[CodeType, CodeType] = {}
        self.takes_derivatives = False
        self.draw: tuple[str, Line] | None = None

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        seen: dict[int, CodeType] = {}  # by `id`, since a code object is slow to hash

        def profile(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call":
                if id(function) in _CLOCKS or getattr(function, "__self__", None) is datetime.datetime:
                    self._note_clock(frame, function, base)
            elif event == "call" and id(frame.f_code) not in seen:
                if frame.f_code in _TO_TEXT:
                    return _fix_number(frame)
                seen[id(frame.f_code)] = frame.f_code
                self._note(frame, base)

        base, before, outer = sys._getframe(2), sys.getprofile(), thread.observer
        try:
            thread.observer = self
            sys.setprofile(profile)
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            thread.observer = outer
            if hasattr(before, "enable"):  # cProfile
                before.enable()  # type: ignore[union-attr]

    def _note(self, frame: FrameType, base: FrameType) -> None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_followed = is_users(module) or module.startswith(_FOLLOWED)
        is_drawing = module == "random" or (module in ("torch.random", "torch.cuda.random") and name in _SEEDING)
        self.takes_derivatives |= module == "torch.autograd" and name == "grad" and not _is_called_by_us(frame)
        is_compiled = "__name__" not in frame.f_globals and frame.f_code.co_filename.startswith(
            _PACKAGE
        )  # numba makes up a frame for a kernel
        is_holder = package_of(frame) in _HOLDERS
        if (
            not (is_followed or is_drawing or is_holder)
            or name == "__del__"
            or is_compiled
            or _is_machinery(frame, base)
        ):
            return
        if is_holder:
            self.looked_up.update(frame.f_code.co_names)
        elif is_followed:
            self.add(self.originals.get(frame.f_code, frame.f_code), frame.f_globals)
        elif not _is_called_by_us(frame):
            self.draw = self.draw or (f"{module}.{name}", current_line())

    def _note_clock(self, frame: FrameType, function: Any, base: FrameType) -> None:
        if is_users(frame.f_globals.get("__name__")) and not _is_machinery(frame, base):
            self.draw = self.draw or (f"the clock, by `{function.__name__}`", current_line())

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code.update(dict.fromkeys(nested_code(code), namespace))


def _is_machinery(frame: Any, base: FrameType) -> bool:
    while frame is not None and frame is not base and package_of(frame) not in _MACHINERY:
        frame = frame.f_back
    return frame is not None and frame is not base


def _fix_number(frame: Any) -> None:
    """A symbol's text is its name. If the user's code sees that, the recording holds for this one value only."""
    if is_users(frame.f_back.f_globals.get("__name__")):
        float(frame.f_locals["self"]) if frame.f_code is _TO_TEXT[1] else int(frame.f_locals["self"])


def _is_called_by_us(frame: Any) -> bool:
    """The recording itself takes gradients, and restores torch's generator."""
    while frame is not None and package_of(frame) in ("torch", "contextlib"):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("tdgraph.static")
