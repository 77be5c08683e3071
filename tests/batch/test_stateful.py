"""Random sequences of operations on random schemas, beside a plain list of graphs."""

import pickle
import random

import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data

from tdgraph import Field, GraphBatch, collate
from tests.graphs import assert_same_value, random_edges

# name: the set of its rows, the dimension of those, and the set that it points to
ROLES = {
    "x": ("node", 0, None),
    "parent": ("node", 0, "node"),
    "edge_attr": ("edge", 0, None),
    "across": ("edge", 1, None),
    "face": ("face", 1, "node"),
    "triplets": ("triplet", 0, "edge"),
    "cell": ("graph", 0, None),
    "name": ("graph", 0, None),
    "edge_index": ("edge", 1, "node"),
}
DECLARED = {
    name: Field(ROLES[name][0], ROLES[name][2], ROLES[name][1]) for name in ("parent", "across", "triplets", "cell")
}


def make_graph(names):
    nodes = random.randint(0, 5)
    edge_index = random_edges(random.randint(0, 6), nodes)
    edges = edge_index.shape[1]
    values = {
        "x": torch.randn(nodes, 2),
        "parent": torch.randint(-1, max(nodes, 1), (nodes,)),
        "edge_attr": torch.randn(edges),
        "across": torch.randn(2, edges),
        "face": torch.randint(max(nodes, 1), (3, random.randint(0, 2) * bool(nodes))),
        "triplets": random_edges(random.randint(0, 3), edges).T,
        "cell": torch.randn(3, 3),
        "name": str(random.random()),
    }
    return Data(edge_index=edge_index, num_nodes=nodes, **{name: values[name] for name in names})


def keep(data, masks):
    """The subgraph of one graph, by plain loops."""
    result = Data(num_nodes=int(masks["node"].sum()) if "node" in masks else data.num_nodes)
    for name in sorted(data.keys(), key=lambda name: name != "edge_index"):
        if name in ("num_nodes", "cell", "name"):
            result[name] = result.get(name, data[name])
            continue
        level, dim, target = ROLES[name]
        rows = data[name].movedim(dim, 0)
        if target in masks:
            numbers = {old: new for new, old in enumerate(masks[target].nonzero().flatten().tolist())}
            rows = rows.clone().apply_(lambda value, numbers=numbers: numbers.get(value, -1))
            if level != "node":
                masks[level] = (rows >= 0).all(1)
        result[name] = (rows[masks[level]] if level in masks else rows).movedim(0, dim)
    return result


class Machine:
    def __init__(self):
        self.names = random.sample(list(ROLES)[:-1], random.randint(0, 8))
        self.graphs = self.fresh(5)
        self.batch = self.pack(self.graphs)

    def fresh(self, count):
        return [make_graph(self.names) for _ in range(count)]

    def pack(self, source):
        return GraphBatch.from_pyg(source, {name: field for name, field in DECLARED.items() if name in self.names})

    def index(self):
        chosen = random.choices(range(len(self.graphs)), k=random.randint(1, 6))
        self.batch, self.graphs = self.batch[torch.tensor(chosen)], [self.graphs[at] for at in chosen]

    def slice(self):
        start = random.randrange(len(self.graphs))
        self.batch, self.graphs = self.batch[start : start + 3], self.graphs[start : start + 3]

    def cat(self):
        more = self.fresh(random.randint(1, 3))
        self.batch, self.graphs = torch.cat([self.pack(more), self.batch]), more + self.graphs

    def assign_graph(self):
        at = random.randrange(len(self.graphs))
        self.batch[at] = self.graphs[at] = make_graph(self.names)

    def assign_field(self):
        self.batch.x = x = torch.randn(self.batch.num_nodes, 2)
        pieces = x.split([data.num_nodes for data in self.graphs])
        self.graphs = [data.clone().update({"x": piece}) for data, piece in zip(self.graphs, pieces)]
        self.names = list({*self.names, "x"})

    def assign_edges(self):
        gone = [name for name in ("edge_attr", "across", "triplets") if name in self.names]
        self.names = [name for name in self.names if name not in gone]
        new = [random_edges(random.randint(0, 4), data.num_nodes) for data in self.graphs]
        flat = torch.cat([edges + start for edges, start in zip(new, self.batch.ptr)][::-1], 1)
        self.batch.set_fields({"edge_index": flat, **dict.fromkeys(gone)})
        self.graphs = [
            data.clone().update({"edge_index": edges, **dict.fromkeys(gone)}) for data, edges in zip(self.graphs, new)
        ]

    def subgraph(self):
        level = random.choice(["node", "edge"])
        masks = [
            torch.rand(data.num_nodes if level == "node" else data.edge_index.shape[1]) < 0.8 for data in self.graphs
        ]
        assert self.batch.edge_index.shape[0] == 2
        self.batch = (self.batch.subgraph if level == "node" else self.batch.edge_subgraph)(torch.cat(masks))
        self.graphs = [keep(data, {level: mask}) for data, mask in zip(self.graphs, masks)]

    def convert(self):
        self.batch = random.choice(
            [
                lambda batch: GraphBatch.from_pyg(batch.to_pyg()),
                lambda batch: self.pack(batch.to_pyg().to_data_list()),
                lambda batch: self.pack(batch.to_data_list()),
                lambda batch: collate(list(batch)),
                lambda batch: pickle.loads(pickle.dumps(batch)),
                lambda batch: TensorDict(g=batch, batch_size=batch.batch_size).apply(torch.clone)["g"],
            ]
        )(self.batch)

    def check(self):
        assert_same_value(self.batch.to_data_list(), self.graphs)
        starts = torch.tensor([0, *(data.num_nodes for data in self.graphs)]).cumsum(0)
        assert self.batch.ptr.tolist() == starts.tolist()
        flat = torch.cat([data.edge_index + start for data, start in zip(self.graphs, starts)], 1)
        assert self.batch.edge_index.tolist() == flat.tolist() and self.batch.validate()


@pytest.mark.parametrize("seed", range(60))
def test_random_sequences(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    machine = Machine()
    for _ in range(25):
        step = random.choice(
            ["index", "slice", "cat", "assign_graph", "assign_field", "assign_edges", "subgraph", "convert"]
        )
        getattr(machine, step)()
        machine.check()
