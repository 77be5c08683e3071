"""Wrote the files beside it. It must run on the code of commit 5eb80ed, and on no later one.

Unpack tdgraph/ of that commit into a folder, and run `PYTHONPATH=FOLDER:. python tests/data/release-2/write.py`.
"""

import pickle
from pathlib import Path

import torch

import tdgraph
from tdgraph import DataLoader, Field, GraphBatch, GraphDataset
from tests import released

HERE = Path(__file__).resolve().parent
assert not hasattr(tdgraph, "capture"), "this is later code"

molecules = [released.molecule(number) for number in range(3)]
homogeneous = GraphBatch.from_pyg(molecules, released.FIELDS)
objects = {
    "homogeneous": homogeneous,
    "heterogeneous": GraphBatch.from_pyg([released.citation(number) for number in range(3)]),
    "padded": GraphBatch.from_pyg([released.plain(number) for number in range(3)]).pad_to(**released.PADDED),
    "single": homogeneous[1],
    "pyg": next(iter(DataLoader(molecules, 3, fields=released.FIELDS))),
    "field": Field("edge", points_to=("node", "node"), dim=1),
    "segments": homogeneous.segments(),
}
for name, value in objects.items():
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))
GraphDataset(homogeneous, info=released.INFO).save(HERE / "dataset", overwrite=True)

checkpoints = {}
for order, workers, stop in released.CHECKPOINTS:
    torch.manual_seed(0)
    loader, resumed = released.loader(order, workers), released.loader(order, workers)
    list(released.epoch(loader, 0))
    rest = released.epoch(loader, 1)
    for _ in range({"within": 2, "last": len(loader), "between": len(loader) + 1}[stop]):
        next(rest, None)
    state = loader.state_dict()
    resumed.load_state_dict(state)
    runs = released.go_on(resumed, resumed if stop == "within" else []), released.go_on(loader, rest)
    after, unbroken = ([[batch.y.tolist() for batch in epoch] for epoch in run] for run in runs)
    assert after == unbroken, (order, workers, stop)
    checkpoints[order, workers, stop] = state, after
torch.save(checkpoints, HERE / "checkpoints.pt")
