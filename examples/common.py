"""The model and the data that several examples share."""

import argparse

import torch
from torch_geometric.data import Data
from torch_geometric.nn import MLP, GINConv
from torch_geometric.utils import degree, one_hot, to_undirected

from tdgraph import GraphBatch
from tdgraph.nn import global_add_pool

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
COLOURS = 4
MAX_DEGREE = 63


class GIN(torch.nn.Module):
    """GIN-0 of Xu et al. 2019: the sum of a linear readout of the input and of each layer's output."""

    def __init__(self, inputs, outputs, hidden=32, layers=4, batch_norm=True, dropout=0.0, pool=global_add_pool):
        super().__init__()
        widths, norm = [inputs] + [hidden] * layers, "batch_norm" if batch_norm else None
        self.convs = torch.nn.ModuleList(
            GINConv(MLP([width, hidden, hidden], norm=norm, plain_last=False)) for width in widths[:-1]
        )
        self.heads = torch.nn.ModuleList(torch.nn.Linear(width, outputs) for width in widths)
        self.dropout, self.pool = torch.nn.Dropout(dropout), pool

    def forward(self, batch):
        """A PyG `Batch` or a `GraphBatch` -> [B, outputs]."""
        states = [batch.x]
        for conv in self.convs:
            states.append(conv(states[-1], batch.edge_index))
        if isinstance(batch, GraphBatch):  # it knows its offsets, so nothing has to look at `batch.batch`
            pooled = [batch.pool(h, "sum") for h in states]
        else:
            pooled = [self.pool(h, batch.batch, batch.num_graphs) for h in states]
        return sum(self.dropout(head(h)) for head, h in zip(self.heads, pooled))


def coloured_graphs(count):
    """Random trees of 5 to 40 coloured nodes. `y` is the number of links between nodes of one colour."""
    graphs = []
    for size in torch.randint(5, 41, (count,)).tolist():
        colour, child = torch.randint(COLOURS, (size,)), torch.arange(1, size)
        parent = (torch.rand(size - 1) * child).long()
        y = (colour[parent] == colour[child]).sum().float().view(1, 1)
        graphs.append(Data(x=one_hot(colour, COLOURS), edge_index=to_undirected(torch.stack([parent, child])), y=y))
    return GraphBatch.from_pyg(graphs)


def degree_features(graphs):
    """[N, 64]: one-hot degrees, for graphs that have no `x`."""
    degrees = degree(graphs.edge_index[0], graphs.num_nodes, torch.long)
    return one_hot(degrees.clamp(max=MAX_DEGREE), MAX_DEGREE + 1)


def hold_out(graphs):
    """A random four fifths of a `GraphBatch` to train on, and the rest."""
    order, cut = torch.randperm(len(graphs)), len(graphs) // 5
    return graphs[order[cut:]], graphs[order[:cut]]


def command_line(description, **defaults):
    """A parser with a flag for each default: `batch_size=32` gives `--batch-size`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help="(%(default)s)")
    return parser
