"""Which of the inputs' sizes vary, and which of those vary together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class VaryingSizes:
    """A size varies if its batch says so, or if it was seen to. Sizes that have always been equal share a symbol.

    Args:
        counted: from `Inputs.counted`.

    Attributes:
        is_steady: for each symbol, whether it has had one value only.
    """

    def __init__(self, counted: dict[int, tuple[Any, int]]) -> None:
        self._counted, self._seen = counted, []  # type: ignore[var-annotated]
        self.values: Callable[[Sequence[int]], tuple[int, ...] | None] = lambda numbers: None

    def widen(self, numbers: Sequence[int]) -> None:
        """Take in one more call. `values` gives the symbols' values for numbers like all those so far, or None."""
        self._seen.append(list(numbers))
        symbols: dict[Any, int] = {}
        self._terms: list[tuple[int | None, int]] = []  # each number, as a symbol or None, plus a constant
        sources: list[str] = []
        conditions = []
        for place, history in enumerate(zip(*self._seen)):
            store, offset = self._counted.get(place, (None, 0))
            if place not in self._counted and len(set(history)) == 1:
                self._terms.append((None, history[0]))
                conditions.append(f"n[{place}] == {history[0]}")
                continue
            # Two types of a heterogeneous graph that are both nearly empty are equal by chance.
            identity = tuple(size - offset for size in history), store if max(history) < 8 else None
            symbol = symbols.setdefault(identity, len(symbols))
            self._terms.append((symbol, offset))
            if symbol == len(sources):
                sources.append(f"n[{place}] - {offset}")
            conditions.append(f"n[{place}] - {offset} == {sources[symbol]} >= 0")
        self.is_steady = [len(set(history)) == 1 for history, _ in symbols]
        body = f"({''.join(f'{source}, ' for source in sources)}) if {' and '.join(conditions) or True} else None"
        self.values = eval(f"lambda n: {body}")

    def numbers(self, symbols: Sequence[Any]) -> list[Any]:
        """The inverse of `values`, for symbolic ones."""
        return [offset if at is None else symbols[at] + offset if offset else symbols[at] for at, offset in self._terms]
