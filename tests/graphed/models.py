"""Models as PyG users write them. Each takes a batch of `tests.replays`, and gives one tensor."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric import utils
from torch_geometric.nn import aggr

from tests.replays import Calling

WIDTH = 4


def mlp(inputs=WIDTH, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))


def conv(layer, *names):
    def forward(self, b):
        return gnn.global_mean_pool(self.layer(b.x, b.edge_index, *(b[name] for name in names)).tanh(), b.batch)

    return Calling(forward, layer=layer)


def norm(layer):
    return Calling(
        lambda self, b: gnn.global_max_pool(self.layer(self.lin(b.x), b.batch), b.batch),
        layer=layer,
        lin=nn.Linear(4, 4),
    )


def readout(layer, **options):
    return Calling(lambda self, b: self.layer(self.lin(b.x), b.batch, **options), layer=layer, lin=nn.Linear(4, 4))


def pool(layer):
    def forward(self, b):
        x, edge_index, _, batch, *_ = self.layer(self.first(b.x, b.edge_index).tanh(), b.edge_index, batch=b.batch)
        return gnn.global_add_pool(self.second(x, edge_index), batch)

    return Calling(forward, layer=layer, first=gnn.GraphConv(4, 4), second=gnn.GCNConv(4, 4))


def gin():
    return conv(gnn.GINConv(mlp(), train_eps=True))


def _virtual_node(self, b):
    h = sum(table(b.z[:, at]) for at, table in enumerate(self.tables))
    virtual = self.start(torch.zeros(b.batch[-1].item() + 1, dtype=torch.long, device=h.device))
    for layer, update in zip(self.layers, self.updates):
        h = layer(h + virtual[b.batch], b.edge_index, b.edge_attr).relu()
        virtual = update(gnn.global_add_pool(h, b.batch) + virtual)
    return gnn.global_mean_pool(h, b.batch) + virtual


def virtual_node():
    return Calling(
        _virtual_node,
        tables=nn.ModuleList(nn.Embedding(5 + at, 4) for at in range(3)),
        start=nn.Embedding(1, 4),
        layers=nn.ModuleList(gnn.GINEConv(mlp()) for _ in range(2)),
        updates=nn.ModuleList(mlp() for _ in range(2)),
    )


def _diff_pool(self, b):
    x, mask = utils.to_dense_batch(b.x, b.batch)
    adj = utils.to_dense_adj(b.edge_index, b.batch).to(x.dtype)
    h = self.embed(x, adj, mask)
    h = self.norm(h.view(-1, 4)).view(h.shape)
    x, adj, link, entropy = gnn.dense_diff_pool(h, adj, self.assign(x, adj, mask), mask)
    return x.mean(1) + link + entropy


def _transformer(self, b):
    x, mask = utils.to_dense_batch(b.x, b.batch)
    return gnn.global_add_pool(self.layer(x, src_key_padding_mask=~mask)[mask], b.batch)


def _forces(self, b):
    pos, (j, i) = b.pos.requires_grad_(), b.edge_index
    lengths = ((pos[j] - pos[i]).square().sum(1, keepdim=True) + 1).sqrt()
    energy = gnn.global_add_pool(utils.scatter(self.radial(lengths) * b.x[j], i, 0, len(pos)), b.batch)
    return energy + gnn.global_max_pool(torch.autograd.grad(energy.sum(), pos, create_graph=True)[0], b.batch)[:, :1]


def forces():
    return Calling(_forces, radial=nn.Sequential(nn.Linear(1, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 4)))


def _relations(self, b):
    kind = b.edge_attr[:, 0].abs().mul(1.3).long().clamp(max=3)  # the last is rare, and often absent
    return gnn.global_mean_pool(self.layer(b.x, b.edge_index, kind), b.batch)


def _coalesced(self, b):
    edge_index, attr = utils.to_undirected(b.edge_index, b.edge_attr)
    edge_index, attr = utils.subgraph(b.x[:, 0] > -1, edge_index, attr, num_nodes=b.num_nodes)
    return gnn.global_add_pool(self.layer(b.x, edge_index, attr), b.batch, b.num_graphs)


def _recurrent(self, b):
    h = self.cell(self.gated(b.x, b.edge_index), b.x)
    return self.readout(self.jump([h, b.x, h * b.x]), b.batch)


MODELS = {
    "gin": gin,
    "virtual_node": virtual_node,
    "forces": forces,
    "gcn": lambda: conv(gnn.GCN(4, 4, 2, norm="batch_norm", jk="cat")),
    "gat": lambda: conv(gnn.GATv2Conv(4, 2, heads=2, edge_dim=4), "edge_attr"),
    "pna": lambda: conv(gnn.PNAConv(4, 4, ["min", "std"], ["amplification"], torch.tensor([1, 5, 3]))),
    "cheb": lambda: conv(gnn.ChebConv(4, 4, 3)),
    "gps": lambda: conv(gnn.GPSConv(4, gnn.GINConv(mlp()), heads=2), "batch"),
    "rgcn": lambda: Calling(_relations, layer=gnn.RGCNConv(4, 4, 4)),
    "coalesced": lambda: Calling(_coalesced, layer=gnn.TransformerConv(4, 4, edge_dim=4)),
    "typed": lambda: Calling(lambda self, b: self.layer(b.x, b.z[:, 0]), layer=gnn.HeteroLinear(4, 4, 5)),
    "spectral_norm": lambda: conv(gnn.GINConv(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))),
    "average": lambda: Calling(
        lambda self, b: self.norm(b.x * self.gain),
        norm=nn.BatchNorm1d(4, momentum=None),
        gain=nn.Parameter(torch.rand(4)),
    ),
    "graph_norm": lambda: norm(gnn.GraphNorm(4)),
    "instance_norm": lambda: norm(gnn.InstanceNorm(4, affine=True)),
    "sag_pool": lambda: pool(gnn.SAGPooling(4, 0.6)),
    "sort_pool": lambda: readout(aggr.SortAggregation(5)),
    "by_offsets": lambda: Calling(
        lambda self, b: self.layer(b.x, ptr=b.ptr), layer=aggr.SoftmaxAggregation(learn=True)
    ),
    "diff_pool": lambda: Calling(
        _diff_pool, embed=gnn.DenseSAGEConv(4, 4), assign=gnn.DenseGCNConv(4, 3), norm=nn.BatchNorm1d(4)
    ),
    "transformer": lambda: Calling(
        _transformer, layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0, F.gelu, batch_first=True)
    ),
    "recurrent": lambda: Calling(
        _recurrent,
        gated=gnn.GatedGraphConv(4, 2),
        cell=nn.GRUCell(4, 4),
        jump=gnn.JumpingKnowledge("lstm", 4, 3),
        readout=aggr.Set2Set(4, 2),
    ),
}
