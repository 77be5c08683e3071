"""Pooling, forward and backward, beside the fastest way that each peer has."""

import functools
import importlib.util
import itertools
import statistics

import torch
from torch_geometric import utils

from benchmarks.data import offsets
from benchmarks.timing import Skipped, Table, times
from tdgraph import GraphBatch, nn, ops

OURS = ("tdgraph", "tdgraph.nn")
LONG = 10_000  # rows of a segment, from which atomic updates and a loop in one thread can take very long
PROBE_STEP = 8
DROP_INS = {"sum": nn.global_add_pool, "mean": nn.global_mean_pool, "max": nn.global_max_pool}


def contenders(name, ptr):
    """Functions of x [N, F], by peer and way. Each peer gets the `batch` vector for free."""
    count, index = len(ptr) - 1, torch.repeat_interleave(ptr.diff())

    def by_segment_reduce(x):
        if name != "softmax":
            return torch.segment_reduce(x, name, offsets=ptr, unsafe=True)
        weights = (x - torch.segment_reduce(x.detach(), "max", offsets=ptr, unsafe=True).index_select(0, index)).exp()
        return weights / torch.segment_reduce(weights, "sum", offsets=ptr, unsafe=True).index_select(0, index)

    if name == "softmax":
        ways = {("tdgraph", 0): lambda x: ops.segment_softmax(x, ptr)}
        ways["tdgraph.nn", 0] = lambda x: nn.softmax(x, index, None, count)
        ways["PyG", 0], ways["PyG", 1] = (
            lambda x: utils.softmax(x, index, None, count),
            lambda x: utils.softmax(x, ptr=ptr),
        )
    else:
        ways = {("tdgraph", 0): lambda x: ops.segment_reduce(x, ptr, name)}
        ways["tdgraph.nn", 0] = lambda x: DROP_INS[name](x, index, count)
        ways["PyG", 0] = lambda x: utils.scatter(x, index, 0, count, name)
    ways["torch", 0] = by_segment_reduce
    if importlib.util.find_spec("torch_scatter"):
        import torch_scatter

        if name == "softmax":
            ways["torch-scatter", 0] = lambda x: torch_scatter.scatter_softmax(x, index, 0, count)
        else:
            ways["torch-scatter", 0] = lambda x: torch_scatter.segment_csr(x, ptr, reduce=name)
            ways["torch-scatter", 1] = lambda x: torch_scatter.scatter(x, index, 0, None, count, name)
    return ways


def reference(name, x, lengths):
    """PyG's result. A long segment takes torch's dense reduction instead, whose time is safe."""
    cuts = sorted(
        {0, len(lengths)} | {at + step for at in (lengths >= LONG).nonzero()[:, 0].tolist() for step in (0, 1)}
    )
    runs, results = [lengths[start:stop] for start, stop in itertools.pairwise(cuts)], []
    for run, rows in zip(runs, x.split([int(run.sum()) for run in runs])):
        if run[0] < LONG:
            results.append(contenders(name, offsets(run).to(x.device))["PyG", 0](rows))
        elif name == "softmax":
            weights = (rows - rows.detach().amax(0)).exp()
            results.append(weights / weights.sum(0))
        else:
            results.append({"sum": rows.sum, "mean": rows.mean, "max": rows.amax}[name](0, keepdim=True))
    return torch.cat(results)


def shrink(lengths, factor):
    """An input of the same kind with `factor` times fewer rows: fewer of the short segments, and shorter long ones."""
    return torch.cat([lengths[lengths < LONG][::factor], lengths[lengths >= LONG] // factor])


def prepare(name, lengths, width, device):
    """The input, the gradient of the result, and for each contender a function that gives its result and slope."""
    ptr = offsets(lengths).to(device)
    x = torch.randn(int(lengths.sum()), width, device=device, requires_grad=True)
    upstream = torch.randn(len(x) if name == "softmax" else len(lengths), width, device=device)

    def call(way):
        result = way(x)
        return result, torch.autograd.grad(result, x, upstream)[0]

    return x, upstream, {key: functools.partial(call, way) for key, way in contenders(name, ptr).items()}


def too_slow(name, lengths, width, settings, device):
    """The contenders that smaller inputs rule out. A running kernel cannot be interrupted, so this comes first."""
    skipped = {}
    for factor in (PROBE_STEP**2, PROBE_STEP):
        for key, call in prepare(name, shrink(lengths, factor), width, device)[2].items():
            if key not in skipped and (spent := settings.probe(call, PROBE_STEP)) is not None:
                skipped[key] = spent
    return skipped


def measure(name, lengths, width, settings, device="cpu"):
    """µs for each peer's best way, and for the floor: reading the input once, and writing a gradient."""
    skipped = too_slow(name, lengths, width, settings, device)
    x, upstream, calls = prepare(name, lengths, width, device)
    peers, calls = [*(peer for peer, _ in calls), "floor"], {key: calls[key] for key in calls if key not in skipped}
    expected = reference(name, x.double(), lengths)
    expected, slope = expected.detach(), torch.autograd.grad(expected, x, upstream.double())[0]
    for key, call in calls.items():
        # The peers' sums lose digits in a long segment, and they differ on the gradient of a rare tied maximum.
        tolerance, results = 1e-5 if key[0] in OURS and name != "max" else 1e-2, call()
        for got, right in zip(results, (expected, slope)):
            assert (got.detach() - right).norm() <= tolerance * right.norm(), (name, key)
        assert name != "max" or torch.equal(results[0].double(), expected), key
    plain, spare = x.detach(), torch.empty_like(x)
    calls["floor", 0] = lambda: (plain.sum(), spare.fill_(1))
    calls["floor", 0]()
    measured = settings.compare(calls, rounds=7, warm=True) | skipped
    return {peer: 1e6 * min(each for key, each in measured.items() if key[0] == peer) for peer in peers}


def gain(us):
    """Over the fastest peer, or None if tdgraph was skipped. A skipped peer counts with the time of its probe."""
    if isinstance(us["tdgraph"], Skipped):
        return None
    fastest = min(each for peer, each in us.items() if peer not in (*OURS, "floor"))
    ratio = fastest / us["tdgraph"]
    return Skipped(ratio) if isinstance(fastest, Skipped) else ratio


def mean(gains):
    value = statistics.geometric_mean(gains)
    return Skipped(value) if any(isinstance(each, Skipped) for each in gains) else value


def tabulate(title, cells, settings, device="cpu"):
    table, gains = Table(title), []
    for label, (lengths, width) in cells.items():
        for name in ("sum", "mean", "max", "softmax"):
            us = measure(name, lengths, width, settings, device)
            gains.append(gain(us))
            table.add({"input": label, "operation": name, **us, "gain": times(gains[-1]) if gains[-1] else "none"})
        if None not in gains[-4:]:
            table.gains[label] = mean(gains[-4:])
    table.note = "The gain is over the fastest peer of each row. " + (
        f"There is no mean, since tdgraph was too slow to measure in {gains.count(None)} rows."
        if None in gains
        else f"Geometric mean: {times(mean(gains))}; least: {times(min(gains))}."
    )
    return table


def run(datasets, settings):
    cells = {}
    for name, count, width in (("hiv", 128, 64), ("hiv", 1024, 256), ("hiv", 1024, 1), ("REDDIT-BINARY", 128, 64)):
        lengths = GraphBatch.from_pyg(datasets.open(name).shuffle()[: settings.pick(count, 8)]).segments().lengths
        cells[f"{len(lengths):,} {datasets.label(name)} × {width}"] = lengths, width
    yield tabulate("Pooling on the CPU, forward and backward (µs)", cells, settings)
