"""`Capacities`: the few sizes that a recording is padded to, and which of them a call gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tdgraph.graphed.runner import Runner
from tdgraph.static import sizes
from tdgraph.static.limits import known_limits
from tdgraph.static.program import sized_symbols
from tdgraph.static.recording import Recording

MOST_CAPACITIES = 4
_WASTE = 1.15  # from which a smaller capacity is worth making, once `_PATIENCE` more calls had it than had not
_PATIENCE = 12


def _with_margin(size: float, share: float) -> int:
    """Room for chance, which counts for more in a small size, and for at least one row of padding."""
    return math.ceil((size * (1 + share) + 1.5 * math.sqrt(size) + 2) / 4) * 4


class Capacities:
    """A new capacity that a larger call brings about contains the largest so far, so their number settles quickly.

    Args:
        is_steady: for each given symbol, whether it has had one value only, as the number of graphs has.
    """

    def __init__(
        self, recording: Recording, is_steady: Sequence[bool], build: Callable[[dict[Any, int]], Runner]
    ) -> None:
        self.runners: list[Runner] = []  # from small to large
        self.rows = [0, 0]  # of all given sizes: real, and with padding
        self._build, self._limits, self._sized = build, known_limits(recording), sized_symbols(recording)
        self._symbols = [*recording.given, *recording.read]
        self._places = [at for at, symbol in enumerate(recording.given) if symbol in self._sized]
        self._steady = {symbol: value for (symbol, value), steady in zip(recording.given.items(), is_steady) if steady}
        self._latest: Sequence[Any] = [*recording.given.values(), *recording.read.values()]
        self._totals: dict[Runner, int] = {}
        self._wasteful = self._growths = 0

    def choose(self, given: Sequence[int]) -> Runner:
        """The smallest runner for these sizes, leaving out one that the sizes from the data often overflow."""
        fitting = [runner for runner in self.runners if runner.has_room(given)]
        if not fitting:
            return self._add(given, self.runners[-1] if self.runners else None)
        runner = next((runner for runner in fitting if runner.overflows * 4 <= runner.calls), fitting[-1])
        is_wasteful = self._totals[runner] > _WASTE * self._total(given) + 32 * len(self._places)
        self._wasteful = max(self._wasteful + (1 if is_wasteful else -1), 0)
        if self._wasteful > _PATIENCE and len(self.runners) < MOST_CAPACITIES:
            self._wasteful = 0
            return self._add(given, None)
        return runner

    def after_overflow(self, runner: Runner, values: Sequence[Any]) -> Runner:
        """A runner for all these values, of which those from the data did not fit `runner`."""
        return next((other for other in self.runners if other.has_room(values)), None) or self._add(values, runner)

    def is_plausible(self, runner: Runner, values: Sequence[Any]) -> bool:
        """A size far beyond its capacity may come from a bad index. The plain call should have its say first."""
        capacities = runner.program.capacities
        return all(
            value < 8 * capacities[symbol] + 1024
            for symbol, value in zip(self._symbols, values)
            if symbol in capacities
        )

    def note(self, runner: Runner, values: Sequence[Any]) -> None:
        """Of a replay that held."""
        self._latest = values
        self.rows = [self.rows[0] + self._total(values), self.rows[1] + self._totals[runner]]

    def _total(self, values: Sequence[Any]) -> int:
        return sum([values[at] for at in self._places])

    def _add(self, values: Sequence[Any], contained: Runner | None) -> Runner:
        """`values` are those of the given symbols, or of all."""
        floor = {} if contained is None else contained.program.capacities
        known, latest = dict(zip(self._symbols, values)), dict(zip(self._symbols, self._latest))
        self._growths += contained is not None
        share, capacities = min(0.04 * 1.3**self._growths, 0.5), {}  # type: ignore[var-annotated]
        for symbol in self._sized:
            is_given = self._symbols.index(symbol) in self._places
            if symbol in known and known[symbol] < floor.get(symbol, 0):
                capacity = floor[symbol]
            elif is_given:
                capacity = (
                    known[symbol] + 1
                    if self._steady.get(symbol) == known[symbol]
                    else _with_margin(known[symbol], share)
                )
            elif symbol in known:
                capacity = _with_margin(known[symbol], max(share, 0.2))
            else:
                scale = sum(capacities[self._symbols[at]] for at in self._places) / max(self._total(self._latest), 1)
                capacity = max(
                    _with_margin(latest[symbol] * (min(scale, 2) if self._places else 1), 0.05), floor.get(symbol, 0)
                )
            if symbol in self._limits and getattr(self._limits[symbol], "free_symbols", set()) <= capacities.keys():
                limit = self._limits[symbol]
                most = sizes.bounds(limit, capacities)[1] + (not sizes.has_spare_row(limit))
                capacity = most if capacity > 0.85 * most else capacity
            capacities[symbol] = capacity
        runner = self._build(capacities)
        if len(self.runners) >= MOST_CAPACITIES:
            dropped = min(self.runners[:-1], key=lambda other: other.calls - other.overflows)
            self.runners.remove(dropped)
            del self._totals[dropped]
        self._totals[runner] = sum(capacities[self._symbols[at]] for at in self._places)
        self.runners = sorted(
            [*self.runners, runner], key=lambda other: (self._totals[other], sum(other.program.capacities.values()))
        )
        return runner
