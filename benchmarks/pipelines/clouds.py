"""A PointNet++ of two levels, which learns a conformer's energy from points on its atoms, 32 clouds a batch.

Each access draws 256 of a cloud's 512 points, and rotates and jitters them. Each level keeps a quarter of its points by
farthest point sampling, and each of those takes the maximum over its 16 nearest.
"""

import torch
import torch.nn.functional as F
import torch_geometric as pyg
from torch_geometric.nn import MLP, PointNetConv

import tdgraph
from benchmarks.data import stored
from benchmarks.pipelines.common import plain_step, shuffled, subset
from tdgraph import neighbors

NAME, STAND_IN = "PointNet++", "`fps`: a torch loop over all clouds at once; `knn`: `torch.cdist` and `topk`"


def fps_by_loop(pos, batch, ratio, random_start):
    """For clouds of one size, from their first points."""
    assert not random_start
    dense = pos.view(int(batch[-1]) + 1, -1, 3).transpose(1, 2).contiguous()
    count, _, size = dense.shape
    chosen, distances = [batch.new_zeros(count)], pos.new_full((count, size), torch.inf)
    while len(chosen) < ratio * size:
        latest = dense.gather(2, chosen[-1].view(-1, 1, 1).expand(-1, 3, 1))
        distances = distances.minimum((dense - latest).square_().sum(1))
        chosen.append(distances.max(1).indices)
    return (torch.stack(chosen, 1) + size * torch.arange(count)[:, None]).flatten()


def knn_by_cdist(x, y, k, batch_x, batch_y):
    """For clouds of one size."""
    count = int(batch_x[-1]) + 1
    nearest = torch.cdist(y.view(count, -1, 3), x.view(count, -1, 3)).topk(k, largest=False, sorted=False).indices
    nearest += len(x) // count * torch.arange(count)[:, None, None]
    return torch.stack([torch.arange(len(y)).repeat_interleave(k), nearest.flatten()])


class PointNet(torch.nn.Module):
    def __init__(self, fps, knn, aggr, pool):
        super().__init__()
        self.fps, self.knn, self.pool = fps, knn, pool
        self.convs = torch.nn.ModuleList(
            PointNetConv(MLP(widths), add_self_loops=False, aggr=aggr) for widths in ([3, 32, 64], [64 + 3, 64, 128])
        )
        self.head = MLP([128, 64, 1], norm=None)

    def forward(self, clouds):
        x, pos, batch = None, clouds.pos, clouds.batch
        for conv in self.convs:
            centres = self.fps(pos, batch, 0.25, random_start=False)  # FixedPoints has shuffled the points
            edge_index = self.knn(pos, pos[centres], 16, batch, batch[centres]).flip(0)
            x, pos, batch = conv((x, None), (pos, pos[centres]), edge_index), pos[centres], batch[centres]
        return self.head(self.pool(x, batch, clouds.num_graphs))[:, 0]


def error(out, batch):
    return F.mse_loss(out, batch.y)


def _cloud(conformer, mean):
    """Points on spheres of 1 Å around the atoms."""
    pos = conformer.pos[torch.randint(conformer.num_nodes, (512,))] + F.normalize(torch.randn(512, 3))
    return pyg.transforms.NormalizeScale()(pyg.data.Data(pos=pos, y=(conformer.energy - mean).float()))


def prepare(datasets, settings):
    conformers, _ = subset(datasets, "AcAc", settings.pick(256, 2))
    mean = conformers.energy.mean()
    description = f"{len(conformers)} clouds generated around conformers, {datasets.label('AcAc')}"
    return stored(_cloud(each, mean) for each in conformers), description


def with_pyg(graphs, augment):
    T = pyg.transforms
    chain = T.Compose([T.FixedPoints(256, replace=False), T.RandomRotate(180, axis=2), T.RandomJitter(0.01)])
    dataset = graphs[:]
    dataset.transform = chain if augment else None
    loader = pyg.loader.DataLoader(dataset, 32, **shuffled())
    model = PointNet(fps_by_loop, knn_by_cdist, "max", pyg.nn.global_max_pool)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, plain_step(model, error, optimizer)


def with_tdgraph(graphs, augment):
    T = tdgraph.transforms
    chain = T.Compose([T.FixedPoints(256, replace=False), T.RandomRotate(180, axis=2), T.RandomJitter(0.01)])
    dataset = tdgraph.GraphDataset(graphs)
    dataset.transform = chain if augment else None
    loader = tdgraph.DataLoader(dataset, 32, **shuffled())
    model = PointNet(neighbors.fps, neighbors.knn, tdgraph.nn.Pool("max"), tdgraph.nn.global_max_pool)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, tdgraph.TrainStep(model, error, optimizer)
