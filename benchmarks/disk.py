"""Saved data sets, read from the page cache. The largest takes 9 GB under the output folder while this runs."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from torch_geometric.data import OnDiskDataset
from torch_geometric.loader import DataLoader as PygLoader

from benchmarks.data import molecules
from benchmarks.loading import per_batch
from benchmarks.startup import PeakMemory
from benchmarks.timing import Table, assert_same, drain, seconds, times
from tdgraph import DataLoader, DatasetWriter, GraphBatch


def beside_pyg(datasets, settings, folder):
    dataset = datasets.open("hiv")
    with DatasetWriter(folder / "ours", progress=False) as writer:
        writer.add(dataset)
    sqlite, mapped = OnDiskDataset(str(folder / "sqlite")), GraphBatch.load(folder / "ours")
    sqlite.extend([graph.clone() for graph in dataset])
    assert_same(next(iter(DataLoader(mapped, 128))), next(iter(PygLoader(sqlite, 128))))
    loaders = {
        "PyG, SQLite": PygLoader(sqlite, 128, shuffle=True),
        "tdgraph, in memory": DataLoader(dataset, 128, shuffle=True),
        "tdgraph, mapped": DataLoader(mapped, 128, shuffle=True),
    }
    epochs = {name: drain(loader) for name, loader in loaders.items()}
    slow = settings.compare({"PyG, SQLite": epochs.pop("PyG, SQLite")}, rounds=1)
    ms = per_batch({**slow, **settings.compare(epochs, rounds=15, least=0.2)}, loaders["PyG, SQLite"])
    theirs, memory, ours = ms.values()
    row = {**ms, "gain": times(theirs / ours), "over memory": times(ours / memory)}
    sqlite.close()
    title = f"Loading {datasets.label('hiv')} from disk (ms a batch of 128)"
    return Table(title, {"from disk": theirs / ours}).add(row)


def write(path, count):
    """The seconds in the writer, and the peak of this process's private memory."""
    step, spent = min(count, 20_000), 0
    with PeakMemory() as peak, DatasetWriter(path, progress=False) as writer:
        for first in range(0, count, step):
            graphs = molecules(step, mean=14.1, spread=0.2, first=first)
            spent += seconds(lambda: writer.add(graphs))  # noqa: B023
        spent += seconds(writer.close)
    return spent, peak.mib


def at_scale(settings, folder):
    table, batches = Table("Generated molecules of PCQM4Mv2's size, on disk"), {}
    for count in settings.pick((400_000, 4_000_000), (2000,)):
        path = folder / str(count)
        with ProcessPoolExecutor(1, multiprocessing.get_context(settings.pick("spawn", None))) as process:
            spent, peak = process.submit(write, path, count).result()
        start = time.perf_counter()
        loaded = GraphBatch.load(path)
        opened = time.perf_counter() - start
        assert loaded[-1].smiles == f"{count - 1:040}"
        loader = DataLoader(loaded, 128, shuffle=True)
        first = seconds(drain(loader)) / len(loader)
        batches[count] = drain(loader)
        gigabytes = sum(each.stat().st_size for each in path.iterdir()) / 1e9
        table.add(
            {"graphs": f"{count:,}", "GB": gigabytes, "writing, s": spent, "peak private MiB": peak}
            | {"opening, ms": 1000 * opened, "ms a batch, first epoch": 1000 * first}
        )
    yield table
    table = Table("The same molecules, in later epochs")
    for count, each in settings.compare(batches, rounds=3).items():
        table.add({"graphs": f"{count:,}", "ms a batch": 1000 * each / -(-count // 128)})
    yield table


def run(datasets, settings):
    with tempfile.TemporaryDirectory(dir=settings.out) as folder:
        yield beside_pyg(datasets, settings, Path(folder))
        yield from at_scale(settings, Path(folder))
