"""Which Python code a call runs, and which names that code can read."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from tdgraph.static.errors import LIBRARIES, Line, current_line, package_of

# Whatever runs below these belongs to an import, a compilation or the arithmetic of sizes.
_MACHINERY = frozenset({"importlib", "_frozen_importlib", "numba", "triton", "sympy", "warnings", "logging"})
_FOLLOWED = ("torch_geometric", "torch.nn.", "tdgraph.nn.")  # libraries whose code reads a model's attributes
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
        looked_up: the names that were given to `getattr` or `hasattr` while recording.
        originals: the code that each rewritten code object stands for.
        takes_derivatives: `torch.autograd.grad` ran.
        draw: where Python's `random` ran, or torch's generator was set, if anywhere.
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

        def profile(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and id(frame.f_code) not in seen:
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
        if not (is_followed or is_drawing) or name == "__del__" or is_compiled:
            return
        caller: FrameType | None = frame
        while caller is not None and caller is not base:
            if package_of(caller) in _MACHINERY:
                return
            caller = caller.f_back
        if is_followed:
            self.add(self.originals.get(frame.f_code, frame.f_code), frame.f_globals)
        elif not _is_called_by_us(frame):
            self.draw = self.draw or (f"{module}.{name}", current_line())

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code.update(dict.fromkeys(nested_code(code), namespace))


def _is_called_by_us(frame: Any) -> bool:
    """The recording itself takes gradients, and restores torch's generator."""
    while frame is not None and package_of(frame) in ("torch", "contextlib"):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("tdgraph.static")
