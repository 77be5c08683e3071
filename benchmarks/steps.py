"""Epochs of `TrainStep` on a GPU, beside PyG: plain, with workers, and under `torch.compile`."""

import copy
import functools
import os

import torch
import torch_geometric as pyg
from torch.profiler import ProfilerActivity, profile

import tdgraph
from benchmarks.pipelines.common import binary_loss, plain_step, shuffled
from benchmarks.pipelines.measuring import STEPS, train
from benchmarks.timing import Table, seconds, times

BATCHES = 64  # in an epoch, times the patience
SIZES = (32, 128, 256)


class GIN(torch.nn.Module):
    def __init__(self, graphs, width, layers):
        super().__init__()
        self.gnn = pyg.nn.GIN(graphs.num_features, width, layers, norm="batch_norm")
        self.head, self.pool = torch.nn.Linear(width, 1), pyg.nn.global_mean_pool

    def forward(self, x, edge_index, edge_attr, index, count):
        return self.head(self.pool(self.gnn(x.float(), edge_index), index, count))


class Embeddings(torch.nn.Module):
    """The sum of an embedding of each column, as OGB encodes atoms and bonds."""

    def __init__(self, values, width):
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(top + 1, width) for top in values.amax(0).tolist())
        for table in self.tables:
            torch.nn.init.xavier_uniform_(table.weight)

    def forward(self, values):
        return sum(table(values[:, at]) for at, table in enumerate(self.tables))


class GINE(torch.nn.Module):
    """OGB's baseline for molecules, without its dropout, so that the losses can be compared."""

    def __init__(self, graphs, width, layers):
        super().__init__()
        self.atoms = Embeddings(graphs.x, width)
        self.bonds = torch.nn.ModuleList(Embeddings(graphs.edge_attr, width) for _ in range(layers))
        self.convs = torch.nn.ModuleList(
            pyg.nn.GINEConv(pyg.nn.MLP([width, 2 * width, width]), train_eps=True) for _ in range(layers)
        )
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(width) for _ in range(layers))
        self.head, self.pool = torch.nn.Linear(width, 1), pyg.nn.global_mean_pool

    def forward(self, x, edge_index, edge_attr, index, count):
        x = self.atoms(x)
        for at, (bonds, conv, norm) in enumerate(zip(self.bonds, self.convs, self.norms)):
            x = norm(conv(x.relu() if at else x, edge_index, bonds(edge_attr)))
        return self.head(self.pool(x, index, count))


def forward(model, batch):
    return model(batch.x, batch.edge_index, batch.edge_attr, batch.batch, batch.num_graphs)


def _optimizer(model):
    """A small rate keeps Adam from amplifying rounding in the losses that are compared. The work is the same."""
    return torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)


def with_pyg(model, graphs, size, device, workers=0, compiled=False):
    model = copy.deepcopy(model).to(device)
    options = {"num_workers": workers, "persistent_workers": True, "pin_memory": device != "cpu"} if workers else {}
    loader = pyg.loader.DataLoader(graphs, size, exclude_keys=["smiles"], **options, **shuffled())
    call = torch.compile(model, dynamic=True, backend="eager" if device == "cpu" else "inductor") if compiled else model
    step = plain_step(functools.partial(forward, call), binary_loss, _optimizer(model))
    return loader, lambda batch: step(batch.to(device, non_blocking=bool(workers)))


def with_tdgraph(model, graphs, size, device):
    model = tdgraph.nn.fuse(copy.deepcopy(model).to(device))
    model.pool = tdgraph.nn.global_mean_pool
    loader = tdgraph.DataLoader(graphs, size, exclude_keys=["smiles"], device=device, **shuffled())
    mode = "padded" if device == "cpu" else "captured"
    return loader, tdgraph.TrainStep(model, binary_loss, _optimizer(model), mode, forward=forward)


def covered(spans):
    """The length of the union of (start, stop) pairs."""
    total = reached = 0
    for start, stop in sorted(spans):
        total, reached = total + max(stop - max(start, reached), 0), max(reached, stop)
    return total


def busy_share(epoch, device):
    """The share of a profiled epoch in which the device runs a kernel or a copy."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    kind = torch.device(device).type.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)], acc_events=True) as profiler:
        whole = seconds(epoch)
    events = [each for each in profiler.profiler.kineto_results.events() if each.device_type().name == kind]
    return covered((each.start_ns(), each.start_ns() + each.duration_ns()) for each in events) / 1e9 / whole


def cases(datasets, settings):
    """The first cells of each row, with its model, graphs and batch size."""
    batches = settings.pick(max(round(BATCHES * settings.patience), STEPS), STEPS)
    dataset = datasets.open("hiv", min(batches * max(SIZES), 41_120)).shuffle()
    for kind, width, layers in settings.pick(((GIN, 128, 4), (GINE, 300, 5)), ((GIN, 8, 1), (GINE, 8, 1))):
        model = kind(dataset, width, layers)
        for size in settings.pick(SIZES, (8,)):
            graphs = dataset[: batches * size]
            cells = {"model": f"{kind.__name__}, {layers} × {width}", "batch": size, "graphs": f"{len(graphs):,}"}
            yield cells, model, graphs, size


def measure(sides, settings):
    """ms an epoch. Only the first losses are compared, since a GPU adds PyG's messages in no fixed order."""
    first, *others = (torch.stack(train(*side, STEPS)) for side in sides.values())
    for losses in others:
        torch.testing.assert_close(losses, first, rtol=5e-3, atol=0)
    epochs = {name: functools.partial(train, *side) for name, side in sides.items()}
    return {name: 1000 * each for name, each in settings.compare(epochs, rounds=3).items()}


def against_pyg(datasets, settings, device):
    table, workers = Table(f"Training on {datasets.label('hiv')} with TrainStep (ms an epoch)"), settings.pick(4, 1)
    for cells, *case in cases(datasets, settings):
        sides = {
            "PyG": with_pyg(*case, device),
            "PyG, workers": with_pyg(*case, device, workers),
            "tdgraph": with_tdgraph(*case, device),
        }
        ms = measure(sides, settings)
        gain = table.gains[f"{cells['model']}, batch of {cells['batch']}"] = ms["PyG"] / ms["tdgraph"]
        ratios = {"gain": times(gain), "gain over workers": times(ms["PyG, workers"] / ms["tdgraph"])}
        busy = busy_share(functools.partial(train, *sides["tdgraph"]), device)
        table.add({**cells, **ms, **ratios, "device busy": f"{busy:.0%}"})
    return table


def against_compiled(datasets, settings, device):
    table = Table(f"Training on {datasets.label('hiv')} beside compiled PyG with workers (ms an epoch)")
    for cells, *case in cases(datasets, settings):
        theirs = with_pyg(*case, device, settings.pick(4, 0), compiled=True)
        ms = measure({"PyG, compiled": theirs, "tdgraph": with_tdgraph(*case, device)}, settings)
        table.add({**cells, **ms, "gain": times(ms["PyG, compiled"] / ms["tdgraph"])})
    return table
