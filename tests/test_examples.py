"""Each example on small inputs. Data sets are written here in their raw formats, so that nothing is downloaded."""

import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import InMemoryDataset

from tests.loading.test_distributed import LOOPBACK, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script within this process, and returns what it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, **flags):
        monkeypatch.setattr(sys, "argv", [name, *(f"--{key.replace('_', '-')}={flags[key]}" for key in flags)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(out, label):
    """The numbers after `label`, on the first line that starts with it."""
    line = re.search(f"^{re.escape(label)}(.*)", out, re.MULTILINE)
    assert line, out
    return [float(each) for each in re.findall(r"nan|\d+(?:\.\d+)?(?:e[-+]\d+)?", line[1])]


def write_tu(root, name, node_labels=True):
    """60 graphs in the TU text format: paths of class 0 and stars of class 1."""
    files = {"A": [], "graph_indicator": [], "graph_labels": [], "node_labels": []}
    for graph in range(60):
        first, size, star = len(files["graph_indicator"]) + 1, 5 + graph % 4, graph % 3 == 0
        for node in range(first + 1, first + size):
            other = first if star else node - 1
            files["A"] += [f"{node}, {other}", f"{other}, {node}"]
        files["graph_indicator"] += [graph + 1] * size
        files["node_labels"] += [node % 2 for node in range(size)]
        files["graph_labels"].append(int(star))
    if not node_labels:
        del files["node_labels"]
    (root / name / "raw").mkdir(parents=True)
    for part, lines in files.items():
        (root / name / "raw" / f"{name}_{part}.txt").write_text("".join(f"{line}\n" for line in lines))


def test_heterogeneous(run):
    out = run("heterogeneous", graphs=400, epochs=6)
    accuracy, baseline = figures(out, "held-out accuracy")
    assert accuracy > 0.8 > baseline
    assert 0 < figures(out, "graphs with no author")[0] < 400


@pytest.mark.parametrize("from_file", [False, True])
def test_schnet(run, tmp_path, from_file):
    flags = {"graphs": 200}
    if from_file:
        molecule = runpy.run_path(str(EXAMPLES / "schnet.py"))["molecule"]
        graphs = [molecule() for _ in range(200)]
        for graph in graphs:
            graph.energy = graph.energy.double() - 1e8 * graph.num_nodes  # float32 would lose all that varies
        flags = {"data": tmp_path / "molecules.pt"}
        InMemoryDataset.save(graphs, str(flags["data"]))
    out = run("schnet", epochs=10, hidden=16, layers=1, lr=0.03, **flags)
    for name in ("energy", "force"):
        error, baseline = figures(out, f"held-out {name} MAE")
        assert error < 0.5 * baseline


def test_replay_buffer(run):
    out = run("replay_buffer", steps=100, capacity=200)
    reward, at_random, at_best = figures(out, "mean reward")
    assert reward > (at_random + at_best) / 2 and "200 graphs in the buffer" in out


@pytest.mark.parametrize("compile", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_fixed_shapes(run, compile):
    torch.compiler.reset()
    out = run("fixed_shapes", graphs=500, epochs=8, compile=compile)
    error, baseline = figures(out, "held-out RMSE")
    assert "96 calls, 94 of them replays" in out and error < 0.9 * baseline


def test_virtual_node(run):
    out = run("virtual_node", graphs=600, epochs=4, width=16, layers=2, mode="padded")
    assert figures(out, "held-out accuracy of the average")[0] > 0.6 and "60 calls, 58 of them replays" in out


def test_distributed():
    out = torchrun(EXAMPLES / "distributed.py", "--graphs=1000", "--epochs=12")
    error, baseline = figures(out, "held-out RMSE")
    assert error < 0.9 * baseline and out.count("over 800 graphs") == 12


def test_distributed_frees_ddp_before_its_group(run, monkeypatch):
    """In the other order, DDP's destructor holds the GIL and joins a thread of gloo's that may be waiting for it."""
    start, destroy = dist.init_process_group, dist.destroy_process_group
    wrap, wrappers, alive = torch.nn.parallel.DistributedDataParallel, weakref.WeakSet(), []

    def tracked(model):
        wrappers.add(parallel := wrap(model))
        return parallel

    def init_process_group(backend):
        start(backend, store=dist.HashStore(), rank=0, world_size=1)

    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(torch.cuda.device_count() + 1))  # too few GPUs, so it takes gloo
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", tracked)
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: alive.append(len(wrappers)))
    try:
        run("distributed", graphs=100, epochs=2)
    finally:
        destroy()
    assert alive == [0]


def test_micro_batches(run):
    out = run("micro_batches", graphs=50, micro_batch_size=16)
    assert figures(out, "micro-batches")[0] == 4
    assert figures(out, "largest difference")[0] < 1e-12 * figures(out, "largest gradient")[0]


def test_mutag(run, tmp_path):
    write_tu(tmp_path, "MUTAG")
    out = run("mutag", root=tmp_path, folds=2, epochs=3, steps=15)
    mean, std, epoch = figures(out, "accuracy")
    assert mean > 90 and std < 10 and 1 <= epoch <= 3


def test_mutag_s_folds_are_stratified(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    y = (torch.randperm(188) < 125).long()
    fold_of = runpy.run_path(str(EXAMPLES / "mutag.py"))["stratified_folds"](y, 10)
    for chosen, sizes in ((y == 0, {6, 7}), (y == 1, {12, 13}), (y >= 0, {18, 19})):
        assert set(fold_of[chosen].bincount(minlength=10).tolist()) == sizes


@pytest.mark.parametrize("node_labels", [True, False])
def test_same_losses(run, tmp_path, node_labels):
    write_tu(tmp_path, "PROTEINS", node_labels)
    out = run("same_losses", root=tmp_path, epochs=3, device="cpu")
    first, last, steps = figures(out, "tdgraph")
    assert first != last and steps == 6
    assert figures(out, "largest difference")[0] < 1e-9


def test_contrastive(run):
    out = run("contrastive", graphs=128, batch_size=32, epochs=6)
    for name in ("tdgraph", "PyG"):
        assert figures(out, f"{name}, epoch 6/6:")[0] < figures(out, f"{name}, epoch 1/6:")[0] - 0.05
    assert len(figures(out, "an epoch:")) == 3
