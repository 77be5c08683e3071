"""Whole epochs with fused layers, beside PyG, eager and compiled, and beside the model with no work on its edges."""

import copy
import os

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric import nn as pyg

import tdgraph
from benchmarks.memory import peak_bytes
from benchmarks.timing import Table, times
from benchmarks.training import plain_trainer

WIDTH = 64
LAYERS = {
    "GIN": lambda: pyg.GINConv(pyg.MLP([WIDTH, WIDTH, WIDTH], norm=None)),
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "GAT": lambda: pyg.GATConv(WIDTH, WIDTH // 4, heads=4),
    "GINE": lambda: pyg.GINEConv(pyg.MLP([WIDTH, WIDTH, WIDTH], norm=None), edge_dim=3),
    "SAGE": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "GraphConv": lambda: pyg.GraphConv(WIDTH, WIDTH),
    "GATv2": lambda: pyg.GATv2Conv(WIDTH, WIDTH // 4, heads=4),
    "Transformer": lambda: pyg.TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "GPS": lambda: pyg.GPSConv(WIDTH, LAYERS["GIN"](), heads=4),
}
MAIN = ("GIN", "GCN", "GAT")


def predict(model, x, edge_index, extra, index, count, pool):
    """The part of a step that `torch.compile` gets. `extra` is what a layer takes after its edges."""
    x = model.first(x)
    for conv, norm in zip(model.convs, model.norms):
        x = conv(x, edge_index, *extra) if model.has_edges else (conv.nn if hasattr(conv, "nn") else conv.lin)(x)
        x = norm(x).relu()
    return model.head(pool(x, index, count))


class Model(torch.nn.Module):
    """Three layers, each with batch norm."""

    def __init__(self, name, inputs):
        super().__init__()
        self.name, self.has_edges, self.predict = name, True, predict
        self.first, self.head = torch.nn.Linear(inputs, WIDTH), torch.nn.Linear(WIDTH, 1)
        self.convs = torch.nn.ModuleList(LAYERS[name]() for _ in range(3))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(WIDTH) for _ in range(3))

    def errors(self, batch, pool):
        x = (
            batch.x.float()
            if batch.x is not None
            else batch.edge_index[0].bincount(minlength=batch.num_nodes).log1p()[:, None]
        )
        extra = [batch.edge_attr.float()] if self.name == "GINE" else [batch.batch] if self.name == "GPS" else []
        out = self.predict(self, x, batch.edge_index, extra, batch.batch, len(batch.y), pool)
        return F.binary_cross_entropy_with_logits(out.view(-1), batch.y.float().view(-1), reduction="none")


def contenders(model, dataset):
    return {
        "PyG": plain_trainer(torch_geometric, model, dataset, 128),
        "tdgraph": plain_trainer(tdgraph, tdgraph.nn.fuse(copy.deepcopy(model)), dataset, 128),
    }


def measure(epochs, dataset, settings):
    """ms a batch. The first losses of each must be PyG's, unless it skips the edges."""
    losses = {kind: epoch() for kind, epoch in epochs.items()}
    for kind in losses.keys() - {"PyG", "no edges"}:
        torch.testing.assert_close(losses[kind], losses["PyG"], rtol=2e-3, atol=0)
    batches = -(-len(dataset) // 128)
    return {kind: 1000 * each / batches for kind, each in settings.compare(epochs, rounds=3, warm=True).items()}


def each_layer(datasets, settings):
    table = Table("Training with fused layers, 3 of 64 with batch norm (ms a batch of 128)")
    cases = [*(("hiv", 1024, name) for name in LAYERS), *(("REDDIT-BINARY", 256, name) for name in MAIN)]
    for label, count, name in settings.pick(cases, [("hiv", 160, "GCN"), ("hiv", 160, "GAT"), ("hiv", 16, "GPS")]):
        dataset = datasets.open(label).shuffle()[:count]
        model = Model(name, max(dataset.num_features, 1))
        epochs = contenders(model, dataset)
        if name in MAIN:
            model.has_edges = False
            epochs["no edges"] = plain_trainer(tdgraph, model, dataset, 128)
        ms = measure(epochs, dataset, settings)
        row = {"data set": datasets.label(label), "layer": name, **ms, "no edges": ms.get("no edges", "")}
        table.add({**row, "gain": times(ms["PyG"] / ms["tdgraph"])})
        if label == "hiv":
            table.gains[name] = ms["PyG"] / ms["tdgraph"]
    return table


def gain_on_threads(threads, model, dataset, settings):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ms = measure(contenders(model, dataset), dataset, settings)
    finally:
        torch.set_num_threads(before)
    return ms["PyG"] / ms["tdgraph"]


def peak_mib(step):
    step()  # makes the optimizer's state
    return peak_bytes(step) / 2**20


def in_detail(datasets, settings):
    table = Table(f"Fused layers on {datasets.label('hiv')}: compiled PyG, all cores and memory (ms a batch of 128)")
    dataset = datasets.open("hiv").shuffle()[: settings.pick(1024, 16)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for name in settings.pick(MAIN, MAIN[:1]):
        model = Model(name, dataset.num_features)
        epochs, compiled = contenders(model, dataset), copy.deepcopy(model)
        if not settings.quick:
            torch.compiler.reset()  # or the models would share one limit on recompiling
            compiled.predict = torch.compile(predict, dynamic=True)
            epochs["PyG, compiled"] = plain_trainer(torch_geometric, compiled, dataset, 128)
        ms = measure(epochs, dataset, settings)
        peer = ms.get("PyG, compiled", "")
        row = {"layer": name, "PyG": ms["PyG"], "PyG, compiled": peer, "tdgraph": ms["tdgraph"]}
        row["gain over compiled"] = peer and times(peer / ms["tdgraph"])
        row[f"gain on all cores ({cores})"] = times(gain_on_threads(cores, model, dataset, settings))
        table.add(row | {f"{kind}, MiB": peak_mib(step) for kind, step in contenders(model, dataset[:128]).items()})
    table.note = "The gain on all cores is over eager PyG. MiB is the peak of the tensors that one step makes."
    return table


def run(datasets, settings):
    yield each_layer(datasets, settings)
    yield in_detail(datasets, settings)
