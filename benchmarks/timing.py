"""Interleaved timing within time limits, comparison of results, and tables."""

import math
import multiprocessing
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch


class Marked(float):
    """A figure that is less than a full measurement. Its products and ratios keep the mark."""

    def __mul__(self, other):
        return type(self)(float(self) * float(other))

    __rmul__ = __mul__

    def __truediv__(self, other):
        return type(self)(float(self) / float(other))

    def __rtruediv__(self, other):
        return type(self)(float(other) / float(self))


class Once(Marked):
    """From one call, since the time limit allowed no second."""


class Skipped(Marked):
    """From a smaller input, since the whole would have taken too long. The true time is greater."""


@dataclass
class Settings:
    quick: bool
    out: Path
    patience: float = 1  # a factor on every time limit
    limit: float = 60  # the seconds for timing one contender in one row

    def pick(self, full, quick):
        return quick if self.quick else full

    def compare(self, contenders, rounds=9, least=0.05, warm=False):
        """The median seconds for a call of each. They take turns, and a turn repeats a call for `least` seconds.

        A contender leaves when another turn would take it past the limit. Unless all are `warm`, each first has a call
        that does not count, so that compiling is never taken for slowness.
        """
        rounds, limit = self.pick(rounds, 1), self.limit * self.patience
        least = self.pick(min(least, limit / (rounds + 1)), 0)
        times = {name: [] for name in contenders}
        for function in () if warm else contenders.values():
            function()
        for _ in range(rounds):
            for name, function in contenders.items():
                turns = [max(each, least) for each in times[name]]
                if not turns or sum(turns) + turns[-1] <= limit:
                    times[name].append(seconds(function, least))
        return {name: Once(each[0]) if len(each) == 1 < rounds else median(each) for name, each in times.items()}

    def probe(self, function, factor):
        """`Skipped` if an input `factor` times that of `function` would take over three limits a call; else None."""
        function()
        least = math.inf
        for _ in range(2):  # one hiccup of the machine skips nobody
            least = min(least, seconds(function))
            if least * factor <= 3 * self.limit * self.patience:
                return None
        return Skipped(least)


def seconds(function, least=0):
    """A GPU only queues a call, so calls go in growing bursts, and the clock is read when a burst has finished."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    calls, burst, start = 0, 1, time.perf_counter()
    while True:
        for _ in range(burst):
            function()
        wait()
        calls, spent = calls + burst, time.perf_counter() - start
        if spent >= least:
            return spent / calls
        burst = min(4 * calls, math.ceil(calls * (least - spent) / max(spent, 1e-9)))


def _report(pipe, function, arguments):
    multiprocessing.set_start_method(None, force=True)  # a loader's workers start as they do for a user
    Table.watcher = pipe.send
    pipe.send(function(*arguments))
    pipe.send(None)


def within(budget, title, function, *arguments, start_method="spawn"):
    """The table that `function` makes in a process of its own, or as much of it as there is after `budget` seconds.

    Nothing else can end a compiler or a kernel that is running.
    """
    context, deadline = multiprocessing.get_context(start_method), time.monotonic() + budget
    ours, theirs = context.Pipe(duplex=False)
    process, table = context.Process(target=_report, args=(theirs, function, arguments)), Table(title)
    process.start()
    theirs.close()
    try:
        while (left := deadline - time.monotonic()) > 0 and ours.poll(left):
            if (latest := ours.recv()) is None:
                process.join(max(deadline - time.monotonic(), 0))
                return table
            table = latest
    except EOFError:
        process.join(max(deadline - time.monotonic(), 0))
        raise RuntimeError(f"{title} failed, with the exit code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    table.gains, table.note = {}, f"{title} was stopped after {budget:g} s, and its other rows were not measured."
    return table


def drain(loader):
    """A function that runs one epoch of `loader` and does nothing with it."""

    def epoch():
        for _ in loader:
            pass

    return epoch


def assert_same(got, expected):
    """Two PyG objects have the same fields, bit for bit."""
    for ours, theirs in zip(got.stores, expected.stores, strict=True):
        assert set(ours) == set(theirs), (set(ours), set(theirs))
        for name, value in theirs.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(ours[name], value, rtol=0, atol=0, equal_nan=True)
            else:
                assert ours[name] == value, name


def number(value):
    """Three significant digits, with no exponent."""
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def times(ratio):
    text = f"{number(ratio) if ratio >= 10 else f'{ratio:.2f}'}×"
    return {Once: f"{text} (once)", Skipped: f"at least {text}"}.get(type(ratio), text)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    text = number(value)
    return {Once: f"{text} (once)", Skipped: f"skipped: over {text}"}.get(type(value), text)


def _line(cells):
    return f"| {' | '.join(map(_cell, cells))} |\n"


@dataclass
class Table:
    """Rows are dicts by column, and all have the same. `gains` holds the speed-ups that the plot shows, by label."""

    title: str
    rows: list = field(default_factory=list, init=False)
    gains: dict = field(default_factory=dict)
    note: str = ""
    watcher = None  # a function that gets each table whenever it has grown

    def add(self, row):
        """Adds a row, and prints it at once."""
        self.rows.append(row)
        print(f"\n{self._head()}" * (len(self.rows) == 1) + self._row(row), end="", flush=True)
        if Table.watcher:
            Table.watcher(self)
        return self

    def _head(self):
        columns = _line(self.rows[0]) + _line(["---"] * len(self.rows[0])) if self.rows else ""
        return f"### {self.title}\n\n{columns}"

    def _row(self, row):
        assert row.keys() == self.rows[0].keys(), row
        return _line(row[name] for name in self.rows[0])

    def __str__(self):
        return self._head() + "".join(map(self._row, self.rows)) + (f"\n{self.note}\n" if self.note else "")
