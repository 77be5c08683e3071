"""What a new process pays: the import, the first batch with and without numba's cache, and memory. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from benchmarks.timing import Table

SCRIPT = """
import json, sys, time
import torch, torch_geometric.loader
from torch_geometric.data import InMemoryDataset
from benchmarks.startup import PeakMemory
torch.set_num_threads(1)
dataset = InMemoryDataset()
dataset.load(sys.argv[2])
marks = [time.perf_counter()]
with PeakMemory() as peak:
    library = __import__(sys.argv[1], fromlist=["DataLoader"])
    marks.append(time.perf_counter())
    loader = library.DataLoader(dataset, 128, shuffle=True)
    next(iter(loader))
    marks.append(time.perf_counter())
    for batch in loader:
        pass
spent = {"import, s": marks[1] - marks[0], "first batch, s": marks[2] - marks[1]}
print(json.dumps({**spent, "more private MiB at the peak": peak.mib - peak.start}))
"""


class PeakMemory:
    """Samples this process's private memory in MiB. Its resident size would count mapped files too."""

    def __enter__(self):
        self.start = self.mib = self._now()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    @staticmethod
    def _now():
        (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
        return int(line.split()[1]) / 1024

    def _watch(self):
        while not self._done.wait(0.01):
            self.mib = max(self.mib, self._now())

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self.mib = max(self.mib, self._now())


def run(datasets, settings):
    table = Table(f"A new process, after importing PyG and opening {datasets.label('hiv')}, through one epoch")
    cases = {"PyG": "torch_geometric.loader", "tdgraph, first run": "tdgraph", "tdgraph, later runs": "tdgraph"}
    with tempfile.TemporaryDirectory(dir=settings.out) as folder:
        dataset, path = datasets.open("hiv"), os.path.abspath(f"{folder}/graphs.pt")
        dataset.save(list(dataset), path)
        env = {**os.environ, **settings.pick({"NUMBA_CACHE_DIR": os.path.abspath(folder)}, {})}
        for label, library in list(cases.items())[settings.pick(0, 2) :]:
            command = [sys.executable, "-c", SCRIPT, library, path]
            printed = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[1])
            table.add({"loader": label, **json.loads(printed)})
    yield table
