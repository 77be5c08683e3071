"""A loader looks only at the graphs that it uses, and notices each change to those."""

import random

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Batch

from tdgraph import DataLoader, collate
from tests.graphs import A, InMemory, assert_same, molecules


class Watched(list):
    reads = 0

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()

    def __getitem__(self, index):
        value = super().__getitem__(index)
        self.reads += len(value) if isinstance(index, slice) else 1
        return value


def test_graphs_outside_a_subset_cost_nothing():
    dataset = InMemory(molecules(300))
    names = dataset._data.name = Watched(dataset._data.name)
    order = Watched(range(299, -1, -1))
    first = DataLoader(dataset[:4], 4)
    iter(first)
    names.reads = 0
    for loader in (first, DataLoader(Subset(ConcatDataset([Subset(dataset, order)] * 2), [1, 307]), 4)):
        next(iter(loader))
    assert names.reads < 30 and order.reads < 30


def test_an_edit_is_seen_by_each_loader_that_uses_the_graph():
    dataset = InMemory(molecules())
    front, back = DataLoader(dataset[:2], 2), DataLoader(dataset[10:], 2)
    iter(front), iter(back)
    dataset._data.name[11] = "new"
    assert [next(iter(loader)).name for loader in (front, back)] == [["graph 0", "graph 1"], ["graph 10", "new"]]


@pytest.mark.parametrize("seed", range(20))
def test_any_nesting_of_wrappers(seed):
    random.seed(seed)
    graphs = molecules(9)
    bases = [(InMemory(graphs), graphs), (InMemory(graphs)[2:8:2], graphs[2:8:2]), (collate(graphs[:5]), graphs[:5])]

    def nested(depth):
        if not depth:
            return random.choice(bases)
        (one, first), (other, second) = nested(depth - 1), nested(depth - 1)
        if random.random() < 0.4:
            return ConcatDataset([one, other]), first + second
        size = len(first)
        indices = random.choice(
            [range(size // 2 + 1), range(size - 1, -1, -2), random.choices(range(-size, size), k=5)]
        )
        return Subset(one, indices), [first[at] for at in indices]

    dataset, expected = nested(3)
    loader = DataLoader(dataset, 99)
    assert loader.explain().startswith("gather")
    assert_same(next(iter(loader)), Batch.from_data_list(expected))


def test_a_new_loader_reads_again_what_an_earlier_one_copied():
    dataset = InMemory([A(), A().update({"edge_index": torch.empty(2, 0)})])  # which makes the index floating
    earlier = iter(DataLoader(dataset, 2))
    dataset._data.edge_index.numpy()[:] = 0
    assert next(iter(DataLoader(dataset, 2))).edge_index.tolist() == [[0], [0]] != next(earlier).edge_index.tolist()
