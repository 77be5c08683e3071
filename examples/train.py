"""Train an ordinary PyG model through tdgraph's loader, layers and pooling, on a GPU if there is one.

    python examples/train.py molecules.csv --targets A B      # your table of SMILES, or an SDF
    python examples/train.py                                  # 1,017 molecules that come with rdkit
    python examples/train.py --dataset PROTEINS --root data   # any TUDataset or MoleculeNet set

A file is split by scaffold. A target that has only 0 and 1 is a class, and any other is a quantity. Empty cells are
left out of the loss. The file's rows, each with its predictions, go to a new table in the current folder.

PyG downloads a named data set if it is not under the root yet.
"""

import csv
import itertools
import re
import sys
import time
import warnings
from collections import defaultdict
from importlib.resources import files
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_geometric.loader
from common import DEVICE, command_line, degree_features, hold_out
from torch_geometric.data import InMemoryDataset
from torch_geometric.datasets import MoleculeNet, TUDataset
from torch_geometric.nn import GIN, MLP, aggr
from torch_geometric.utils import from_smiles, one_hot

from tdgraph import DataLoader, GraphBatch, capture
from tdgraph.io import read_molecules, read_rows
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
        self.scale = (y - self.guess).square().nanmean(0).sqrt()
        self.scale[self.scale == 0] = 1

    def predict(self, out):
        return out * self.scale + self.guess

    def loss(self, out, y):
        return F.mse_loss(out[~y.isnan()], ((y - self.guess) / self.scale)[~y.isnan()], reduction="sum")

    def error(self, predicted, y):
        return (predicted - y)[~y.isnan()].square().mean().sqrt()


class Classification:
    """`y` is [B, tasks] of class numbers, with NaN where the class is unknown."""

    metric, baseline = "error rate", "predicting the majority class"

    def __init__(self, y, classes):
        self.classes, self.outputs = classes, classes * y.shape[1]
        self.guess = torch.stack([(y == label).sum(0) for label in range(classes)]).argmax(0)

    def predict(self, out):
        return out.view(len(out), self.classes, -1).argmax(1)

    def loss(self, out, y):
        logits = out.view(len(out), self.classes, -1)
        return F.cross_entropy(logits, y.nan_to_num(-1).long(), ignore_index=-1, reduction="sum")

    def error(self, predicted, y):
        return (predicted != y)[~y.isnan()].float().mean()


class Columns:
    """The targets of a file. `y` is [B, tasks], with NaN for an empty cell, and `is_class` is [tasks]."""

    def __init__(self, y, is_class):
        self.outputs, self.is_class, self.quantities = y.shape[1], is_class, Regression(y)

    def predict(self, out):
        """For a class, the probability of 1."""
        return torch.where(self.is_class, out.sigmoid(), self.quantities.predict(out))

    def loss(self, out, y):
        labelled = self.is_class & ~y.isnan()
        entropy = F.binary_cross_entropy_with_logits(out[labelled], y[labelled], reduction="sum")
        return entropy + self.quantities.loss(out, y.masked_fill(self.is_class, torch.nan))

    def score(self, at, predicted, y):
        """That of the target `at`, in words."""
        predicted, y = (values[~y[:, at].isnan(), at] for values in (predicted, y))
        if not len(y):
            return "no score, since no held-out row has a label"
        if not self.is_class[at]:
            error, baseline = (self.quantities.error(guess, y) for guess in (predicted, self.quantities.guess[at]))
            return f"RMSE {error:.4g} ({Regression.baseline}: {baseline:.4g})"
        if len(y.unique()) == 1:
            return f"error rate {(predicted.round() != y).float().mean():.3f} (no ROC-AUC, since all have one class)"
        return f"ROC-AUC {roc_auc(predicted[y == 1], predicted[y == 0]):.3f} (guessing: 0.500)"


def roc_auc(positives, negatives):
    """The share of pairs in which the positive has the higher score. A tie counts half."""
    ordered = negatives.sort().values
    below = torch.searchsorted(ordered, positives) + torch.searchsorted(ordered, positives, right=True)
    return below.sum().item() / (2 * len(positives) * len(negatives))


def scaffold_split(smiles):
    """[len(smiles)]: which molecules are held out. They are about a fifth, and share no scaffold with the others."""
    from rdkit import Chem, RDLogger
    from rdkit.Chem.Scaffolds.MurckoScaffold import GetScaffoldForMol

    RDLogger.DisableLog("rdApp.warning")
    by_scaffold = defaultdict(list)
    for at, text in enumerate(smiles):
        mol = Chem.MolFromSmiles(text)
        by_scaffold[Chem.MolToSmiles(GetScaffoldForMol(mol), isomericSmiles=False) if mol else text].append(at)
    groups = list(by_scaffold.values())
    if len(groups) == 1:
        print("All the molecules have one scaffold, so the split is random")
        groups = [[at] for at in range(len(smiles))]
    held_out = []
    for at in torch.randperm(len(groups)).tolist():
        if len(held_out) + len(groups[at]) <= len(smiles) // 5:
            held_out += groups[at]
    return torch.zeros(len(smiles), dtype=torch.bool).index_fill(
        0, torch.tensor(held_out or min(groups, key=len)), True
    )


def as_text(cell):
    """A spreadsheet would run a cell such as =A1 or @SUM(A1), unless an apostrophe precedes it."""
    is_formula = cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+][\d.,]*([eE][-+]?\d+)?", cell)
    return "'" * is_formula + cell


def new_file(source):
    """A name in the current folder that no file has."""
    stem = Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", source.name)).stem
    names = (Path(f"{stem}-predictions{f'-{at}' * (at > 1)}.csv") for at in itertools.count(1))
    return next(name for name in names if not name.exists())


def write_predictions(path, table, targets, results):
    """`table` with further columns. `results` has, for each row, its part of the split and then its predictions."""
    added = ["split", *(f"predicted {target}" for target in targets)]
    while not set(added).isdisjoint(table.columns):
        added = [f"new {name}" for name in added]
    with open(path, "x", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, [*table.columns, *added]))
        for row, cells in enumerate(table.to_numpy().tolist()):
            writer.writerow(map(as_text, [*cells, *results.get(row, ["skipped", *[""] * len(targets)])]))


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


def fit(train, task, args):
    """The trained model, and its loader."""
    size = args.batch_size  # batch norm cannot train on a last batch of one atom
    loader = DataLoader(train, size, shuffle=True, device=DEVICE, drop_last=len(train) % size == 1 < len(train))
    print(loader.explain())
    model = capture(fuse(Model(train.num_features, task.outputs, Pool(("mean", "max"))).to(DEVICE)))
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
    return model, loader


def predict(model, graphs, task, batch_size):
    model.eval()
    with torch.inference_mode():
        return task.predict(torch.cat([model(batch) for batch in DataLoader(graphs, batch_size, device=DEVICE)]))


def read_file(args):
    """Its molecules, and all its rows as text. A fault of the file ends the program before it trains."""
    try:
        table = read_rows(args.file, smiles=args.smiles)
        if not args.targets:
            sys.exit(f"Name the columns to predict with --targets. {args.file} has {', '.join(table.columns)}.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipped")
            dataset = read_molecules(args.file, args.targets, smiles=args.smiles, on_error="skip")
    except (OSError, ValueError, ModuleNotFoundError) as error:
        sys.exit(str(error).replace("smiles=", "--smiles"))
    messages = [message for _, message in dataset.info["skipped"]]
    # To drop labels such as ">100" would bias the model, so that is the user's choice.
    if not args.skip_bad_labels and (bad := [message for message in messages if "in the column" in message]):
        sys.exit(f"{bad[0]} Correct it, or pass --skip-bad-labels to leave out such rows ({len(bad)} in all).")
    for message in messages:
        print(f"Skipped {message}")
    return GraphBatch.from_pyg(dataset), table


def train_on_file(args):
    out = args.out or new_file(args.file)
    if out.exists() or not out.parent.is_dir():
        sys.exit(f"--out must name a new file in a folder that exists, and is {out}")
    graphs, table = read_file(args)
    graphs.set_field("x", features(graphs), level="node")
    labelled = (~graphs.y.isnan()).any(1).nonzero()[:, 0]
    labelled = labelled[torch.randperm(len(labelled))[: args.graphs]]
    if len(labelled) < 4:
        sys.exit(f"Only {len(labelled)} molecules have a label, which is too few to train on and to hold out")
    is_held_out = scaffold_split(graphs[labelled].smiles)
    train, test = labelled[~is_held_out], labelled[is_held_out]
    for target, labels in zip(args.targets, graphs.y[train].t()):
        if labels.isnan().all():
            sys.exit(f"No molecule to train on has a label for {target}")
    print(f"{len(train)} graphs to train on and {len(test)} held out, on {DEVICE}")

    y = graphs.y.to(DEVICE)
    task = Columns(y[train], ((y == 0) | (y == 1) | y.isnan()).all(0))
    predicted = predict(fit(graphs[train], task, args)[0], graphs, task, args.batch_size)
    for at, target in enumerate(args.targets):
        print(f"held-out {target}: {task.score(at, predicted[test], y[test])}")

    parts = dict.fromkeys(train.tolist(), "train") | dict.fromkeys(test.tolist(), "held out")
    results = {
        row: [parts.get(at, "unused"), *(f"{value:.7g}" for value in values)]
        for at, (row, values) in enumerate(zip(graphs.row.tolist(), predicted.tolist()))
    }
    write_predictions(out, table, args.targets, results)
    print(f"The predictions are in {out}")


def train_on_dataset(args):
    dataset = open_dataset(args.dataset, args.root).shuffle()[: args.graphs]
    graphs = GraphBatch.from_pyg(dataset)
    known = graphs.y[~graphs.y.isnan()]
    has_classes = not known.is_floating_point() or set(known.tolist()) <= {0, 1}
    graphs.set_field("x", features(graphs), level="node")
    graphs.set_field("y", graphs.y.float().view(len(graphs), -1), level="graph")
    train, test = hold_out(graphs)
    y = train.y.to(DEVICE)
    task = Classification(y, int(known.max()) + 1) if has_classes else Regression(y)
    print(f"{len(train)} graphs to train on and {len(test)} held out, on {DEVICE}")

    model, loader = fit(train, task, args)
    predicted = predict(model, test, task, args.batch_size)
    error, baseline = (task.error(guess, test.y.to(DEVICE)) for guess in (predicted, task.guess))
    print(f"held-out {task.metric}: {error:.3f} ({task.baseline}: {baseline:.3f})")

    plain = Model(graphs.num_features, task.outputs, aggr.MultiAggregation(["mean", "max"])).to(DEVICE)
    plain_loader = torch_geometric.loader.DataLoader(train.to_data_list(), args.batch_size, shuffle=True)
    ours, theirs = epoch_time(loader, trainer(model, task)), epoch_time(plain_loader, trainer(plain, task))
    print(f"training an epoch: {ours:.0f} ms (PyG: {theirs:.0f} ms, {theirs / ours:.1f} times as long)")

    # Both loaders are given the data set as PyG opened it.
    ours = epoch_time(DataLoader(dataset, args.batch_size, shuffle=True))
    theirs = epoch_time(torch_geometric.loader.DataLoader(dataset, args.batch_size, shuffle=True))
    print(f"loading an epoch: {ours:.2f} ms (PyG: {theirs:.2f} ms, {theirs / ours:.1f} times as long)")


def main():
    parser = command_line(__doc__, root="data", epochs=100, batch_size=64)
    parser.add_argument("file", nargs="?", type=Path, help="a table of SMILES, or an SDF")
    parser.add_argument("--targets", nargs="+", metavar="COLUMN", help="the file's columns to predict")
    parser.add_argument("--smiles", metavar="COLUMN", help="the column of SMILES, if its name does not say so")
    parser.add_argument("--skip-bad-labels", action="store_true", help="leave out rows whose label is no number")
    parser.add_argument("--out", type=Path, help="a new file for the predictions")
    parser.add_argument("--dataset", help="the name of a TUDataset or MoleculeNet set")
    parser.add_argument("--graphs", type=int, help="use only so many, chosen at random")
    args = parser.parse_args()
    if args.dataset if args.file else args.targets or args.smiles or args.out:
        parser.error("--targets, --smiles and --out go with a file, which comes first, and --dataset with none")
    torch.manual_seed(0)
    (train_on_file if args.file else train_on_dataset)(args)


if __name__ == "__main__":
    main()
