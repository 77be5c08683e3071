"""`Capacities`: the few sizes that a recording is padded to, and which of them a call gets."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from tdgraph.graphed.runner import Runner
from tdgraph.static import sizes
from tdgraph.static.limits import known_limits
from tdgraph.static.program import sized_symbols, work
from tdgraph.static.recording import Recording

MOST_CAPACITIES = 4
_MOST_SMALLER = 6  # capacities that are made only to waste less
_WASTE = 1.15  # a smaller capacity is made once `_PATIENCE` more calls had this factor of work than had not
_PATIENCE = 12


def _with_margin(size: float, share: float) -> int:
    """Room for chance, which counts for more in a small size, and for at least one row of padding."""
    return math.ceil((size * (1 + share) + 1.5 * math.sqrt(size) + 2) / 4) * 4


class Capacities:
    """A capacity that a larger call brings about contains the one that was too small, so their number settles quickly.

    Values come in the order of the recording's symbols: first the given ones, then those from the data.

    Args:
        is_steady: for each given symbol, whether it has had one value only, as the number of graphs has.

    Attributes:
        rows: the sum of the given sizes over all replays: real, and with padding.
    """

    def __init__(
        self, recording: Recording, is_steady: Sequence[bool], build: Callable[[dict[Any, int]], Runner]
    ) -> None:
        self.runners: list[Runner] = []  # from little work to much
        self.rows = [0, 0]
        self._build, self._limits, self._sized = build, known_limits(recording), sized_symbols(recording)
        self._symbols, self._given = [*recording.given, *recording.read], recording.given
        self._places = [at for at, symbol in enumerate(recording.given) if symbol in self._sized]
        # Until it is seen to grow, a size that `item` gave is taken for steady too. It is often the number of graphs.
        counted = {node.read for node in recording.graph.nodes if not node.outputs}
        self._steady = {symbol: value for (symbol, value), steady in zip(self._given.items(), is_steady) if steady}
        self._steady |= {symbol: value for symbol, value in recording.read.items() if symbol in counted}
        self._recent: collections.deque[Sequence[Any]] = collections.deque(maxlen=2 * _PATIENCE)
        self._recent.append([*recording.given.values(), *recording.read.values()])
        self._work = sizes.on_host(self._symbols, [work(recording)])
        self._padded: dict[Runner, tuple[int, int]] = {}  # the work and the rows of each
        self._wasteful = self._growths = self._smaller = 0

    def choose(self, given: Sequence[int]) -> Runner:
        """The cheapest runner for these sizes, leaving out one that the sizes from the data often overflow."""
        if self._wasteful > _PATIENCE and self._smaller < _MOST_SMALLER:
            self._add_smaller()
        fitting = [runner for runner in self.runners if runner.has_room(given)]
        if not fitting:
            return self._add(
                self._around(given, max(self.runners, key=lambda runner: self._padded[runner][1], default=None))
            )
        return next((runner for runner in fitting if 3 * runner.overflows <= runner.calls + 6), fitting[-1])

    def after_overflow(self, runner: Runner, values: Sequence[Any]) -> Runner:
        """A runner for all these values, of which those from the data did not fit `runner`."""
        fitting = next((other for other in self.runners if other.has_room(values)), None)
        return fitting or self._add(self._around(values, runner))

    def is_plausible(self, runner: Runner, values: Sequence[Any]) -> bool:
        """A size far beyond its capacity may come from a bad index. The plain call should have its say first."""
        limits = runner.program.capacities
        return any(other.has_room(values) for other in self.runners) or all(
            value < 8 * limits[symbol] + 1024 for symbol, value in zip(self._symbols, values) if symbol in limits
        )

    def note(self, runner: Runner, values: Sequence[Any]) -> None:
        """Of a replay that held."""
        padded_work, padded_rows = self._padded[runner]
        self._recent.append(values)
        self._wasteful = max(self._wasteful + (1 if padded_work > _WASTE * self._work(*values)[0] else -1), 0)
        self.rows = [self.rows[0] + self._rows(values), self.rows[1] + padded_rows]

    def _rows(self, values: Sequence[Any]) -> int:
        return sum([values[at] for at in self._places])

    def _as_values(self, capacities: dict[Any, int]) -> list[Any]:
        return [capacities.get(symbol, value) for symbol, value in zip(self._symbols, self._recent[-1])]

    def _add_smaller(self) -> None:
        """For three in four of the recent calls, if that saves much of their work."""
        self._wasteful = 0
        usual = [sorted(history)[len(history) * 3 // 4] for history in zip(*self._recent)]
        capacities = self._around(usual, None)
        now = min((self._padded[runner][0] for runner in self.runners if runner.has_room(usual)), default=math.inf)
        if self._work(*self._as_values(capacities))[0] < 0.92 * now:
            self._smaller += 1
            self._add(capacities)

    def _around(self, values: Sequence[Any], contained: Runner | None) -> dict[Any, int]:
        """Capacities for `values`. If those are only the given ones, the others are guessed from the latest call."""
        floor = {} if contained is None else contained.program.capacities
        known, latest = dict(zip(self._symbols, values)), dict(zip(self._symbols, self._recent[-1]))
        scale = min(self._rows(values) / max(self._rows(self._recent[-1]), 1), 2) if self._places else 1
        self._growths += contained is not None
        share = 0.03 if contained is None else min(0.04 * 1.3**self._growths, 0.5)
        capacities: dict[Any, int] = {}
        for symbol in self._sized:
            size = known.get(symbol, self._steady.get(symbol, latest[symbol] * scale))
            if size > self._steady.get(symbol, math.inf):
                del self._steady[symbol]
            if size < floor.get(symbol, 0):
                capacities[symbol] = floor[symbol]
            elif size == self._steady.get(symbol):
                capacities[symbol] = size + 1
            else:  # a size from the data that overflows costs a second replay
                capacities[symbol] = _with_margin(size, share if symbol in self._given else 2 * share + 0.04)
            limit = self._limits.get(symbol)
            if limit is not None and getattr(limit, "free_symbols", set()) <= capacities.keys():
                most = sizes.bounds(limit, capacities)[1] + (not sizes.has_spare_row(limit))
                capacities[symbol] = most if capacities[symbol] > 0.85 * most else capacities[symbol]
        return capacities

    def _add(self, capacities: dict[Any, int]) -> Runner:
        runner, values = self._build(capacities), self._as_values(capacities)
        if len(self.runners) >= MOST_CAPACITIES:
            dropped = min(self.runners[:-1], key=lambda other: other.calls - other.overflows)
            self.runners.remove(dropped)
            del self._padded[dropped]
        self._padded[runner] = self._work(*values)[0], self._rows(values)
        self.runners = sorted([*self.runners, runner], key=self._padded.__getitem__)
        return runner
