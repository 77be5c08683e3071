"""Python values as JSON Lines, one line a graph. What JSON lacks is an object with one key, which names its kind."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.packed.keys import Item
from tdgraph.packed.kinds import objects
from tdgraph.packed.write_through import FieldCopy, RebuiltDict, RebuiltList

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_PLAIN = (str, int, float, bool, type(None))
_CONTAINERS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_BLOCK = 1 << 16  # the most lines that iteration decodes at once


def encode(value: Any) -> Any:
    """`value` in the types of JSON. A subclass is refused like any other class, since it would not come back."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, RebuiltList):
        return [encode(entry) for entry in value]
    if kind in _CONTAINERS.values():
        return {kind.__name__.lower(): [encode(entry) for entry in value]}
    if kind in (dict, RebuiltDict):
        return {"dict": [[encode(name), encode(entry)] for name, entry in value.items()]}
    if kind is Item:
        return {"item": value.position}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        array = np.array(value)
        return {"array" if kind is np.ndarray else "scalar": [array.dtype.str, array.shape, encode(array.tobytes())]}
    if kind in (Tensor, FieldCopy) and not (value.is_nested or value.is_quantized):
        value = value.detach().cpu()
        if value.layout is torch.strided:
            raw = value.new_empty(value.shape).copy_(value).view(-1).view(torch.uint8)
            return {"tensor": [str(value.dtype), value.shape, encode(raw.numpy().tobytes())]}
        if value.layout in _LAYOUTS.values():
            whole = value.to_sparse_coo().coalesce()
            return {"sparse": [str(value.layout), value.shape, encode(whole.indices()), encode(whole.values())]}
    raise TypeError(f"a {kind.__name__}" + (f" of the type {value.dtype}" if kind is np.ndarray else ""))


def _array(dtype: str, shape: list[int], raw: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(raw), np.dtype(dtype)).reshape(shape)  # which refuses the object type


def _tensor(dtype: str, shape: list[int], raw: bytes) -> Tensor:
    if not raw:
        return torch.empty(0, dtype=DTYPES[dtype], device="cpu").view(shape)
    return torch.frombuffer(bytearray(raw), dtype=DTYPES[dtype]).view(shape)


def _sparse(layout: str, shape: list[int], indices: Tensor, values: Tensor) -> Tensor:
    whole = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=True)
    return whole.to_sparse(layout=_LAYOUTS[layout])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_CONTAINERS,
    "dict": dict,
    "item": Item,
    "complex": lambda parts: complex(*parts),
    "bytes": base64.b64decode,
    "array": lambda parts: _array(*parts),
    "scalar": lambda parts: _array(*parts)[()],
    "tensor": lambda parts: _tensor(*parts),
    "sparse": lambda parts: _sparse(*parts),
}


def _untag(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    return _DECODERS[kind](content)


_DECODER = json.JSONDecoder(object_hook=_untag)


def decode(encoded: Any) -> Any:
    """The inverse of `encode`."""
    return _DECODER.decode(_ENCODER.encode(encoded))


def to_line(value: Any) -> bytes:
    return _ENCODER.encode(encode(value)).encode("utf-8", "surrogatepass") + b"\n"


class Lines:
    """A column of Python values that stays in its file. It stands in for a NumPy array of objects.

    Args:
        text: uint8, the whole file.
        offsets: [B + 1], where in it each of these graphs' lines starts.
    """

    ndim = 1

    def __init__(self, path: Path, text: np.ndarray, offsets: np.ndarray) -> None:
        self.path, self.text, self.offsets = path, text, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        """A value, by an int; a view, by a slice without a step; an array of values, by an int64 array."""
        if isinstance(index, np.ndarray):
            return objects(self._read(index))
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self._read(np.array([chosen], np.int64))[0]
        return Lines(self.path, self.text, self.offsets[chosen.start : chosen.start + len(chosen) + 1])

    def _read(self, index: np.ndarray) -> list[Any]:
        joined = kernels.on_host("gather").join_runs(self.text, self.offsets, index, b"[,]")
        try:
            values = _DECODER.decode(str(joined, "utf-8", "surrogatepass"))
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{self.path} is damaged: {error!r}") from error
        if len(values) != len(index):
            raise ValueError(f"{self.path} is damaged: its lines do not fit its offsets")
        return values

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _BLOCK):
            yield from self._read(np.arange(start, min(start + _BLOCK, len(self)), dtype=np.int64))

    def tolist(self) -> list[Any]:
        return list(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return objects(self.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__array__().__reduce__()  # type: ignore[return-value]


def to_lines(values: Iterable[Any], name: str, first: int) -> tuple[Tensor, np.ndarray]:
    """The text and the lengths of the lines of a field's `values`, which begin at graph `first`."""
    lines: list[bytes] = []
    try:
        lines.extend(map(to_line, values))
    except TypeError as error:
        raise TypeError(
            f"{name} of graph {first + len(lines)} holds {error}, which only pickle could save. Delete the field, "
            f"or make it of tensors, NumPy arrays, strings, numbers, and lists or dicts of them."
        ) from None
    text = np.frombuffer(bytearray().join(lines), np.uint8)
    return torch.from_numpy(text), np.fromiter(map(len, lines), np.int64, len(lines))
