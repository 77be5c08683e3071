"""Whole epochs of stock PyG on a GPU, beside the same models under `capture` and `TrainStep`."""

import copy
import functools
import time

import torch
import torch_geometric as pyg

import tdgraph
from benchmarks.models import cases
from benchmarks.pipelines.common import plain_step, shuffled
from benchmarks.pipelines.measuring import train
from benchmarks.timing import Table, times

BATCHES = 64  # in an epoch, times the patience
CHECKED = 5  # steps whose losses are compared. From the third on, they are replays
COMPILES_UNTIL = 100  # seconds, times the patience, after which no row of `torch.compile` begins


def adam(model):
    """A small rate keeps Adam from amplifying rounding in the losses that are compared. The work is the same."""
    return torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def with_pyg(case, device, workers=0, compiled=False):
    model = copy.deepcopy(case.model).to(device)
    options = {"num_workers": workers, "persistent_workers": True, "pin_memory": device != "cpu"} if workers else {}
    loader = pyg.loader.DataLoader(case.graphs, case.batch_size, **options, **shuffled())
    call = torch.compile(model, dynamic=True, backend="eager" if device == "cpu" else "inductor") if compiled else model
    step = plain_step(call, case.loss_fn, adam(model))
    return loader, lambda batch: step(batch.to(device, non_blocking=bool(workers)))


def with_tdgraph(case, device, whole_step, mode=None, compile=False):
    model, mode = copy.deepcopy(case.model).to(device), mode or ("padded" if device == "cpu" else "captured")
    loader = tdgraph.DataLoader(case.graphs, case.batch_size, device=device, **shuffled())
    if whole_step:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)  # which the step itself fuses
        return loader, tdgraph.TrainStep(model, case.loss_fn, optimizer, mode, compile=compile)
    return loader, plain_step(tdgraph.capture(model, mode, compile=compile), case.loss_fn, adam(model))


def measure(sides, settings):
    """ms an epoch, after one in which capacities settle."""
    first, *others = (torch.stack(train(*side, CHECKED)) for side in sides.values())
    for losses in others:
        torch.testing.assert_close(losses, first, rtol=5e-3, atol=0)
    epochs = {name: functools.partial(train, *side) for name, side in sides.items()}
    return {name: 1000 * spent for name, spent in settings.compare(epochs, rounds=3).items()}


def against_pyg(datasets, settings, device):
    start, workers = time.monotonic(), settings.pick(4, 1)
    table, measured = Table("Training (ms an epoch)"), []

    def add(name, ms):
        peers = {peer: ms.get(peer, "") for peer in ("PyG", "PyG, workers", "PyG, workers, compiled")}
        best = min(spent for spent in peers.values() if spent)
        gains = {"gain": times(ms["PyG"] / ms["TrainStep"]), "over the best": times(best / ms["TrainStep"])}
        table.gains[name] = ms["PyG"] / ms["TrainStep"]
        table.add({"model": name, **peers, "capture": ms["capture"], "TrainStep": ms["TrainStep"], **gains})

    for case in cases(datasets, settings, settings.pick(max(round(BATCHES * settings.patience), CHECKED), CHECKED)):
        sides = {"PyG": with_pyg(case, device), "PyG, workers": with_pyg(case, device, workers)}
        sides |= {"capture": with_tdgraph(case, device, False), "TrainStep": with_tdgraph(case, device, True)}
        measured.append((case, measure(sides, settings)))
        add(case.name, measured[-1][1])
    for case, ms in measured[: settings.pick(3, 1)]:  # torch.compile has no second derivatives
        if time.monotonic() - start < COMPILES_UNTIL * settings.patience:
            sides = {"PyG": with_pyg(case, device), "PyG, workers, compiled": with_pyg(case, device, workers, True)}
            add(case.name, measure(sides, settings) | ms)
    table.note = (
        f"The molecules are {datasets.label('hiv')}, and the conformers {datasets.label('AcAc')}. Compiling takes "
        "long, so the first models come again at the end, beside compiled PyG, as far as time allows."
    )
    return table
