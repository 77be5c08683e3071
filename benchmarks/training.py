"""Whole epochs of training, where the model decides how much a loader can gain."""

import copy
import functools
import itertools
import re
from statistics import median

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.nn import GIN

import tdgraph
from benchmarks.pipelines.common import PooledGIN, binary_loss, plain_step, shuffled
from benchmarks.timing import Table, seconds, times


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


def padding_share(loader):
    """As `explain` reports it after an epoch. The sizes depend on the batches alone, so any model will do."""
    model = PooledGIN(loader.dataset.num_features, 4, 1, 1, tdgraph.nn.global_mean_pool)
    step = tdgraph.TrainStep(model, binary_loss, torch.optim.SGD(model.parameters(), 0.0), "padded")
    for batch in loader:
        step(batch)
    return re.search(r"(\S+%) of all rows were padding", step.explain())[1]


def step_overhead(datasets, settings):
    table, dataset = Table(f"TrainStep on the CPU, {datasets.label('hiv')} (ms a step)"), datasets.open("hiv")
    for hidden, layers, size in settings.pick(((32, 2, 32), (64, 3, 128)), ((8, 2, 128),)):
        loader, steps = tdgraph.DataLoader(dataset, size, **shuffled()), {}
        model = tdgraph.nn.fuse(PooledGIN(dataset.num_features, hidden, layers, 1, tdgraph.nn.global_mean_pool))
        for name, kind in (("plain loop", plain_step), ('"auto"', tdgraph.TrainStep)):
            own = copy.deepcopy(model)
            steps[name] = kind(own, binary_loss, torch.optim.Adam(own.parameters(), fused=True))
        first = next(iter(loader))
        torch.testing.assert_close(*(step(first) for step in steps.values()))
        spent = {name: [] for name in steps}
        for at, batch in enumerate(itertools.islice(loader, 16_384 // size)):
            for name in list(steps)[:: -1 if at % 2 else 1]:
                spent[name].append(seconds(functools.partial(steps[name], batch.clone())))
        more = median(ours / plain for plain, ours in zip(*spent.values())) - 1
        ms = {name: 1000 * median(each) for name, each in spent.items()}
        row = {"model": f"{layers} layers of {hidden}", "batch": size, **ms, "more": f"{more:+.1%}"}
        table.add(row | {"padding": padding_share(loader)})
    table.note = (
        'The two take turns on each batch, and "more" is the median of those pairs. Padding is its share of all nodes, '
        'edges and graphs in an epoch under "padded", whose sizes a GPU gets too.'
    )
    return table


def run(datasets, settings):
    yield loaders(datasets, settings)
    yield step_overhead(datasets, settings)
