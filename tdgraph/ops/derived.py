"""The one cache for values that are computed from others, such as shifted indices and `batch`.

The rule: a value is used again only while its sources are the same objects, and neither they nor the value have
been written since. torch counts each write to a tensor, and a kernel that fills an existing one must call
`mark_written`. A source that is no tensor must never be written. Nothing is used again if a source cannot count its
writes, as an inference tensor cannot, or while a CUDA graph is captured, which would then leave the work out.
Only within `one_capture` is a value of the same capture used again. A CUDA stream that gets a value made on another
waits for that stream first.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdgraph.internals.torch import is_plain_eager, ordinary_tensors, version

mark_written = torch.autograd.graph.increment_version


class _Entry(NamedTuple):
    value: Tensor
    version: int
    sources: Sequence[Any]
    versions: list[int] | None  # of the sources that are tensors; None if the value may not be used again
    scope: object
    streams: list[Any]  # the CUDA stream that made the value, and then those that have waited for it


def _versions(sources: Sequence[Any]) -> list[int] | None:
    tensors = [source for source in sources if isinstance(source, Tensor)]
    return None if any(map(Tensor.is_inference, tensors)) else list(map(version, tensors))


def _is_capturing(value: Tensor) -> bool:
    return value.is_cuda and torch.cuda.is_current_stream_capturing()


_captures: list[object] = []


@contextlib.contextmanager
def one_capture() -> Iterator[None]:
    """Says that all within the block is captured into one CUDA graph, and that every index there has been made safe."""
    _captures.append(object())
    try:
        yield
    finally:
        _captures.pop()


def is_within_one_capture(value: Tensor) -> bool:
    return bool(_captures) and _is_capturing(value)


def _stream(value: Tensor) -> Any:
    return torch.cuda.current_stream(value.device) if value.is_cuda else None


def _ready(entry: _Entry) -> Tensor:
    """The value, once the current stream may use it."""
    if (stream := _stream(entry.value)) not in entry.streams:
        stream.wait_stream(entry.streams[0])
        entry.value.record_stream(stream)  # or its memory could be given away while this stream still reads it
        entry.streams.append(stream)
    return entry.value


def _scope(value: Tensor) -> object:
    return None if not _is_capturing(value) else _captures[-1] if _captures else object()


class Derived(dict[Hashable, _Entry]):
    """Derived tensors by name."""

    __slots__ = ()

    def fetch(self, name: Hashable, sources: Sequence[Any], compute: Callable[[], Tensor]) -> Tensor:
        """What `compute` makes of `sources`."""
        entry, versions = self.get(name), _versions(sources)
        is_unchanged = entry is not None and self.is_from(name, sources) and entry.version == version(entry.value)
        if (
            entry is not None
            and is_unchanged
            and versions is not None
            and entry.versions == versions
            and entry.scope is _scope(entry.value)
        ):
            return _ready(entry)
        with ordinary_tensors():  # it may later meet autograd
            value = compute()
        if (
            entry is not None and is_unchanged and versions is None
        ):  # a write to the one that was handed out must still show
            value = (entry.value if _is_capturing(value) else _ready(entry)).copy_(value)
        self.keep(name, sources, value)
        return value

    def keep(self, name: Hashable, sources: Sequence[Any], value: Tensor) -> None:
        """Take `value` for what `sources` now give."""
        self[name] = _Entry(value, version(value), sources, _versions(sources), _scope(value), [_stream(value)])

    def is_from(self, name: Hashable, sources: Sequence[Any]) -> bool:
        kept = self[name].sources
        return len(kept) == len(sources) and all(map(operator.is_, kept, sources))

    def pop_written(self) -> Any:
        """Forget one value that somebody has written to, and return its name; or None."""
        for name, entry in self.items():
            if version(entry.value) != entry.version:
                del self[name]
                return name
        return None


_MOST_KEPT = 16  # values for one tensor
_of_tensors: dict[int, tuple[Derived, Tensor, Tensor | None]] = {}


def derived_from(tensor: Tensor, name: Hashable, others: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
    """What `compute` makes of a user's `tensor` and of `others`. It is kept for as long as that tensor lives.

    On the CPU each is also compared with a copy, since torch counts no write by NumPy or by a fused optimizer.
    """
    if not is_plain_eager(tensor) or tensor.is_inference() or tensor.is_meta:
        return compute()
    others = [derived_from(other, "renewed at each write", (), lambda: torch.empty(0)) for other in others]
    if (key := id(tensor)) not in _of_tensors:
        weakref.finalize(tensor, _of_tensors.pop, key)
    else:
        cache, alias, copy = _of_tensors[key]
        if len(cache) < _MOST_KEPT and alias.is_set_to(tensor) and (copy is None or copy.equal(tensor)):
            return cache.fetch(name, [alias, *others], compute)
    # The alias counts the same writes, and does not keep `tensor` itself alive.
    cache, alias, _ = _of_tensors[key] = Derived(), tensor.detach(), tensor.clone() if tensor.is_cpu else None
    return cache.fetch(name, [alias, *others], compute)
