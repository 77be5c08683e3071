"""Contrastive pre-training in the manner of GraphCL (You et al. 2020), on a GPU if there is one.

    python examples/contrastive.py                            # 1,017 molecules that come with rdkit
    python examples/contrastive.py --dataset NCI1 --root data

Each batch gets two random views, and the model learns which graphs of the two belong together. The same model is
then trained with PyG's loader and augmentations on each graph, to compare the time of an epoch.
"""

import time
from statistics import median

import torch
import torch.nn.functional as F
import torch_geometric.loader
from common import DEVICE, GIN, command_line
from torch_geometric.nn import global_add_pool
from torch_geometric.utils import dropout_edge, mask_feature
from train import features, open_dataset

import tdgraph.transforms as T
from tdgraph import DataLoader, GraphBatch

P = 0.1
augment = T.Compose([T.DropNodes(P), T.DropEdges(P), T.MaskFeatures(P)])


def two_views(batch):
    return augment(batch), augment(batch)


def augment_one(graph):
    graph = graph.subgraph(torch.rand(graph.num_nodes) >= P)
    return graph.update({"edge_index": dropout_edge(graph.edge_index, P)[0], "x": mask_feature(graph.x, P)[0]})


class TwoViews(torch.utils.data.Dataset):
    """What one writes with PyG alone."""

    def __init__(self, graphs):
        self.graphs = graphs

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, index):
        return augment_one(self.graphs[index]), augment_one(self.graphs[index])


def contrast(one, other, temperature=0.2):
    """Each graph should pick its own second view out of the batch."""
    logits = F.normalize(one) @ F.normalize(other).T / temperature
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def pretrain(name, loader, inputs, epochs):
    """The seconds of a typical epoch."""
    torch.manual_seed(0)
    model, seconds = GIN(inputs, 32, layers=3, pool=global_add_pool).to(DEVICE), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0
        for views in loader:
            loss = contrast(*(model(view.to(DEVICE)) for view in views))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"{name}, epoch {epoch}/{epochs}: loss {total / len(loader):.3f}", flush=True)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:] or seconds)


def main():
    parser = command_line(__doc__, root="data", epochs=10, batch_size=128)
    parser.add_argument("--dataset", help="the name of a TUDataset or MoleculeNet set")
    parser.add_argument("--graphs", type=int, help="use only so many")
    args = parser.parse_args()
    whole = GraphBatch.from_pyg(open_dataset(args.dataset, args.root)[: args.graphs])
    graphs = GraphBatch.from_packed(whole.ptr, whole.edge_index, {"x": features(whole)})

    loader = DataLoader(graphs, args.batch_size, True, output="graph_batch", device=DEVICE, batch_transform=two_views)
    ours = pretrain("tdgraph", loader, graphs.num_features, args.epochs)
    loader = torch_geometric.loader.DataLoader(TwoViews(graphs.to_data_list()), args.batch_size, shuffle=True)
    theirs = pretrain("PyG", loader, graphs.num_features, args.epochs)
    print(f"an epoch: {ours:.3f} s (PyG: {theirs:.3f} s, {theirs / ours:.1f} times as long)")


if __name__ == "__main__":
    main()
