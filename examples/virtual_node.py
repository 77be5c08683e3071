"""OGB's kind of model for molecules: a GIN with a virtual node, on several tasks with missing labels.

    python examples/virtual_node.py
    python examples/virtual_node.py --mode padded    # on a CPU: check that a GPU would replay it

It is stock PyG, but for the import of the loader and the call of `capture`. It accumulates gradients over several
batches, and scores an exponential moving average of the weights.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv, global_add_pool, global_mean_pool
from torch_geometric.utils import to_undirected

import tdgraph
from tdgraph import DataLoader  # was: from torch_geometric.loader import DataLoader

ATOM_VALUES, BOND_VALUES, TASKS = (6, 3, 2), (3, 2, 2), 3


class Encoder(nn.Module):
    """The sum of an embedding of each column."""

    def __init__(self, values, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in values)

    def forward(self, columns):
        return sum(table(columns[:, at]) for at, table in enumerate(self.tables))


def mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU(), nn.Linear(2 * width, width))


class VirtualNodeGIN(nn.Module):
    def __init__(self, width, layers, dropout=0.1):
        super().__init__()
        self.atoms, self.start, self.head = Encoder(ATOM_VALUES, width), nn.Embedding(1, width), nn.Linear(width, TASKS)
        self.bonds = nn.ModuleList(Encoder(BOND_VALUES, width) for _ in range(layers))
        self.convs = nn.ModuleList(GINEConv(mlp(width), train_eps=True) for _ in range(layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(layers))
        self.updates, self.dropout = nn.ModuleList(mlp(width) for _ in range(layers - 1)), nn.Dropout(dropout)

    def forward(self, data):
        h = self.atoms(data.x)
        virtual = self.start(data.batch.new_zeros(data.batch[-1].item() + 1))
        for at, (bonds, conv, norm) in enumerate(zip(self.bonds, self.convs, self.norms)):
            before = h + virtual[data.batch]
            h = self.dropout(norm(conv(before, data.edge_index, bonds(data.edge_attr))).relu())
            if at < len(self.updates):
                virtual = self.updates[at](global_add_pool(before, data.batch) + virtual)
        return self.head(global_mean_pool(h, data.batch))


def molecule():
    """A random tree. Task t asks whether over a sixth of its atoms are of type t, and a third of the labels is NaN."""
    size = int(torch.randint(8, 40, ()))
    child = torch.arange(1, size)
    x, bonds = (
        (torch.rand(rows, 3) * torch.tensor(values)).long()
        for rows, values in ((size, ATOM_VALUES), (size - 1, BOND_VALUES))
    )
    edge_index, edge_attr = to_undirected(torch.stack([(torch.rand(size - 1) * child).long(), child]), bonds)
    y = ((x[:, :1] == torch.arange(TASKS)).float().mean(0, keepdim=True) > 1 / 6).float()
    return Data(
        x=x, edge_index=edge_index, edge_attr=edge_attr, y=y.masked_fill(torch.rand(1, TASKS) < 1 / 3, torch.nan)
    )


@torch.no_grad()
def accuracy(model, loader, device):
    out, y = map(torch.cat, zip(*((model(batch.to(device)), batch.y) for batch in loader)))
    return ((out > 0) == y)[y == y].float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {
        "graphs": 4000,
        "epochs": 5,
        "width": 64,
        "layers": 3,
        "accumulate": 2,
        "mode": "auto",
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="(%(default)s)")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    graphs = [molecule() for _ in range(args.graphs)]
    cut = len(graphs) // 5
    train, test = DataLoader(graphs[cut:], 32, shuffle=True), DataLoader(graphs[:cut], 32)

    model = tdgraph.capture(VirtualNodeGIN(args.width, args.layers).to(device), args.mode)
    average, optimizer = copy.deepcopy(model).eval(), torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, args.epochs + 1):
        for step, batch in enumerate(train, 1):
            batch = batch.to(device)
            is_labelled = batch.y == batch.y
            loss = F.binary_cross_entropy_with_logits(model(batch)[is_labelled], batch.y[is_labelled])
            (loss / args.accumulate).backward()
            if step % args.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                for mean, value in zip(average.state_dict().values(), model.state_dict().values()):
                    mean.lerp_(value, 0.2) if mean.is_floating_point() else mean.copy_(value)
        print(f"epoch {epoch}/{args.epochs}: loss {loss.item():.3f}", flush=True)
    print(f"held-out accuracy of the average: {accuracy(average, test, device):.3f}")
    print(tdgraph.nn.explain(model))


if __name__ == "__main__":
    main()
