"""Energies and forces on AcAc: PyG's SchNet of 3 layers of 64, 32 randomly rotated conformers a batch.

As in stock SchNet, the model searches for the neighbours within 4 Å at each step.
"""

import torch
import torch.nn.functional as F
import torch_geometric as pyg

import tdgraph
import tdgraph.transforms as T
from benchmarks.data import stored
from benchmarks.pipelines.common import plain_step, shuffled, subset
from benchmarks.transforms import random_orientation  # PyG's rotations would leave the forces behind
from tdgraph import neighbors

NAME, STAND_IN = "SchNet with forces", "`radius_graph`: `torch.cdist`"
CUTOFF = 4.0


def radius_by_cdist(pos, r, batch):
    """For molecules of one size."""
    dense = pos.view(int(batch[-1]) + 1, -1, 3)
    near = torch.cdist(dense, dense) < r
    near.diagonal(0, 1, 2).fill_(False)
    graph, target, source = near.nonzero().T
    return torch.stack([source, target]) + graph * dense.shape[1]


class Potential(torch.nn.Module):
    def __init__(self, radius_graph, width=64, layers=3):
        super().__init__()
        self.radius_graph = radius_graph
        self.schnet = pyg.nn.SchNet(width, width, layers, 32, CUTOFF, interaction_graph=self.edges)

    def edges(self, pos, batch):
        edge_index = self.radius_graph(pos.detach(), CUTOFF, batch)
        return edge_index, (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=1)

    def forward(self, batch):
        """Energies [B] and forces [N, 3]."""
        pos = batch.pos.detach().requires_grad_()
        energy = self.schnet(batch.z, pos, batch.batch)[:, 0]
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


def errors(out, batch):
    return 0.1 * F.mse_loss(out[0], batch.energy) + F.mse_loss(out[1], batch.force)


def prepare(datasets, settings):
    """The mean energy is taken out, since float32 cannot hold the differences of total energies."""
    graphs, description = subset(datasets, "AcAc", settings.pick(160, 4))
    mean = graphs.energy.mean()
    return stored(each.update({"energy": (each.energy - mean).float()}) for each in graphs), description


def with_pyg(graphs, augment):
    dataset = graphs[:]
    dataset.transform = random_orientation if augment else None
    loader = pyg.loader.DataLoader(dataset, 32, **shuffled())
    model = Potential(radius_by_cdist)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, plain_step(model, errors, optimizer)


def with_tdgraph(graphs, augment):
    dataset = tdgraph.GraphDataset(graphs)
    dataset.transform = T.RandomOrientation(vectors=["force"]) if augment else None
    loader = tdgraph.DataLoader(dataset, 32, **shuffled())
    model = tdgraph.nn.fuse(Potential(neighbors.radius_graph))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, tdgraph.TrainStep(model, errors, optimizer)
