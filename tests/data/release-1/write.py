"""Wrote the files beside it. It must run on the code of commit 2b99d56, release 0.1.0, and on no later one.

Check out tdgraph/ from that commit, and run `PYTHONPATH=. python tests/data/release-1/write.py`.
"""

import inspect
import pickle
import subprocess
import tempfile
from pathlib import Path

import torch

import tdgraph
from tdgraph import DataLoader, Field, GraphBatch
from tdgraph.batch.inherited import SAFE
from tests import released

HERE = Path(__file__).resolve().parent
subprocess.run(["git", "diff", "--quiet", "2b99d56", "--", "."], cwd=Path(tdgraph.__file__).parent, check=True)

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
for name, each in objects.items():
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(each))
    torch.save(each, HERE / f"{name}.pt")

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


def line(path, value):
    """`...` stands for a default that is no literal."""
    if not (inspect.isroutine(value) or inspect.isclass(value)) or path.endswith(("__", ".GraphBatch")):
        return path
    literals, shown = (type(None), bool, int, float, str), []
    for each in inspect.signature(value).parameters.values():
        default = each.default if each.default is each.empty or type(each.default) in literals else ...
        shown.append(each.replace(annotation=each.empty, default=default))
    return path + str(inspect.Signature(shown)).replace("Ellipsis", "...")


def public(names):
    return [name for name in names if name[0] != "_"]


with tempfile.TemporaryDirectory() as folder, released.owners(Path(folder)) as owners:
    names = {module.__name__: module.__all__ for module in (tdgraph, tdgraph.ops, tdgraph.nn, tdgraph.scatter)}
    names |= {key: public(vars(type(owners[key]))) for key in ("segments", "loader", "sampler", "writer", "pool")}
    members = public({*GraphBatch._own_names, *SAFE})
    names["tdgraph.GraphBatch"] = [name for name in members if inspect.ismethod(getattr(GraphBatch, name))]
    names["batch"] = [name for name in members if name not in names["tdgraph.GraphBatch"]]
    for key, more in {
        "tdgraph": "__version__",
        "batch": "x edge_index pos batch ptr num_graphs num_nodes num_edges num_features num_node_features "
        "num_edge_features __len__ __iter__ __getitem__ __setitem__ __delitem__ __contains__",
        "hetero": "x_dict edge_index_dict batch_dict node_types edge_types",
        "field": "level points_to dim",
        "segments": "__len__",
        "loader": "__len__ __iter__ follow_batch exclude_keys output fields device pad_to batch_transform",
        "sampler": "__len__ __iter__ max_nodes max_edges max_graphs shuffle seed epoch",
        "writer": "__len__ __enter__ __exit__",
    }.items():
        names[key] = [*names.get(key, ()), *more.split()]
    paths = sorted({f"{key}.{name}" for key, each in names.items() for name in each})
    (HERE / "api.txt").write_text("".join(f"{line(path, eval(path, owners))}\n" for path in paths))
