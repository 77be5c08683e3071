"""Interleaved timing, comparison of results, and tables."""

import math
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch


@dataclass
class Settings:
    quick: bool
    out: Path

    def pick(self, full, quick):
        return quick if self.quick else full

    def compare(self, contenders, rounds=9, least=0.05):
        """The median seconds for a call of each. They take turns, and a turn repeats a call for `least` seconds."""
        times = {name: [] for name in contenders}
        for function in contenders.values():
            function()
        for _ in range(self.pick(rounds, 1)):
            for name, function in contenders.items():
                times[name].append(seconds(function, self.pick(least, 0)))
        return {name: statistics.median(each) for name, each in times.items()}


def seconds(function, least=0):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < least:
        function()
        calls += 1
    wait()
    return (time.perf_counter() - start) / calls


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
    return f"{number(ratio) if ratio >= 10 else f'{ratio:.2f}'}×"


@dataclass
class Table:
    """Rows are dicts by column. `gains` holds the speed-ups that the plot shows, by label."""

    title: str
    rows: list = field(default_factory=list)
    gains: dict = field(default_factory=dict)
    note: str = ""

    def __str__(self):
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        cells = [[row.get(name, "") for name in columns] for row in self.rows]
        lines = [columns, ["---"] * len(columns)]
        lines += [[number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in cells]
        body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"### {self.title}\n\n{body}" + (f"\n{self.note}\n" if self.note else "")
