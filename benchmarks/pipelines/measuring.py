"""One row of the table: the lines, the losses, the time and the memory of a pipeline's two sides."""

import contextlib
import difflib
import gc
import inspect
import itertools
import time
import types

import torch

from benchmarks.memory import peak_bytes
from benchmarks.timing import times

STEPS = 3
TOLERANCE = 2e-3  # Adam amplifies rounding, so only the first loss agrees to float32's precision


def lines_changed(before, after):
    """The lines added to and removed from the body of a function."""
    bodies = [inspect.getsourcelines(each)[0][1:] for each in (before, after)]
    marks = [line[0] for line in difflib.ndiff(*bodies)]
    return f"+{marks.count('+')} −{marks.count('-')}"


def train(loader, step, count=None):
    return [step(batch) for batch in itertools.islice(loader, count)]


def build(side, graphs, augment):
    """The seed gives both sides the same weights."""
    torch.manual_seed(0)
    return side(graphs, augment)


def disagreement(pipeline, graphs):
    """The largest relative difference of the first losses. Too large a one is an error."""
    theirs, ours = (
        torch.stack(train(*build(side, graphs, False), STEPS)) for side in (pipeline.with_pyg, pipeline.with_tdgraph)
    )
    worst = float((ours / theirs - 1).abs().max())
    assert worst <= TOLERANCE, f"{pipeline.NAME}: the losses are {ours.tolist()}, and PyG's {theirs.tolist()}"
    return worst


@contextlib.contextmanager
def kernel_calls():
    """A list that gets the seconds of each call of a numba kernel that has been defined so far.

    A profiler would slow Python down and so shift the shares. Instead, the compiled function inside each wrapper made
    by `tdgraph.kernels.cpu.tools.kernel` is swapped for a timed one.
    """
    calls = []

    def timed(compiled):
        def call(*args):
            start = time.perf_counter()
            result = compiled(*args)
            calls.append(time.perf_counter() - start)
            return result

        return call

    kernels = [each for each in gc.get_objects() if type(each) is types.FunctionType and hasattr(each, "compiled")]
    cells = [(cell, each.compiled) for each in kernels for cell in each.__closure__ or ()]
    cells = [(cell, compiled) for cell, compiled in cells if cell.cell_contents is compiled]
    for cell, compiled in cells:
        cell.cell_contents = timed(compiled)
    try:
        yield calls
    finally:
        for cell, compiled in cells:
            cell.cell_contents = compiled


def shares(loader, step):
    """Of an epoch's time: in the loader, in tdgraph's kernels during the steps, and in the rest of the steps."""
    steps = kernels = 0
    with kernel_calls() as calls:
        start = time.perf_counter()
        for batch in loader:
            calls.clear()
            before = time.perf_counter()
            step(batch)
            steps, kernels = steps + time.perf_counter() - before, kernels + sum(calls)
        whole = time.perf_counter() - start
    return {"loading": 1 - steps / whole, "tdgraph's kernels": kernels / whole, "the rest": (steps - kernels) / whole}


def measure(pipeline, datasets, settings):
    """The row, and the gain."""
    torch.manual_seed(0)
    graphs, description = pipeline.prepare(datasets, settings)
    difference = disagreement(pipeline, graphs)
    sides = {"PyG": build(pipeline.with_pyg, graphs, True), "tdgraph": build(pipeline.with_tdgraph, graphs, True)}
    epochs = {name: lambda side=side: train(*side) for name, side in sides.items()}
    ms = {name: 1000 * each for name, each in settings.compare(epochs, rounds=5).items()}
    gain = ms["PyG"] / ms["tdgraph"]
    row = {
        "pipeline": pipeline.NAME,
        "data": description,
        "lines changed": lines_changed(pipeline.with_pyg, pipeline.with_tdgraph),
        **ms,
        "gain": times(gain),
    }
    for name, side in sides.items():
        row[f"{name}, MiB"] = peak_bytes(lambda side=side: train(*side, 2)) / 2**20
    row["losses differ by"] = f"{difference:.0e}" if difference else "0"
    row |= {name: f"{share:.0%}" for name, share in shares(*sides["tdgraph"]).items()}
    return row | {"stand-in on PyG's side": pipeline.STAND_IN}, gain
