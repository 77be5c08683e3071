"""What the pipelines share."""

import torch
import torch.nn.functional as F
from torch_geometric.nn import GIN, MLP


def shuffled():
    """A loader's options, which give both sides the same batches."""
    return {"shuffle": True, "generator": torch.Generator().manual_seed(0)}


def subset(datasets, name, count):
    """`count` random graphs, and their description."""
    graphs = datasets.open(name).shuffle()[:count]
    return graphs, f"{len(graphs):,} graphs, {datasets.label(name)}"


def plain_step(model, loss_fn, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_fn(model(batch), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def binary_loss(out, batch):
    return F.binary_cross_entropy_with_logits(out, batch.y.float())


class PooledGIN(torch.nn.Module):
    def __init__(self, inputs, width, layers, outputs, pool):
        super().__init__()
        self.gnn, self.pool = GIN(inputs, width, layers, norm="batch_norm"), pool
        self.head = MLP([width, width, outputs], norm=None)

    def forward(self, batch):
        return self.head(self.pool(self.gnn(batch.x.float(), batch.edge_index), batch.batch, batch.num_graphs))
