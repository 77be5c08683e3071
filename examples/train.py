"""Train an ordinary PyG model through tdgraph's loader, layers and pooling, on a GPU if there is one.

    python examples/train.py                                  # 1,017 molecules that come with rdkit
    python examples/train.py --dataset PROTEINS --root data   # any TUDataset or MoleculeNet set

PyG downloads a named data set if it is not under the root yet.
"""

import csv
import time
from importlib.resources import files

import torch
import torch.nn.functional as F
import torch_geometric.loader
from common import DEVICE, command_line, degree_features, hold_out
from torch_geometric.data import InMemoryDataset
from torch_geometric.datasets import MoleculeNet, TUDataset
from torch_geometric.nn import GIN, MLP, aggr
from torch_geometric.utils import from_smiles, one_hot

from tdgraph import DataLoader, GraphBatch
from tdgraph.nn import Pool, fuse


class Activities(InMemoryDataset):
    """The molecules of the assay CHEMBL2321810 in the rdkit wheel. `y` is the measured activity."""

    def __init__(self):
        super().__init__()
        folder = files("rdkit") / "Contrib/FreeWilson/data"
        rows = csv.DictReader((folder / "CHEMBL2321810_act.csv").read_text().splitlines())
        activity, graphs = {row["Name"]: float(row["Act"]) for row in rows}, []
        for smiles, name in map(str.split, (folder / "CHEMBL2321810.smi").read_text().splitlines()):
            graphs.append(from_smiles(smiles))
            graphs[-1].y = torch.tensor([[activity[name]]])
        self.data, self.slices = self.collate(graphs)


class Model(torch.nn.Module):
    def __init__(self, inputs, outputs, pool, hidden=64):
        super().__init__()
        self.gnn = GIN(inputs, hidden, num_layers=3, norm="batch_norm", jk="cat")
        self.pool = pool
        self.head = MLP([2 * hidden, hidden, outputs], norm=None)

    def forward(self, batch):
        return self.head(self.pool(self.gnn(batch.x, batch.edge_index), batch.batch, batch.ptr, batch.num_graphs))


class Regression:
    """`y` is [B, tasks], with NaN where nothing was measured."""

    metric, baseline = "RMSE", "predicting the mean"

    def __init__(self, y):
        self.outputs, self.guess = y.shape[1], y.nanmean(0)

    def predict(self, out):
        return out + self.guess

    def loss(self, out, y):
        return F.mse_loss(self.predict(out)[~y.isnan()], y[~y.isnan()], reduction="sum")

    def error(self, predicted, y):
        return (predicted - y)[~y.isnan()].square().mean().sqrt()


class Classification:
    """`y` is [B, tasks] of class numbers, with NaN where the class is unknown."""

    metric, baseline = "error rate", "predicting the majority class"

    def __init__(self, y, classes):
        self.classes, self.outputs = classes, classes * y.shape[1]
        self.guess = torch.stack([(y == each).sum(0) for each in range(classes)]).argmax(0)

    def predict(self, out):
        return out.view(len(out), self.classes, -1).argmax(1)

    def loss(self, out, y):
        logits = out.view(len(out), self.classes, -1)
        return F.cross_entropy(logits, y.nan_to_num(-1).long(), ignore_index=-1, reduction="sum")

    def error(self, predicted, y):
        return (predicted != y)[~y.isnan()].float().mean()


def open_dataset(name, root):
    if name is None:
        return Activities()
    return MoleculeNet(root, name) if name.lower() in MoleculeNet.names else TUDataset(root, name)


def features(graphs):
    if graphs.x is None:
        return degree_features(graphs)
    if graphs.x.is_floating_point():
        return graphs.x
    # Each column of a molecule's atoms is a category.
    return torch.cat([one_hot(column.unique(return_inverse=True)[1]) for column in graphs.x.t()], dim=1)


def epoch_time(loader, step=lambda batch: None):
    """Milliseconds for the fastest of three epochs, after one that fills PyG's cache and compiles our kernels."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for batch in loader:
            step(batch)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:])


def trainer(model, task):
    optimizer = torch.optim.Adam(model.train().parameters())

    def step(batch):
        batch = batch.to(DEVICE)
        optimizer.zero_grad()
        task.loss(model(batch), batch.y).backward()
        optimizer.step()

    return step


def main():
    parser = command_line(__doc__, root="data", epochs=100, batch_size=64)
    parser.add_argument("--dataset", help="the name of a TUDataset or MoleculeNet set")
    parser.add_argument("--graphs", type=int, help="use only so many, chosen at random")
    args = parser.parse_args()
    torch.manual_seed(0)

    dataset = open_dataset(args.dataset, args.root).shuffle()[: args.graphs]
    graphs = GraphBatch.from_pyg(dataset)
    known = graphs.y[~graphs.y.isnan()]
    has_classes = not known.is_floating_point() or set(known.tolist()) <= {0, 1}
    graphs.set_field("x", features(graphs), level="node")
    graphs.set_field("y", graphs.y.float().view(len(graphs), -1), level="graph")
    train, test = hold_out(graphs)
    y = train.y.to(DEVICE)
    task = Classification(y, int(known.max()) + 1) if has_classes else Regression(y)

    loader = DataLoader(train, args.batch_size, shuffle=True, device=DEVICE)
    print(f"{len(train)} graphs to train on and {len(test)} held out, on {DEVICE}\n{loader.explain()}")
    model = fuse(Model(graphs.num_features, task.outputs, Pool(("mean", "max"))).to(DEVICE))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=args.epochs * len(loader))
    for epoch in range(1, args.epochs + 1):
        total = 0
        for batch in loader:
            loss = task.loss(model(batch), batch.y)
            optimizer.zero_grad()
            (loss / batch.num_graphs).backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch}/{args.epochs}: loss {total / len(train):.4f}", flush=True)

    model.eval()
    with torch.inference_mode():
        out = torch.cat([model(batch) for batch in DataLoader(test, args.batch_size, device=DEVICE)])
    error, baseline = (task.error(each, test.y.to(DEVICE)) for each in (task.predict(out), task.guess))
    print(f"held-out {task.metric}: {error:.3f} ({task.baseline}: {baseline:.3f})")

    plain = Model(graphs.num_features, task.outputs, aggr.MultiAggregation(["mean", "max"])).to(DEVICE)
    plain_loader = torch_geometric.loader.DataLoader(train.to_data_list(), args.batch_size, shuffle=True)
    ours, theirs = epoch_time(loader, trainer(model, task)), epoch_time(plain_loader, trainer(plain, task))
    print(f"training an epoch: {ours:.0f} ms (PyG: {theirs:.0f} ms, {theirs / ours:.1f} times as long)")

    # Both loaders are given the data set as PyG opened it.
    ours = epoch_time(DataLoader(dataset, args.batch_size, shuffle=True))
    theirs = epoch_time(torch_geometric.loader.DataLoader(dataset, args.batch_size, shuffle=True))
    print(f"loading an epoch: {ours:.2f} ms (PyG: {theirs:.2f} ms, {theirs / ours:.1f} times as long)")


if __name__ == "__main__":
    main()
