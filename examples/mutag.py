"""The 10-fold protocol of "How Powerful are Graph Neural Networks?" (Xu et al. 2019), on a GPU if there is one.

    python examples/mutag.py --root data

The paper reports 89.4 ± 5.6 for GIN-0 on MUTAG. As there, the result is the accuracy at the epoch with the best mean
over the folds. That epoch is chosen on the held-out graphs, so the figure is optimistic.
PyG downloads MUTAG if it is not under the root yet.
"""

import torch
import torch.nn.functional as F
from common import DEVICE, GIN, command_line
from torch_geometric.datasets import TUDataset

from tdgraph import DataLoader, GraphBatch

BATCH_SIZE = 32


def stratified_folds(y, folds):
    """The fold of each graph: the graphs of one class after another are dealt out in a random order."""
    shuffled = torch.randperm(len(y))
    order = shuffled[y[shuffled].argsort(stable=True)]
    return order.argsort() % folds


def accuracies(train, test, classes, epochs, steps):
    """[epochs]: the percentage of `test` that a new model gets right after each epoch."""
    model = GIN(train.num_features, classes, hidden=32, layers=4, dropout=0.5).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.5)
    test, results = test.to(DEVICE), []
    for _ in range(epochs):
        model.train()
        # An epoch of this protocol is a fixed number of batches, each drawn anew from all the graphs.
        draws = [torch.randperm(len(train))[:BATCH_SIZE].tolist() for _ in range(steps)]
        for batch in DataLoader(train, batch_sampler=draws, output="graph_batch", device=DEVICE):
            optimizer.zero_grad()
            F.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            results.append(100 * (model(test).argmax(1) == test.y).float().mean().item())
    return torch.tensor(results)


def main():
    args = command_line(__doc__, root="data", folds=10, epochs=350, steps=50, seed=0).parse_args()
    torch.manual_seed(args.seed)
    dataset = TUDataset(args.root, "MUTAG")
    graphs = GraphBatch.from_pyg(dataset)
    fold_of, curves = stratified_folds(graphs.y, args.folds), []
    for fold in range(args.folds):
        train, test = graphs[fold_of != fold], graphs[fold_of == fold]
        curves.append(accuracies(train, test, dataset.num_classes, args.epochs, args.steps))
        print(f"fold {fold + 1}/{args.folds}: {curves[-1][-1]:.1f} at the last epoch", flush=True)

    std, mean = torch.std_mean(torch.stack(curves), dim=0, correction=0)
    best = int(mean.argmax())
    print(f"accuracy: {mean[best]:.1f} ± {std[best]:.1f} at epoch {best + 1}")


if __name__ == "__main__":
    main()
