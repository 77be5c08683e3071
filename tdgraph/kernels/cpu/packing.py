"""Cut a sequence of items into runs whose sizes stay within limits.

`sizes` is [n, 2] and `order` is [n]. `limits` and `weights` have three entries: for the first size, the second size and
the number of items. No single item is over a limit.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdgraph.kernels.cpu.tools import kernel


@kernel
def arrange(sizes: Any, order: Any) -> Any:
    """sizes[order], several times faster than NumPy's."""
    result = np.empty((len(order), 2), sizes.dtype)
    for i in range(len(order)):
        result[i, 0], result[i, 1] = sizes[order[i], 0], sizes[order[i], 1]
    return result


@kernel
def fill(sizes: Any, order: Any, limits: Any, window: int) -> Any:
    """The offsets of full runs. A gap is filled from the next `window` items, by swaps in `sizes` and `order`.

    The item that did not fit opens the next run, so none is put off for long.
    """
    count = len(order)
    cuts, runs, stop = np.zeros(count + 1, np.int64), 0, 0
    while stop < count:
        first, second, last = limits[0], limits[1], min(stop + limits[2], count)
        while stop < last and sizes[stop, 0] <= first and sizes[stop, 1] <= second:
            first, second, stop = first - sizes[stop, 0], second - sizes[stop, 1], stop + 1
        for at in range(stop + 1, min(stop + 1 + window, count)):
            if stop < last and sizes[at, 0] <= first and sizes[at, 1] <= second:
                first, second = first - sizes[at, 0], second - sizes[at, 1]
                for other in (stop + 1, stop):  # two swaps keep the item that did not fit in front
                    order[at], order[other] = order[other], order[at]
                    sizes[at, 0], sizes[other, 0] = sizes[other, 0], sizes[at, 0]
                    sizes[at, 1], sizes[other, 1] = sizes[other, 1], sizes[at, 1]
                    at = other
                stop += 1
        runs += 1
        cuts[runs] = stop
    return cuts[: runs + 1].copy()


@kernel
def even_out(sizes: Any, limits: Any, runs: int, weights: Any) -> Any:
    """The offsets of exactly `runs` runs with near-equal loads, where `fill` made no more than that many.

    An item's load is its two sizes and 1, times `weights`.
    """
    count = len(sizes)
    earliest, start = np.zeros(runs + 1, np.int64), count  # where a run must start for the rest to fit
    earliest[runs], left = count, 0.0
    for run in range(runs - 1, -1, -1):
        first, second, last = limits[0], limits[1], max(start - limits[2], 0)
        while start > last and sizes[start - 1, 0] <= first and sizes[start - 1, 1] <= second:
            start -= 1
            first, second = first - sizes[start, 0], second - sizes[start, 1]
        left += (limits[0] - first) * weights[0] + (limits[1] - second) * weights[1]
        earliest[run] = start
    left += count * weights[2]
    cuts, stop = np.zeros(runs + 1, np.int64), 0
    for run in range(runs):
        first, second, last = limits[0], limits[1], min(stop + limits[2], count - (runs - run - 1))
        wanted = left / (runs - run)
        while stop < last and sizes[stop, 0] <= first and sizes[stop, 1] <= second:
            load = sizes[stop, 0] * weights[0] + sizes[stop, 1] * weights[1] + weights[2]
            if stop > cuts[run] and stop >= earliest[run + 1] and load > 2 * wanted:
                break
            first, second, stop = first - sizes[stop, 0], second - sizes[stop, 1], stop + 1
            wanted, left = wanted - load, left - load
        cuts[run + 1] = stop
    return cuts
