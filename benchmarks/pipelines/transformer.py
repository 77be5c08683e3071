"""A GPS transformer on hiv: 3 layers of 64 with GINE and 4 heads, 128 graphs a batch.

Both sides compute a random-walk encoding of 20 steps once, before the clock starts.
"""

import torch
import torch_geometric as pyg
from torch_geometric.nn import MLP, GINEConv, GPSConv

import tdgraph
from benchmarks.pipelines.common import binary_loss, plain_step, shuffled, subset

NAME, STAND_IN = "GPS transformer", "none"
WIDTH, WALK = 64, 20


class GPS(torch.nn.Module):
    def __init__(self, graphs, pool):
        super().__init__()
        self.walk_norm, self.pool = torch.nn.BatchNorm1d(WALK), pool
        self.nodes = torch.nn.Linear(graphs.num_features + WALK, WIDTH)
        self.edges = torch.nn.Linear(graphs.num_edge_features, WIDTH)
        self.convs = torch.nn.ModuleList(
            GPSConv(WIDTH, GINEConv(MLP([WIDTH] * 3, norm=None)), heads=4) for _ in range(3)
        )
        self.head = MLP([WIDTH, WIDTH, 1], norm=None)

    def forward(self, batch):
        x = self.nodes(torch.cat([batch.x.float(), self.walk_norm(batch.random_walk_pe)], 1))
        edge_attr = self.edges(batch.edge_attr.float())
        for conv in self.convs:
            x = conv(x, batch.edge_index, batch.batch, edge_attr=edge_attr)
        return self.head(self.pool(x, batch.batch, batch.num_graphs))


def prepare(datasets, settings):
    return subset(datasets, "hiv", settings.pick(512, 8))


def with_pyg(graphs, augment):
    dataset = list(map(pyg.transforms.AddRandomWalkPE(WALK), graphs))
    loader = pyg.loader.DataLoader(dataset, 128, **shuffled())
    model = GPS(graphs, pyg.nn.global_mean_pool)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, plain_step(model, binary_loss, optimizer)


def with_tdgraph(graphs, augment):
    dataset = tdgraph.GraphDataset(tdgraph.transforms.AddRandomWalkPE(WALK)(graphs))
    loader = tdgraph.DataLoader(dataset, 128, **shuffled())
    model = tdgraph.nn.fuse(GPS(graphs, tdgraph.nn.global_mean_pool))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, tdgraph.TrainStep(model, binary_loss, optimizer)
