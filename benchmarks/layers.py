"""Whole epochs with fused layers, beside stock PyG and beside the same model with no work on its edges."""

import copy

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric import nn as pyg

import tdgraph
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
}


class Model(torch.nn.Module):
    """Three layers, each with batch norm."""

    def __init__(self, name, inputs):
        super().__init__()
        self.first, self.head, self.has_edges = torch.nn.Linear(inputs, WIDTH), torch.nn.Linear(WIDTH, 1), True
        self.convs = torch.nn.ModuleList(LAYERS[name]() for _ in range(3))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(WIDTH) for _ in range(3))

    def errors(self, batch, pool):
        x = (
            batch.x.float()
            if batch.x is not None
            else batch.edge_index[0].bincount(minlength=batch.num_nodes).log1p()[:, None]
        )
        x, edges = self.first(x), [batch.edge_attr.float()] if isinstance(self.convs[0], pyg.GINEConv) else []
        for conv, norm in zip(self.convs, self.norms):
            x = (
                conv(x, batch.edge_index, *edges)
                if self.has_edges
                else (conv.nn if hasattr(conv, "nn") else conv.lin)(x)
            )
            x = norm(x).relu()
        out = self.head(pool(x, batch.batch, len(batch.y)))
        return F.binary_cross_entropy_with_logits(out.view(-1), batch.y.float().view(-1), reduction="none")


def run(datasets, settings):
    table = Table("Training with fused layers, 3 of 64 with batch norm (ms a batch of 128)")
    cases = [
        *(("hiv", 4096, name) for name in LAYERS),
        *(("REDDIT-BINARY", 256, name) for name in ("GIN", "GCN", "GAT")),
    ]
    for label, count, name in settings.pick(cases, cases[1:3]):
        dataset = datasets.open(label).shuffle()[:count]
        model = Model(name, max(dataset.num_features, 1))
        models = {"tdgraph": tdgraph.nn.fuse(copy.deepcopy(model)), "no edges": copy.deepcopy(model)}
        models["no edges"].has_edges = False
        epochs = {"PyG": plain_trainer(torch_geometric, model, dataset, 128)}
        for kind in ("tdgraph", "no edges")[: 1 + (name in ("GIN", "GCN", "GAT"))]:
            epochs[kind] = plain_trainer(tdgraph, models[kind], dataset, 128)
        torch.testing.assert_close(epochs["tdgraph"](), epochs["PyG"](), rtol=2e-3, atol=0)
        batches = -(-len(dataset) // 128)
        ms = {kind: 1000 * each / batches for kind, each in settings.compare(epochs, rounds=3, warm=True).items()}
        row = {"data set": datasets.label(label), "layer": name, **ms, "no edges": ms.get("no edges", "")}
        table.add({**row, "gain": times(ms["PyG"] / ms["tdgraph"])})
        if label == "hiv":
            table.gains[name] = ms["PyG"] / ms["tdgraph"]
    yield table
