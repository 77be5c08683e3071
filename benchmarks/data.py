"""The data sets: real ones under a root, or generated ones of the same shape."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.datasets import MoleculeNet, TUDataset

from tdgraph import GraphBatch

# The number of graphs, their mean number of nodes, and the spread of its logarithm.
SHAPES = {
    "hiv": (41_120, 25.5, 0.4),
    "NCI1": (4110, 29.9, 0.4),
    "PROTEINS": (1113, 39.1, 0.8),
    "REDDIT-BINARY": (2000, 429.6, 1.0),
    "DBLP_v1": (19_456, 10.5, 0.6),
    "AcAc": (2300, 15, 0),
}


def sizes(count, mean, spread):
    return (mean * torch.exp(spread * torch.randn(count) - spread**2 / 2)).round().clamp(1, 9 * mean).long()


def offsets(lengths):
    return F.pad(lengths.cumsum(0), (1, 0))


def stored(graphs):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(list(graphs))
    return dataset


def molecules(count, mean=25.5, spread=0.4, first=0):
    """A `GraphBatch` with the fields of MoleculeNet's, and two edges a node."""
    lengths = sizes(count, mean, spread)
    ptr, owners = offsets(lengths), torch.repeat_interleave(2 * lengths)
    edge_index = ptr[owners] + (torch.rand(2, len(owners)) * lengths[owners]).long().minimum(lengths[owners] - 1)
    return GraphBatch.from_packed(
        ptr,
        edge_index,
        nodes={"x": torch.randint(9, (int(ptr[-1]), 9))},
        edges={"edge_attr": torch.randint(4, (len(owners), 3))},
        graphs={"y": torch.rand(count, 1).round(), "smiles": [f"{first + at:040}" for at in range(count)]},
    )


def _citations(nodes):
    graph, counts = HeteroData(y=torch.randint(2, (1,))), {"paper": nodes // 2 + 1, "word": nodes // 2 + 1}
    for source, count in counts.items():
        graph[source].x = torch.randint(1000, (count, 1))
        for target in counts:
            graph[source, "to", target].edge_index = torch.randint(count, (2, nodes))
    return graph


def _conformer(atoms):
    energy = torch.randn(1, dtype=torch.float64)
    return Data(
        z=torch.randint(1, 9, (atoms,)), pos=1.5 * torch.randn(atoms, 3), energy=energy, force=torch.randn(atoms, 3)
    )


def _generate(name, count):
    _, mean, spread = SHAPES[name]
    if name == "DBLP_v1":
        return [_citations(nodes) for nodes in sizes(count, mean, spread).tolist()]
    if name == "AcAc":
        return [_conformer(mean) for _ in range(count)]
    graphs = molecules(count, mean, spread).to_data_list()
    if name == "hiv":
        return graphs
    width = {"NCI1": 37, "PROTEINS": 3}.get(name)
    return [
        Data(edge_index=graph.edge_index, y=graph.y[0].long()).update(
            {"x": torch.rand(graph.num_nodes, width)} if width else {"num_nodes": graph.num_nodes}
        )
        for graph in graphs
    ]


class Datasets:
    """Opens `ROOT/NAME.pt` as `InMemoryDataset.save` wrote it, or else PyG's data set of that name.

    PyG's DBLP_v1 is homogeneous, and it has no AcAc, so without such a file those are generated.
    """

    def __init__(self, root, quick):
        self.root, self.quick, self._generated = root, quick, {}

    def is_real(self, name):
        return bool(self.root) and (name not in ("DBLP_v1", "AcAc") or (self.root / f"{name}.pt").exists())

    def label(self, name):
        return name if self.is_real(name) else f"like {name}"

    def open(self, name, count=None):
        """At most `count` graphs. A new object each time, so that PyG has cached none of them."""
        dataset, count = InMemoryDataset(), 160 if self.quick else count
        if not self.is_real(name):
            if (name, count) not in self._generated:
                self._generated[name, count] = dataset.collate(_generate(name, count or SHAPES[name][0]))
            dataset.data, dataset.slices = self._generated[name, count]
        elif (path := self.root / f"{name}.pt").exists():
            dataset.load(str(path))
        else:
            dataset = (MoleculeNet if name in MoleculeNet.names else TUDataset)(str(self.root), name)
        return dataset[:count] if count else dataset
