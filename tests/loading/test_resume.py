import io

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from tdgraph import BudgetSampler, DataLoader
from tests.graphs import InMemory, molecules
from tests.loading.test_loader import Stream

ORDERS = {
    "plain": lambda dataset: {"batch_size": 4},
    "shuffle": lambda dataset: {"batch_size": 4, "shuffle": True},
    "generator": lambda dataset: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "sampler": lambda dataset: {"batch_size": 5, "sampler": RandomSampler(dataset, generator=torch.Generator())},
    "budget": lambda dataset: {"batch_sampler": BudgetSampler(dataset, max_nodes=14, shuffle=True)},
    "ranks": lambda dataset: {"batch_size": 2, "sampler": DistributedSampler(dataset, 2, 1)},
}


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def labels(batches):
    return [batch.y.tolist() for batch in batches]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("stop", [0, 3, "all"])
def test_the_rest_of_the_epoch_and_the_next(order, workers, stop):
    dataset = InMemory(molecules(30))

    def make():
        return DataLoader(dataset, **ORDERS[order](dataset), **workers)

    def run(save):
        torch.manual_seed(2)
        loader = make()
        list(loader)
        batches = iter(loader)
        for _ in range(len(loader) if stop == "all" else stop):
            next(batches)
        state = (saved(loader.state_dict()), torch.get_rng_state()) if save else None
        return state, labels(batches), labels(loader)

    (state, random_state), *expected = run(save=True)
    assert run(save=False)[1:] == tuple(expected)
    loader = make()
    loader.load_state_dict(state)
    torch.set_rng_state(random_state)
    expected = [epoch for epoch in expected if epoch]  # after the last batch, it starts the next epoch
    assert [labels(loader) for _ in expected] == expected


@pytest.mark.parametrize("order", ORDERS)
def test_resuming_at_every_step(order):
    dataset, seen, state = molecules(30), [], None
    for _ in range(len(DataLoader(dataset, **ORDERS[order](dataset)))):
        loader = DataLoader(dataset, **ORDERS[order](dataset))
        if state:
            loader.load_state_dict(state)
            iter(loader)
            loader.load_state_dict(loader.state_dict())
        batch = next(iter(loader))
        seen, state = seen + batch.y.tolist(), saved(loader.state_dict())
    assert len(seen) == len(set(seen)) == (15 if order == "ranks" else 30)


@pytest.mark.parametrize("order", ["budget", "generator", "sampler"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_state_between_epochs_starts_the_next_one(order, workers):
    dataset = InMemory(molecules(30))
    loader, other = (DataLoader(dataset, **ORDERS[order](dataset), **workers) for _ in range(2))
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert labels(other) == labels(loader)


def test_one_rank_s_state_serves_all_ranks():
    dataset = InMemory(molecules(30))

    def make(rank):
        return DataLoader(dataset, batch_sampler=BudgetSampler(dataset, 14, shuffle=True, num_replicas=2, rank=rank))

    first, second = make(0), make(1)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert labels(second) == labels(make(1))[1:]


def test_what_cannot_be_resumed():
    loader = DataLoader(molecules(), 4)
    next(iter(loader))
    with pytest.raises(ValueError, match="graphs=12, but now graphs=13"):
        DataLoader(molecules(13), 4).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="no state"):
        loader.load_state_dict({})
    loader = DataLoader(Stream(), 4)
    next(iter(loader))
    with pytest.warns(UserWarning, match="starts a whole one"):
        loader.load_state_dict(loader.state_dict())


def test_a_state_of_another_order_is_refused():
    dataset = molecules(30)

    def by_budget(**limits):
        return {"batch_sampler": BudgetSampler(dataset, **limits)}

    for then, now in [
        (by_budget(max_nodes=20, max_edges=12), by_budget(max_nodes=20)),
        (by_budget(max_nodes=np.int64(12)), by_budget(max_nodes=np.int64(24))),
        ({"batch_size": 4}, {"batch_size": 4, "shuffle": True}),
        [{"batch_sampler": BatchSampler(SequentialSampler(dataset), size, False)} for size in (4, 8)],
    ]:
        loader = DataLoader(dataset, **then)
        next(iter(loader))
        with pytest.raises(ValueError, match="was saved with"):
            DataLoader(dataset, **now).load_state_dict(loader.state_dict())


def test_resumed_workers_follow_the_seed():
    dataset, draws = InMemory(molecules(), lambda graph: graph.update({"y": torch.rand(1)})), []
    loader = DataLoader(dataset, 4)
    next(iter(loader))
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        resumed = DataLoader(dataset, 4, num_workers=1)
        resumed.load_state_dict(loader.state_dict())
        draws.append(labels(resumed))
    assert draws[0] == draws[2] != draws[1]
