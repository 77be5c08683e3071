"""Reading a table of SMILES: beside a loop over PyG's `from_smiles`, and as the table grows."""

import csv
import functools
import itertools
import re
import sys
import tempfile
import time
from pathlib import Path

from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

from benchmarks.timing import Table, assert_same, times, within
from tdgraph import DataLoader, GraphBatch
from tdgraph.io import read_molecules

HIV = 41_120


def write(path, smiles, count):
    with path.open("w", newline="") as file:
        rows = ((text, at % 2) for at, text in zip(range(count), itertools.cycle(smiles)))
        csv.writer(file).writerows(itertools.chain([("smiles", "active")], rows))
    return path


def with_pyg(path):
    with path.open(newline="") as file:
        return [from_smiles(row["smiles"]) for row in csv.DictReader(file)]


def speed(path, count, label, settings):
    read = functools.partial(read_molecules, path, "active")
    contenders = {"PyG": functools.partial(with_pyg, path), "tdgraph": read}
    contenders["2 workers"] = functools.partial(read, num_workers=2)
    expected = Batch.from_data_list(with_pyg(path))
    for name in ("tdgraph", "2 workers"):
        assert_same(next(iter(DataLoader(contenders[name](), count, exclude_keys=["y", "row"]))), expected)
    us = {name: 1e6 * spent / count for name, spent in settings.compare(contenders, rounds=5, warm=True).items()}
    gains = {"gain": times(us["PyG"] / us["tdgraph"]), "gain with workers": times(us["PyG"] / us["2 workers"])}
    return Table(f"Reading {count:,} of {label} from a CSV (µs a molecule)").add({**us, **gains})


def _memory(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _read_once(path):
    """The CPU seconds, the bytes of the result, and the most that the process grew by, which only Linux tells."""
    if is_linux := sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        before = _memory("VmRSS")
    start = time.process_time()
    dataset = read_molecules(path, "active")
    spent = time.process_time() - start
    peak = _memory("VmHWM") - before if is_linux else None
    graphs = GraphBatch.from_pyg(dataset)
    return spent, sum(graphs[name].nbytes for name in ("x", "edge_index", "edge_attr", "y", "row")), peak


def growth(title, warm_up, paths):
    """It needs a process of its own, in which no freed memory waits to be used again."""
    read_molecules(warm_up, "active")
    table = Table(title)
    for count, path in paths.items():
        spent, size, peak = _read_once(path)
        memory = {"result (MB)": size / 1e6, "peak over the result": "unknown" if peak is None else times(peak / size)}
        table.add({"molecules": f"{count:,}", "CPU µs a molecule": 1e6 * spent / count, **memory})
    return table


def run(datasets, settings):
    if datasets.is_real("hiv"):
        smiles, label = GraphBatch.from_pyg(datasets.open("hiv").shuffle()).smiles, "hiv's SMILES"
    else:
        smiles, label = ["c1ccccc1" + "CC(=O)N" * (1 + at % 9) for at in range(9)], "generated SMILES"
    count, counts = settings.pick((4000, (HIV, 10 * HIV)), (8, (8, 80)))
    with tempfile.TemporaryDirectory() as folder:
        yield speed(write(Path(folder, "speed.csv"), smiles, count), count, label, settings)
        paths = {size: write(Path(folder, f"{size}.csv"), smiles, size) for size in counts}
        title = f"Reading ever more of {label}, in one process"
        yield within(900 * settings.patience, title, growth, title, write(Path(folder, "few.csv"), smiles, 8), paths)
