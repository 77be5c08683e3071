"""Models as PyG users write them, their data, the plain loop, and a stand-in for CUDA graphs."""

import contextlib
import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

import tdgraph
from tests.graphs import random_edges

WIDTH = 6


def graphs(count):
    return [
        Data(
            x=torch.randn(size, 3).double(),
            z=torch.randint(5, (size,)),
            edge_index=random_edges(2 * size, size),
            edge_type=torch.randint(3, (2 * size,)),
            force=torch.randn(size, 3).double(),
            y=torch.randn(1, 1).double(),
            name="graph",
        )
        for size in torch.randint(4, 12, (count,)).tolist()
    ]


def batches(*sizes):
    return [Batch.from_data_list(graphs(size)) for size in sizes]


def _mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())


LAYERS = {
    "GIN": lambda: pyg.GINConv(_mlp(), train_eps=True),
    "GCN": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "GAT": lambda: pyg.GATConv(WIDTH, WIDTH // 2, heads=2),
    "GINE": lambda: pyg.GINEConv(_mlp()),
    "GPS": lambda: pyg.GPSConv(WIDTH, pyg.GINConv(_mlp()), heads=2),
}


class Net(nn.Module):
    """With batch norm over nodes and graphs, and in GINE over edges. `twist` changes the nodes' features."""

    def __init__(self, kind="GIN", twist=None):
        super().__init__()
        self.kind, self.twist, self.pool = kind, twist, tdgraph.nn.global_mean_pool
        self.first, self.atoms = nn.Linear(3, WIDTH), nn.Embedding(5, WIDTH)
        self.bonds = nn.Sequential(nn.Embedding(3, WIDTH), nn.BatchNorm1d(WIDTH))
        self.convs, self.norm = nn.ModuleList(LAYERS[kind]() for _ in range(2)), pyg.BatchNorm(WIDTH)
        self.head = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))
        self.double()

    def nodes(self, batch):
        x = self.first(batch.x) + self.atoms(batch.z)
        rest = [self.bonds(batch.edge_type)] if self.kind == "GINE" else [batch.batch] if self.kind == "GPS" else []
        for conv in self.convs:
            x = self.norm(conv(x, batch.edge_index, *rest)).relu()
        return x if self.twist is None else self.twist(x, batch)

    def forward(self, batch):
        return self.head(self.pool(self.nodes(batch), batch.batch))


def graph_loss(out, batch):
    return F.mse_loss(out, batch.y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)


class Pair:
    """A `TrainStep` on a fused model, and the plain PyG loop on a copy that is not."""

    def __init__(self, model, mode, loss=graph_loss, optimizer=sgd, fuse=True, **options):
        self.models, self.loss, self.options = [model, copy.deepcopy(model)], loss, options
        self.models[1].pool = pyg.global_mean_pool
        self.optimizers = [optimizer(each) for each in self.models]
        self.step = tdgraph.TrainStep(
            tdgraph.nn.fuse(model) if fuse else model, loss, self.optimizers[0], mode, **options
        )

    def plain(self, batch):
        model, optimizer = self.models[1], self.optimizers[1]
        optimizer.zero_grad()
        loss = self.loss(self.options.get("forward", type(model).__call__)(model, batch), batch)
        loss.backward()
        if "max_grad_norm" in self.options:
            nn.utils.clip_grad_norm_(model.parameters(), self.options["max_grad_norm"])
        optimizer.step()
        return loss.detach()

    def train(self, data, tolerance=1e-8):
        losses = [(self.step(batch), self.plain(batch.clone())) for batch in data]
        assert_close(*zip(*losses), rtol=tolerance, atol=tolerance)
        assert_close(*(each.state_dict() for each in self.models), rtol=tolerance, atol=tolerance)
        assert_close(*([p.grad for p in each.parameters()] for each in self.models), rtol=tolerance, atol=tolerance)


class Tape(TorchDispatchMode):
    """Notes each operation, and the earlier value of each tensor that one writes to."""

    def __init__(self):
        super().__init__()
        self.calls, self.written = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = dict(zip([each.name for each in func._schema.arguments], args)) | (kwargs or {})
        for each in func._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                self.written += [(own, own.clone()) for own in tree_leaves(given.get(each.name)) if own is not None]
        out = func(*args, **kwargs or {})
        if not (func.is_view or func.namespace == "profiler"):
            self.calls.append((func, args, kwargs or {}, out))
        return out

    def replay(self):
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for func, args, kwargs, out in self.calls:
                for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs))):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


class TapeRecorder:
    """As a CUDA graph does, a replay runs the same operations on the same memory, and no Python."""

    tapes = None

    def __init__(self, device):
        TapeRecorder.tapes = []

    serves = staticmethod(lambda device: True)
    warming_up = staticmethod(contextlib.nullcontext)

    def record(self, function):
        with torch.random.fork_rng([]), Tape() as tape:
            result = function()
        for tensor, before in reversed(tape.written):
            tensor.data.copy_(before)
        self.tapes.append(tape)
        return tape.replay, result


def captured(where, model=None, **options):
    return Pair((model or Net()).to(where), "captured", **options)


def alike(count, where="cpu"):
    """Batches of the same size, with other values and edges."""
    first, result = graphs(6), []
    for _ in range(count):
        own = [each.clone() for each in random.sample(first, 6)]
        for each in own:
            each.x, each.edge_index = torch.randn_like(each.x), random_edges(each.num_edges, each.num_nodes)
        result.append(Batch.from_data_list(own).to(where))
    return result


def replays(pair):
    return sum(each.replays for each in pair.step._programs.values())


def tolerance(where):
    return 1e-8 if where == "cpu" else 1e-5  # a GPU reads the learning rate in float32
