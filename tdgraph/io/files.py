"""What every reader needs: its libraries, its file as text, a column or key by name, and a list of bad records."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import importlib
import lzma
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm.auto import tqdm

AnyPath = str | os.PathLike[str]
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def require(*packages: str) -> None:
    missing = []
    for package in packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError:
            missing.append(package)
    if missing:
        raise ModuleNotFoundError(f"Reading this file needs {' and '.join(missing)}: pip install {' '.join(missing)}")


def existing(path: AnyPath) -> Path:
    """Absolute, so that neither pandas nor ASE takes the name for the address of a server."""
    found = Path(os.path.expanduser(path)).absolute()
    if not found.exists():
        raise FileNotFoundError(f"There is no file {found}")
    return found


def extension(path: Path) -> str:
    """In lower case, and without that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextlib.contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """For a file that cannot be decompressed or decoded."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8; a spreadsheet as CSV UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be decompressed: {error}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with naming_faults(path), _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        yield file


def as_names(names: str | Iterable[str] | None) -> list[str]:
    listed = [] if names is None else [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"Columns and keys are given by their names, as text, and not as {listed}")
    return listed


def matching(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are `name`, or else that are so in another letter case."""
    name, names = name.strip(), list(names)
    return [other for other in names if other == name] or [
        other for other in names if other.casefold() == name.casefold()
    ]


def unknown(source: Any, kind: str, name: str, names: Iterable[str]) -> ValueError:
    listed = ", ".join(repr(other) for other in names if other)
    return ValueError(f"{source} has no {kind} {name!r}. It has {listed or 'none'}.")


def progress(records: Iterable[Any] | None, unit: str, total: int | None = None) -> Any:
    """A bar for what takes over a second."""
    return tqdm(records, total=total, unit=f" {unit}", delay=1)


class Faults:
    """The records that cannot be read. With `on_error="raise"`, the first is an error."""

    def __init__(self, on_error: str) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error is {on_error!r}; it must be 'raise' or 'skip'")
        self.skips = on_error == "skip"
        self.by_row: dict[int, str] = {}

    def add(self, source: Any, row: int, line: int | None, cause: Any) -> None:
        message = f"{source}, row {row}{f' (line {line})' if line else ''}: {str(cause).rstrip('.')}."
        if not self.skips:
            raise ValueError(f"{message} To leave out such rows, pass on_error='skip'.") from None
        self.by_row.setdefault(row, message)

    def report(self, source: Any, kept: int, unit: str) -> dict[str, Any]:
        """The entries of `info`. It warns of what was left out, and raises if nothing is left."""
        skipped = sorted(self.by_row.items())
        if not kept:
            raise ValueError(
                f"Every row was skipped. The first: {skipped[0][1]}" if skipped else f"{source} holds no {unit}"
            )
        if skipped:
            count = f"{len(skipped)} of {len(skipped) + kept} rows"
            warnings.warn(f"Skipped {count}; see info['skipped']. The first: {skipped[0][1]}", stacklevel=3)
        return {"skipped": skipped} if self.skips else {}
