"""Pooling, loading, training, neighbours and messages on a CUDA device. Without `--root` it needs no data files."""

import dataclasses

import torch
from torch_geometric.loader import DataLoader as PygLoader

from benchmarks import headline, messages, pooling
from benchmarks.data import Datasets, offsets, sizes
from benchmarks.loading import per_batch
from benchmarks.neighbors import on_a_gpu
from benchmarks.timing import Once, Table, assert_same, drain, times, within
from tdgraph import DataLoader, GraphBatch, ops


def shapes(settings):
    count = settings.pick(40_000, 50)
    even = sizes(count, 25.5, 0.4)
    return {"even": even, "skewed": torch.cat([even[: count // 8], torch.tensor([25 * count]), even[: count // 8]])}


def against_peers(datasets, settings, device):
    cells = {
        f"{label} × {width}": (lengths, width)
        for label, lengths in shapes(settings).items()
        for width in (1, 3, 64, 256)
    }
    return pooling.tabulate("Pooling on the GPU, forward and backward (µs)", cells, settings, device)


def reductions(lengths, width, device):
    x, ptr = torch.randn(int(lengths.sum()), width, device=device), offsets(lengths).to(device)
    return x, ptr, {name: lambda name=name: ops.segment_reduce(x, ptr, name) for name in ("sum", "max")}


def bandwidth(datasets, settings, device):
    table = Table("Pooling large inputs, forward: bytes moved a second, as a share of a copy's")
    for label, lengths in shapes(settings).items():
        for width in (1, 3, 64, 256):
            repeated = lengths.repeat(max(settings.pick(128, 1) // width, 1))
            small = reductions(pooling.shrink(repeated, pooling.PROBE_STEP), width, device)[2]
            x, ptr, calls = reductions(repeated, width, device)
            calls = {name: calls[name] for name in small if settings.probe(small[name], pooling.PROBE_STEP) is None}
            for name, call in calls.items():
                expected = pooling.reference(name, x.double(), repeated)
                assert (call() - expected).norm() <= 1e-5 * expected.norm(), (name, label, width)
            measured = settings.compare({"copy": x.clone, **calls})
            moved, rate = x.nbytes + ptr.nbytes + 4 * width * len(ptr), 2 * x.nbytes / measured.pop("copy")
            shares = dict.fromkeys(small, "skipped")
            for name, each in measured.items():
                shares[name] = f"{moved / each / rate:.0%}" + " (once)" * isinstance(each, Once)
            table.add({"sizes": label, "width": width, "copy, GB/s": rate / 1e9, **shares})
    return table


def loading(datasets, settings, device):
    dataset = datasets.open("hiv", 16_384)
    theirs = PygLoader(dataset, 1024, shuffle=True)
    pinned = PygLoader(dataset, 1024, shuffle=True, pin_memory=True, num_workers=2, persistent_workers=True)
    ours = {
        "from the host": DataLoader(dataset, 1024, shuffle=True, device=device),
        "from the device": DataLoader(GraphBatch.from_pyg(dataset).to(device), 1024, shuffle=True),
    }
    for loader in ours.values():
        torch.manual_seed(0)
        expected = next(iter(theirs)).to(device)
        torch.manual_seed(0)
        assert_same(next(iter(loader)), expected)
    epochs = {
        "PyG": lambda: drain(batch.to(device) for batch in theirs)(),
        "PyG, pinned, 2 workers": lambda: drain(batch.to(device, non_blocking=True) for batch in pinned)(),
    }
    ms = per_batch(settings.compare(epochs | {name: drain(each) for name, each in ours.items()}, rounds=3), theirs)
    gains = {name: ms["PyG"] / ms[name] for name in ours}
    peers = {name: ms[name] for name in epochs}
    table = Table("Loading to the device (ms a batch of 1,024 molecules)", gains)
    for name in ours:
        table.add({"data set": name, **peers, "tdgraph": ms[name], "gain": times(gains[name])})
    return table


# Each part, the seconds of its process, and the limit for a contender in a row.
PARTS = {
    "headline": (headline.against_pyg, 170, 2),
    "pooling": (against_peers, 55, 0.1),
    "bandwidth": (bandwidth, 20, 0.1),
    "loading": (loading, 25, 2),
    "neighbors": (on_a_gpu, 20, 0.5),
    "messages": (messages.against_pyg, 35, 0.1),
}


def measure(part, datasets, settings, device, threads):
    """With `--quick`, `device` may be the CPU, so that this code is checked where no GPU is."""
    function, _, limit = PARTS[part]
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return function(datasets, dataclasses.replace(settings, limit=limit), device)


def run(datasets, settings, parts=PARTS):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = Datasets(datasets.root, datasets.quick), settings, device, torch.get_num_threads()
    for part in parts:
        yield within(PARTS[part][1] * settings.patience, f"gpu.{part}", measure, part, *arguments)
