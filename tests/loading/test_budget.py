import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from tdgraph import BudgetSampler, DataLoader, GraphBatch, collate
from tests.graphs import A, B, InMemory, citation, molecules, sample


def of_sizes(nodes, edges=None):
    ptr = torch.tensor([0, *nodes]).cumsum(0)
    loops = None if edges is None else ptr[:-1].repeat_interleave(torch.tensor(edges)).expand(2, -1)
    return GraphBatch.from_packed(ptr, loops)


def test_a_graph_that_is_too_big():
    graphs = [Data(num_nodes=size) for size in (9, 2, 2, 2)]
    with pytest.raises(ValueError, match="graph 0 has 9 nodes, more than max_nodes=4"):
        BudgetSampler(graphs, max_nodes=4)
    with pytest.warns(UserWarning, match="Skipping 1 of 4") as caught:
        sampler = BudgetSampler(graphs, max_nodes=4, skip_too_big=True)
        assert (list(sampler), len(sampler)) == ([[1, 2], [3]], 2)
    assert len(caught) == 1


@pytest.mark.parametrize("seed", range(150))
def test_random_budgets(seed):
    random.seed(seed)
    count, replicas = random.randint(0, 80), random.choice([1, 1, 2, 3])
    nodes, edges = ([random.randint(low, 12) for _ in range(count)] for low in (1, 0))
    limits = {
        "max_nodes": random.randint(12, 60),
        "max_edges": random.randint(12, 60),
        "max_graphs": random.randint(1, 9),
    }
    limits = dict(random.sample(sorted(limits.items()), random.randint(1, 3)))
    dataset = of_sizes(nodes, edges or None)
    samplers = [
        BudgetSampler(dataset, **limits, shuffle=seed % 3, num_replicas=replicas, rank=rank) for rank in range(replicas)
    ]
    try:
        steps = len(samplers[0])
    except ValueError as error:
        alone = len(BudgetSampler(dataset, **limits, shuffle=seed % 3))
        assert "dropped or repeated" in str(error) and -(-alone // replicas) * replicas > count
        return
    for epoch in range(6):
        batches = []
        for sampler in samplers:
            sampler.set_epoch(epoch)
            assert len(list(sampler)) == len(sampler) == steps
            batches += sampler
        assert sorted(itertools.chain(*batches)) == list(range(count))
        for batch in batches:
            used = {
                "max_nodes": sum(nodes[at] for at in batch),
                "max_edges": sum(edges[at] for at in batch),
                "max_graphs": len(batch),
            }
            assert batch and all(used[name] <= limit for name, limit in limits.items())


@pytest.fixture
def skewed():
    return np.random.default_rng(0).lognormal(3.2, 0.9, 1100).clip(1, 600).astype(int)


def test_batches_are_full_and_the_shuffle_is_fair(skewed):
    sampler, places, together = BudgetSampler(of_sizes(skewed), max_nodes=2048, shuffle=True), [], 0
    for epoch in range(60):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert np.mean([skewed[batch].sum() for batch in batches[:-1]]) > 0.98 * 2048
        places.append(np.argsort(np.concatenate(batches)) / len(skewed))
        together += any(0 in batch and 1 in batch for batch in batches)
    mean = np.mean(places, 0)
    assert abs(mean[skewed > 100].mean() - 0.5) < 0.02 and abs(mean[skewed < 8].mean() - 0.5) < 0.02
    assert together < 12


def test_ranks_have_near_equal_loads(skewed):
    samplers = [BudgetSampler(of_sizes(skewed), 2048, shuffle=True, num_replicas=4, rank=rank) for rank in range(4)]
    loads = np.array([[skewed[batch].sum() for batch in sampler] for sampler in samplers])
    assert loads.sum(1).max() < 1.08 * loads.sum(1).min() and loads.min() > 0.75 * loads.max()


def test_who_advances_the_epoch():
    dataset = InMemory(molecules(40))
    sampler = BudgetSampler(dataset, max_nodes=20, shuffle=True)
    loader = DataLoader(dataset, batch_sampler=sampler)

    def order():
        return torch.cat([batch.y for batch in loader]).long().tolist()

    planned = list(itertools.chain(*sampler))
    assert list(itertools.chain(*sampler)) == planned == order() != order()
    assert sampler.epoch == 1
    sampler.set_epoch(0)
    assert order() == order() == planned


@pytest.mark.parametrize("source", [InMemory, list, lambda graphs: [(data, 1) for data in graphs]])
def test_sizes_from_every_source(source):
    graphs = sample(citation, 30)
    for batch in BudgetSampler(source(graphs), max_nodes=12, max_edges=14):
        assert sum(graphs[at].num_nodes for at in batch) <= 12 and sum(graphs[at].num_edges for at in batch) <= 14
    assert list(BudgetSampler(source(graphs), max_nodes=12)) == list(BudgetSampler(graphs, max_nodes=12))


@pytest.mark.parametrize(
    "options", [{}, {"max_nodes": 0}, {"max_edges": 2.5}, {"max_nodes": 9, "num_replicas": 2, "rank": 2}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError):
        BudgetSampler(molecules(), **options)


def test_a_look_at_one_batch_keeps_the_ranks_together():
    dataset = InMemory(molecules(40))
    loaders = [
        DataLoader(dataset, batch_sampler=BudgetSampler(dataset, 20, shuffle=True, num_replicas=2, rank=rank))
        for rank in range(2)
    ]
    next(iter(loaders[0]))
    epochs = [[y for loader in loaders for batch in loader for y in batch.y.tolist()] for _ in range(2)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(40))


@pytest.mark.parametrize("source", [InMemory, list])
def test_a_limit_on_what_cannot_be_counted(source):
    with pytest.raises(ValueError, match="max_edges would limit nothing"):
        BudgetSampler(source([Data(x=torch.ones(3, 1))] * 2), max_edges=6)


@pytest.mark.parametrize("source", [list, collate])
def test_the_plan_follows_the_graphs_and_the_settings(source):
    dataset = source([A()] * 6)
    sampler = BudgetSampler(dataset, max_nodes=4)
    assert list(sampler) == [[0, 1], [2, 3], [4, 5]]
    dataset[1] = B()
    assert len(sampler) == 4 and list(sampler) == [[0], [1], [2, 3], [4, 5]]
    sampler.max_nodes = 7
    assert list(sampler) == [[0, 1, 2], [3, 4, 5]]
    sampler.max_nodes = 2
    for _ in range(2):
        with pytest.raises(ValueError, match="graph 1 has 3 nodes"):
            list(sampler)
    sampler.max_nodes, sampler.shuffle, sampler.seed = 7, True, 5
    assert list(sampler) == list(BudgetSampler(dataset, max_nodes=7, shuffle=True, seed=5))


def test_a_pickle_holds_the_sizes_and_not_the_graphs():
    sampler = BudgetSampler(InMemory([A(big=torch.ones(2, 10_000))] * 6, lambda graph: graph), max_nodes=4)
    assert len(pickle.dumps(sampler)) < 2000
    copied = pickle.loads(pickle.dumps(sampler))
    assert list(copied) == list(sampler)
    copied.max_nodes = 6
    assert list(copied) == [[0, 1, 2], [3, 4, 5]]


def test_a_list_that_only_gave_the_sizes_may_be_emptied():
    sizes = [A()] * 6
    alone, loader = BudgetSampler(sizes, 4), DataLoader([A()] * 6, batch_sampler=BudgetSampler(sizes, 4))
    consistent = DataLoader(sizes, batch_sampler=BudgetSampler(sizes, 4))
    del sizes[2:]
    assert (len(list(loader)), len(list(consistent))) == (3, 1)
    sizes.clear()
    assert len(list(loader)) == len(list(alone)) == 3


def test_a_graph_that_grows_in_place_is_noticed():
    graphs = [A(), A()]
    loader = DataLoader(graphs, batch_sampler=BudgetSampler(graphs, max_nodes=4))
    graphs[0].x = torch.ones(3, 1)
    with pytest.warns(UserWarning, match="5 nodes, more than max_nodes=4"):
        list(loader)


def test_more_ranks_than_the_graphs_can_serve():
    with pytest.raises(ValueError, match="3 graphs in at least 3 batches cannot give each of 2 ranks"):
        len(BudgetSampler([A()] * 3, max_graphs=1, num_replicas=2, rank=0))
