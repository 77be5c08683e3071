"""`info`, the user's notes on a whole data set: how those of several sources become one, and how it is saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tdgraph.disk.values import encode


def encode_info(info: Mapping[Any, Any]) -> Any:
    """As the manifest has it."""
    try:
        return encode(dict(info)) if info else None
    except TypeError as error:
        raise TypeError(f"info must be a dict of plain values and tensors, and cannot be saved: {error}") from None


def _canonical(encoded: Any) -> Any:
    """Text in which NaN equals NaN, and dicts and sets have no order."""
    if isinstance(encoded, dict):
        ((kind, content),) = encoded.items()
        is_unordered = kind in ("dict", "set", "frozenset")
        return kind + (str(sorted(map(_canonical, content))) if is_unordered else _canonical(content))
    return f"[{','.join(map(_canonical, encoded))}]" if isinstance(encoded, list) else repr(encoded)


def agree(one: Any, other: Any) -> bool:
    try:
        return one is other or _canonical(encode(one)) == _canonical(encode(other))
    except TypeError:  # it cannot be saved, so it equals only itself
        return False


def merged(infos: Iterable[Mapping[Any, Any]], chosen: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """The entries of all. They must agree, except on those that `chosen` decides."""
    found: dict[Any, Any] = {}
    for info in infos:
        for name, value in info.items():
            if not agree(found.setdefault(name, value), value) and name not in (chosen or {}):
                raise ValueError(
                    f"The data sets differ in info[{name!r}]: {found[name]!r:.80} and {value!r:.80}. Choose one, with "
                    f"GraphDataset(graphs, info={{{name!r}: ...}}) or, in a DatasetWriter, writer.info[{name!r}] = ..."
                )
    return found | dict(chosen or {})
