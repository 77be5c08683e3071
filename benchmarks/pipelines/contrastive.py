"""GraphCL on NCI1: a GIN of 3 layers of 32, 128 graphs a batch. Each of two views drops nodes, edges and features."""

import torch
import torch.nn.functional as F
import torch_geometric as pyg
from torch_geometric.utils import dropout_edge, mask_feature

import tdgraph
import tdgraph.transforms as T
from benchmarks.pipelines.common import PooledGIN, plain_step, shuffled, subset

NAME, STAND_IN = "contrastive pre-training", "none"


class Siamese(PooledGIN):
    def forward(self, views):
        one, other = views
        return super().forward(one), super().forward(other)


def contrast(out, views, temperature=0.2):
    """Each graph should pick its own second view out of the batch."""
    logits = F.normalize(out[0]) @ F.normalize(out[1]).T / temperature
    return F.cross_entropy(logits, torch.arange(len(logits)))


def prepare(datasets, settings):
    return subset(datasets, "NCI1", settings.pick(1024, 16))


def with_pyg(graphs, augment):
    p = 0.1 if augment else 0.0

    def view(graph):
        keep = torch.rand(graph.num_nodes) >= p
        edge_index, _ = pyg.utils.subgraph(keep, graph.edge_index, relabel_nodes=True)
        return pyg.data.Data(x=mask_feature(graph.x[keep], p)[0], edge_index=dropout_edge(edge_index, p)[0])

    dataset = graphs[:]
    dataset.transform = lambda graph: (view(graph), view(graph))
    loader = pyg.loader.DataLoader(dataset, 128, **shuffled())
    model = Siamese(graphs.num_features, 32, 3, 32, pyg.nn.global_add_pool)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, plain_step(model, contrast, optimizer)


def with_tdgraph(graphs, augment):
    p = 0.1 if augment else 0.0

    view = T.Compose([T.DropNodes(p), T.DropEdges(p), T.MaskFeatures(p)])

    options = {"output": "graph_batch", "batch_transform": lambda batch: (view(batch), view(batch))}
    loader = tdgraph.DataLoader(tdgraph.GraphDataset(graphs), 128, **options, **shuffled())
    model = tdgraph.nn.fuse(Siamese(graphs.num_features, 32, 3, 32, tdgraph.nn.global_add_pool))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return loader, tdgraph.TrainStep(model, contrast, optimizer)
