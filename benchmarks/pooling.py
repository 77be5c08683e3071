"""Pooling, forward and backward, beside the fastest way that each peer has."""

import importlib.util
import statistics

import torch
from torch_geometric import utils

from benchmarks.data import offsets
from benchmarks.timing import Table, times
from tdgraph import GraphBatch, nn, ops

OURS = ("tdgraph", "tdgraph.nn")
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


def measure(name, lengths, width, settings, device="cpu"):
    """µs for each peer's best way, and for the floor: reading the input once, and writing a gradient."""
    ptr = offsets(lengths).to(device)
    x = torch.randn(int(ptr[-1]), width, device=device, requires_grad=True)
    ways = contenders(name, ptr)
    expected = ways["PyG", 0](x.detach().double())
    upstream = torch.randn_like(expected, dtype=x.dtype)
    calls = {key: lambda way=way: torch.autograd.grad(way(x), x, upstream)[0] for key, way in ways.items()}
    (slope,) = torch.autograd.grad(ways["PyG", 0](x.double()), x, upstream.double())
    for key, way in ways.items():
        # The peers' sums lose digits in a long segment, and they differ on the gradient of a rare tied maximum.
        tolerance = 1e-5 if key[0] in OURS and name != "max" else 1e-2
        for got, right in ((way(x), expected), (calls[key](), slope)):
            assert (got - right).norm() <= tolerance * right.norm(), (name, key)
    assert name != "max" or all(torch.equal(way(x).double(), expected) for way in ways.values())
    plain, spare = x.detach(), torch.empty_like(x)
    calls["floor", 0] = lambda: (plain.sum(), spare.fill_(1))
    measured = settings.compare(calls, rounds=7)
    return {peer: 1e6 * min(each for key, each in measured.items() if key[0] == peer) for peer, _ in measured}


def tabulate(title, cells, settings, device="cpu"):
    table, gains = Table(title), []
    for label, (lengths, width) in cells.items():
        for name in ("sum", "mean", "max", "softmax"):
            us = measure(name, lengths, width, settings, device)
            gains.append(min(each for peer, each in us.items() if peer not in (*OURS, "floor")) / us["tdgraph"])
            table.rows.append({"input": label, "operation": name, **us, "gain": times(gains[-1])})
        table.gains[label] = statistics.geometric_mean(gains[-4:])
    table.note = (
        f"The gain is over the fastest peer of each row. Geometric mean: {times(statistics.geometric_mean(gains))}; "
        f"least: {times(min(gains))}."
    )
    return table


def run(datasets, settings):
    cells = {}
    for name, count, width in (("hiv", 128, 64), ("hiv", 1024, 256), ("hiv", 1024, 1), ("REDDIT-BINARY", 128, 64)):
        lengths = GraphBatch.from_pyg(datasets.open(name).shuffle()[: settings.pick(count, 8)]).segments().lengths
        cells[f"{len(lengths):,} {datasets.label(name)} × {width}"] = lengths, width
    yield tabulate("Pooling on the CPU, forward and backward (µs)", cells, settings)
