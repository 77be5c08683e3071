"""What the files in data/release-1 and release-2 were made of. A change here no longer describes them, so only add."""

import contextlib

import torch
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data, HeteroData

import tdgraph
from tdgraph import BudgetSampler, DataLoader, DatasetWriter, Field, GraphBatch
from tests.graphs import CITES, WRITES, InMemory

FIELDS = {"parent": Field("node", points_to="node")}
PADDED = {"nodes": 12, "edges": 20, "graphs": 4}
INFO = {"mean": torch.tensor([0.5, 2.0]), "tasks": ["énergie", "gap"], "cutoff": 4.5, "split": {"train": (0, 2)}}


def molecule(number):
    """Its counts of nodes and edges never coincide. The first node's `parent` is a marker."""
    count = 2 + number % 3
    nodes, edges = torch.arange(count), torch.arange(count + 2)
    return Data(
        x=torch.arange(2.0 * count).view(count, 2) + 100 * number,
        edge_index=torch.stack([edges % count, (edges + 1) % count]),
        edge_attr=edges[:, None] + 10 * number,
        parent=nodes - 1,
        y=torch.tensor([number]),
        name=f"molécule {number}",
        energy=number + 0.25,
        nested={"node_charge": nodes.double() / 3, "source": {"lab": f"lab {number}"}},
    )


def plain(number):
    graph = molecule(number)
    return Data(x=graph.x, edge_index=graph.edge_index, edge_attr=graph.edge_attr, y=graph.y)


def citation(number):
    graph, papers, authors = HeteroData(), 4 + number % 2, 2 + number % 2
    cites, writes = torch.arange(papers + 2), torch.arange(authors + 5)
    graph["paper"].x = torch.arange(3.0 * papers).view(papers, 3) + 100 * number
    graph["author"].num_nodes = authors
    graph[CITES].edge_index = torch.stack([cites % papers, (cites + 1) % papers])
    graph[WRITES].edge_index = torch.stack([writes % authors, writes % papers])
    graph[WRITES].edge_weight = writes / 4
    graph.y = torch.tensor([number])
    return graph


class Uneven:
    """A user's batch sampler, with an order that no state could replay."""

    def __len__(self):
        return 6

    def __iter__(self):
        return (batch.tolist() for batch in torch.randperm(22).split([1, 5, 2, 7, 3, 4]))


ORDERS = {
    "plain": lambda dataset: {"batch_size": 4},
    "shuffled": lambda dataset: {"batch_size": 4, "shuffle": True},
    "generator": lambda dataset: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "budget": lambda dataset: {"batch_sampler": BudgetSampler(dataset, max_nodes=12, shuffle=True, seed=5)},
    "distributed": lambda dataset: {"batch_size": 2, "sampler": DistributedSampler(dataset, 2, 1)},
    "custom": lambda dataset: {"batch_sampler": Uneven()},
}
WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 1, "persistent_workers": True}}
CHECKPOINTS = [
    *((order, "none", stop) for order in ORDERS for stop in ("within", "last", "between")),
    *((order, "two", "within") for order in ORDERS),
    *((order, "persistent", stop) for order in ("generator", "budget") for stop in ("within", "between")),
]


def loader(order, workers):
    dataset = InMemory([plain(number) for number in range(22)])
    return DataLoader(dataset, **ORDERS[order](dataset), **WORKERS[workers])


def epoch(loader, number):
    """Starts an epoch as a training loop does."""
    if isinstance(loader.sampler, DistributedSampler):
        loader.sampler.set_epoch(number)
    return iter(loader)


def go_on(loader, rest):
    """The batches after a checkpoint: `rest` of epoch 1, and all of epoch 2."""
    torch.manual_seed(7)
    return [list(rest), list(epoch(loader, 2))]


@contextlib.contextmanager
def owners(folder):
    """The objects that the lines of api.txt begin with."""
    batch, hetero = (GraphBatch.from_pyg([kind(0), kind(1)]) for kind in (plain, citation))
    with DatasetWriter(folder / "written", progress=False) as writer:
        writer.add(batch)
        yield {
            "tdgraph": tdgraph,
            "batch": batch,
            "hetero": hetero,
            "segments": batch.segments(),
            "field": Field("node"),
            "loader": DataLoader(batch),
            "sampler": BudgetSampler(batch, 12),
            "writer": writer,
            "pool": tdgraph.nn.Pool(),
        }
