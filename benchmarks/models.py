"""Stock PyG models for the benchmarks of `capture`, without dropout, so that their losses can be compared."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_geometric as pyg
from torch import nn

from benchmarks.data import stored
from benchmarks.pipelines.common import PooledGIN, binary_loss
from benchmarks.pipelines.forces import CUTOFF, Potential, errors
from tdgraph import neighbors


class Embeddings(nn.Module):
    """The sum of an embedding of each column, as OGB encodes atoms and bonds."""

    def __init__(self, values, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(top + 1, width) for top in values.amax(0).tolist())
        for table in self.tables:
            nn.init.xavier_uniform_(table.weight)

    def forward(self, values):
        return sum(table(values[:, at]) for at, table in enumerate(self.tables))


class VirtualNodeGIN(nn.Module):
    """OGB's baseline for molecules."""

    def __init__(self, graphs, width, layers):
        super().__init__()
        self.atoms, self.start, self.head = Embeddings(graphs.x, width), nn.Embedding(1, width), nn.Linear(width, 1)
        self.bonds = nn.ModuleList(Embeddings(graphs.edge_attr, width) for _ in range(layers))
        sizes = [width, 2 * width, width]
        self.convs = nn.ModuleList(pyg.nn.GINEConv(pyg.nn.MLP(sizes), train_eps=True) for _ in range(layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(layers))
        self.updates = nn.ModuleList(pyg.nn.MLP(sizes, plain_last=False) for _ in range(layers - 1))

    def forward(self, batch):
        h, virtual = self.atoms(batch.x), self.start(batch.batch.new_zeros(batch.batch[-1].item() + 1))
        for at, (bonds, conv, norm) in enumerate(zip(self.bonds, self.convs, self.norms)):
            before = h + virtual[batch.batch]
            h = norm(conv(before, batch.edge_index, bonds(batch.edge_attr)))
            if at < len(self.updates):
                h, virtual = h.relu(), self.updates[at](pyg.nn.global_add_pool(before, batch.batch) + virtual)
        return self.head(pyg.nn.global_mean_pool(h, batch.batch))


class GAT(nn.Module):
    def __init__(self, graphs, width, layers):
        super().__init__()
        self.gnn, self.head = pyg.nn.GAT(graphs.num_features, width, layers, heads=4), nn.Linear(width, 1)

    def forward(self, batch):
        return self.head(pyg.nn.global_mean_pool(self.gnn(batch.x.float(), batch.edge_index), batch.batch))


class GPS(nn.Module):
    def __init__(self, graphs, width, layers):
        super().__init__()
        self.atoms, self.bonds = Embeddings(graphs.x, width), Embeddings(graphs.edge_attr, width)
        local = (pyg.nn.GINEConv(pyg.nn.MLP([width] * 3, norm=None)) for _ in range(layers))
        self.convs, self.head = nn.ModuleList(pyg.nn.GPSConv(width, conv, 4) for conv in local), nn.Linear(width, 1)

    def forward(self, batch):
        h, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv in self.convs:
            h = conv(h, batch.edge_index, batch.batch, edge_attr=bonds)
        return self.head(pyg.nn.global_mean_pool(h, batch.batch))


class ForceField(nn.Module):
    """Continuous filters on stored edges, with forces as the energy's gradient."""

    def __init__(self, graphs, width, layers):
        super().__init__()
        self.atoms, self.head = nn.Embedding(10, width), nn.Linear(width, 1)
        self.filters = nn.ModuleList(pyg.nn.MLP([16, width, width], act="silu", norm=None) for _ in range(layers))
        self.updates = nn.ModuleList(pyg.nn.MLP([width] * 3, act="silu", norm=None) for _ in range(layers))
        self.register_buffer("frequencies", torch.arange(1, 17) * torch.pi / CUTOFF)

    def forward(self, batch):
        h, pos, (source, target) = self.atoms(batch.z), batch.pos.detach().requires_grad_(), batch.edge_index
        basis = ((pos[source] - pos[target]).norm(dim=1, keepdim=True) * self.frequencies).sin()
        for filters, update in zip(self.filters, self.updates):
            h = h + update(pyg.utils.scatter(h[source] * filters(basis), target, 0, len(h), "mean"))
        energy = pyg.nn.global_add_pool(self.head(h), batch.batch)[:, 0]
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


def small_gin(graphs, width, layers):
    return PooledGIN(graphs.num_features, width, layers, 1, pyg.nn.global_mean_pool)


def schnet(graphs, width, layers):
    """Stock PyG has no neighbour search without an extension, so both sides use tdgraph's."""
    return Potential(neighbors.radius_graph, width, layers)


def conformers(datasets, count):
    graphs = datasets.open("AcAc", count)
    mean = graphs.energy.mean()
    return stored(
        graph.update({"energy": (graph.energy - mean).float(), "edge_index": neighbors.radius_graph(graph.pos, 3.0)})
        for graph in graphs
    )


class Case(NamedTuple):
    name: str
    model: torch.nn.Module
    loss_fn: Callable
    graphs: pyg.data.Dataset
    batch_size: int


# The name, the model, its width and depth, and whether it has forces.
MODELS = [
    ("GIN", small_gin, 128, 4, False),
    ("OGB's GIN with a virtual node", VirtualNodeGIN, 300, 5, False),
    ("GAT", GAT, 128, 3, False),
    ("GPS", GPS, 64, 4, False),
    ("forces on stored edges", ForceField, 64, 3, True),
    ("SchNet with forces", schnet, 64, 3, True),
]


def cases(datasets, settings, batches, width=None):
    """Each model, with graphs for an epoch of so many batches."""
    size, small = settings.pick((128, 32), (8, 4))
    molecules = datasets.open("hiv", min(batches * size, 41_120)).shuffle()[: batches * size]
    frames = conformers(datasets, min(batches * small, 2300))[: batches * small]
    for name, build, usual, layers, has_forces in MODELS:
        shape, graphs = settings.pick((width or usual, layers), (8, 1)), frames if has_forces else molecules
        loss_fn, batch_size = (errors, small) if has_forces else (binary_loss, size)
        yield Case(f"{name}, {shape[1]} × {shape[0]}", build(graphs, *shape), loss_fn, graphs, batch_size)
