"""Graph classification on hiv: a GIN of 4 layers of 64 with batch norm, 128 graphs a batch."""

import torch
import torch_geometric as pyg

import tdgraph
from benchmarks.pipelines.common import PooledGIN, binary_loss, plain_step, shuffled, subset

NAME, STAND_IN = "GIN classification", "none"


def prepare(datasets, settings):
    return subset(datasets, "hiv", settings.pick(3072, 16))


def with_pyg(graphs, augment):
    loader = pyg.loader.DataLoader(graphs, 128, **shuffled())
    model = PooledGIN(graphs.num_features, 64, 4, 1, pyg.nn.global_mean_pool)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, plain_step(model, binary_loss, optimizer)


def with_tdgraph(graphs, augment):
    loader = tdgraph.DataLoader(tdgraph.GraphDataset(graphs), 128, **shuffled())
    model = tdgraph.nn.fuse(PooledGIN(graphs.num_features, 64, 4, 1, tdgraph.nn.global_mean_pool))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, tdgraph.TrainStep(model, binary_loss, optimizer)
