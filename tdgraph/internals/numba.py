"""What tdgraph needs of numba's private names."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any

from numba.core.caching import FunctionCache


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache that is valid for one `digest` of the sources, and whose failures only cost a compilation.

    numba's own looks at the kernel's file alone, and so misses a change in a helper from another file.
    """

    def __init__(self, function: Any, digest: str) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = digest

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple()

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except (OSError, EOFError, pickle.UnpicklingError):
            return self._forget()

    def save_overload(self, *args: Any) -> None:
        try:
            super().save_overload(*args)
        except OSError:
            self._forget()  # the index is written first, and may now name the code of an earlier version

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._cache_file._index_path)


def cache_on_disk(dispatcher: Any, digest: str) -> None:
    """Keep the code of `dispatcher` until `digest` changes, if any cache folder is writable."""
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(dispatcher.py_func, digest)
