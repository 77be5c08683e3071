"""Whole epochs of training, where the model decides how much a loader can gain."""

import copy

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.nn import GIN

import tdgraph
from benchmarks.timing import Table, times


class Model(torch.nn.Module):
    def __init__(self, inputs, hidden, layers):
        super().__init__()
        self.gnn, self.head = GIN(inputs, hidden, layers), torch.nn.Linear(hidden, 1)

    def errors(self, batch, pool):
        """[B]: the loss of each graph."""
        out = self.head(pool(self.gnn(batch.x.float(), batch.edge_index), batch.batch, len(batch.y)))
        return F.binary_cross_entropy_with_logits(out.view(-1), batch.y.float().view(-1), reduction="none")


def trainer(model, loader, loss):
    """A function that trains a copy of `model` for an epoch, and returns the first three losses."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch():
        first = []
        for batch in loader:
            optimizer.zero_grad()
            value = loss(model, batch)
            first += [value.detach().clone()] if len(first) < 3 else []
            value.backward()
            optimizer.step()
        return first

    return epoch


def plain_trainer(library, model, dataset, size):
    """The same program on PyG or on tdgraph."""
    kind = tdgraph.DataLoader if library is tdgraph else torch_geometric.loader.DataLoader
    loader = kind(dataset, size, shuffle=True, generator=torch.Generator().manual_seed(0))
    return trainer(model, loader, lambda own, batch: own.errors(batch, library.nn.global_mean_pool).mean())


def loaders(datasets, settings):
    table, dataset = Table(f"Training a GIN on {datasets.label('NCI1')} (ms an epoch)"), datasets.open("NCI1")
    cases = [(32, 2, 32), (32, 2, 128), (32, 2, 1024), (64, 3, 128), (256, 5, 128)]
    for hidden, layers, size in settings.pick(cases, cases[1:2]):
        model = Model(dataset.num_features, hidden, layers)
        epochs = {
            "PyG": plain_trainer(torch_geometric, model, dataset, size),
            "tdgraph": plain_trainer(tdgraph, model, dataset, size),
        }
        torch.testing.assert_close(epochs["tdgraph"](), epochs["PyG"](), rtol=1e-4, atol=0)
        ms = {name: 1000 * each for name, each in settings.compare(epochs, rounds=3).items()}
        label = f"{layers} layers of {hidden}"
        table.add({"model": label, "batch": size, **ms, "gain": times(ms["PyG"] / ms["tdgraph"])})
        if size == 128:
            table.gains[label] = ms["PyG"] / ms["tdgraph"]
    return table


def run(datasets, settings):
    yield loaders(datasets, settings)
