"""Train one GIN through PyG's loader and pooling, and again through tdgraph's, and compare the loss of every step.

    python examples/same_losses.py --root data
    python examples/same_losses.py --root data --dataset NCI1

Both runs are in float64 and start from the same seed. They take a GPU if there is one. PyG's sums have no fixed
order there, and training magnifies the rounding; `--device cpu` is repeatable.
PyG downloads the TUDataset if it is not under the root yet.
"""

import torch
import torch.nn.functional as F
import torch_geometric as pyg
from common import DEVICE, GIN, command_line, degree_features

import tdgraph


def add_degrees(graph):
    graph.x = degree_features(graph)
    return graph


def losses(dataset, loader_class, pool, epochs, device):
    torch.manual_seed(0)
    model = GIN(dataset.num_features, dataset.num_classes, dropout=0.5, pool=pool).to(device, torch.float64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader, results = loader_class(dataset, batch_size=32, shuffle=True), []
    for _ in range(epochs):
        for batch in loader:
            batch = batch.to(device)
            batch.x = batch.x.double()
            loss = F.cross_entropy(model(batch), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            results.append(loss.detach())
    return torch.stack(results)


def main():
    args = command_line(__doc__, dataset="PROTEINS", root="data", epochs=5, device=DEVICE.type).parse_args()
    dataset = pyg.datasets.TUDataset(args.root, args.dataset)
    if not dataset.num_features:
        dataset.transform = add_degrees
    theirs = losses(dataset, pyg.loader.DataLoader, pyg.nn.global_add_pool, args.epochs, args.device)
    ours = losses(dataset, tdgraph.DataLoader, tdgraph.nn.global_add_pool, args.epochs, args.device)
    for name, run in (("PyG", theirs), ("tdgraph", ours)):
        print(f"{name}: from {run[0]:.15f} to {run[-1]:.15f} in {len(run)} steps")
    print(f"largest difference of the losses: {(ours - theirs).abs().max():.1e}")


if __name__ == "__main__":
    main()
