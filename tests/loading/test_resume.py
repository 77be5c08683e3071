import io
import itertools
import random

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler
from torch_geometric.loader import DynamicBatchSampler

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


class Lazy:
    """It draws each batch when that is asked for, from `draw(n)`, a number below n."""

    def __init__(self, draw=lambda n: int(torch.randint(n, ())), **attributes):
        self.draw, self.asked = draw, 0
        vars(self).update(attributes)

    def __len__(self):
        return 10

    def __iter__(self):
        left = list(range(30))
        while left:
            self.asked += 1
            yield [left.pop(self.draw(len(left))) for _ in range(3)]


class Counting(Lazy):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        self.draw = random.Random(self.epoch).randrange
        return super().__iter__()


class Listing(Lazy):
    def __iter__(self):
        return iter(list(Lazy(random.SystemRandom().randrange)))


def with_own(generator, method):
    return {"batch_sampler": Lazy(lambda n: int(getattr(generator, method)(n)), generator=generator)}


def wrapped(sampler):
    return {"batch_size": 2, "sampler": DistributedSamplerWrapper(sampler, num_replicas=2, rank=1)}


SAMPLERS = {
    "torch": lambda dataset: {"batch_sampler": Lazy()},
    "random": lambda dataset: {"batch_sampler": Lazy(random.randrange)},
    "numpy": lambda dataset: {"batch_sampler": Lazy(np.random.randint)},
    "own numpy": lambda dataset: with_own(np.random.default_rng(), "integers"),
    "own legacy numpy": lambda dataset: with_own(np.random.RandomState(), "randint"),
    "own random": lambda dataset: with_own(random.Random(), "randrange"),
    "counting": lambda dataset: {"batch_sampler": Counting(epoch=0)},
    "listing": lambda dataset: {"batch_sampler": Listing()},
    "weighted": lambda dataset: {"batch_size": 4, "sampler": WeightedRandomSampler(torch.ones(30), 30)},
    "wrapped": lambda dataset: wrapped(RandomSampler(dataset)),
    "dynamic": lambda dataset: {"batch_sampler": DynamicBatchSampler(dataset, 12, shuffle=True)},
    "shuffle": ORDERS["shuffle"],
    "generator": ORDERS["generator"],
}


def train(batches, count=None):
    """The labels of so many batches. Between them, it draws from the global generators, as a model does."""
    return [
        (batch.y.tolist(), torch.rand(1).item(), random.random(), np.random.rand())
        for batch in itertools.islice(batches, count)
    ]


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


@pytest.mark.parametrize("order", ["torch", "random", "weighted", "wrapped", "dynamic", "shuffle", "generator"])
def test_taking_a_checkpoint_changes_nothing(order):
    dataset, runs = InMemory(molecules(30)), []
    for saves in (False, True):
        seed(0)
        loader = DataLoader(dataset, **SAMPLERS[order](dataset))
        batches, run = iter(loader), []
        for _ in range(12):
            _ = saves and loader.state_dict()
            drawn = loader.generator and torch.rand(1, generator=loader.generator).item()
            run.append((drawn, getattr(loader.batch_sampler, "asked", 0), train(batches, 1)))
        runs.append(run + train(loader))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("order", SAMPLERS)
@pytest.mark.parametrize(("stop", "workers"), [(0, 0), (3, 0), (3, 1)])
def test_any_sampler_resumes(order, stop, workers):
    """With torch's, Python's and NumPy's generators restored, and also without, where only the sampler draws."""
    dataset = InMemory(molecules(30))
    for restores in (True, False):
        loader, resumed = (DataLoader(dataset, **SAMPLERS[order](dataset), num_workers=workers) for _ in range(2))
        labels(loader)
        batches = iter(loader)
        train(batches, stop)
        state, generators = (
            saved(loader.state_dict()),
            (torch.get_rng_state(), random.getstate(), np.random.get_state()),
        )
        finish = train if restores else labels
        expected = finish(batches)
        if restores:
            torch.set_rng_state(generators[0]), random.setstate(generators[1]), np.random.set_state(generators[2])
        resumed.load_state_dict(state)
        assert finish(resumed) == expected != []


@pytest.mark.parametrize("order", ["torch", "own numpy", "dynamic", "wrapped"])
def test_resuming_again_and_again(order):
    dataset, seen, state = InMemory(molecules(30)), [], None
    while len(seen) < (15 if order == "wrapped" else 30):
        loader = DataLoader(dataset, **SAMPLERS[order](dataset))
        if state:
            loader.load_state_dict(state)
        seen += train(loader, 1)[0][0]
        state = saved(loader.state_dict())
    assert len(set(seen)) == len(seen)
    loader.load_state_dict(state)
    assert sum(map(len, labels(loader))) == len(seen)  # after the last batch, a whole epoch


def test_a_sampler_that_cannot_be_repeated():
    dataset = InMemory(molecules(30))

    def resumed(options):
        loader = DataLoader(dataset, **options)
        seen = labels(itertools.islice(loader, 5))
        loader.load_state_dict(loader.state_dict())
        return sorted(itertools.chain(*seen, *labels(loader)))

    with pytest.warns(UserWarning, match="the rest of the epoch comes in another"):
        assert resumed({"batch_sampler": Lazy(random.Random(0).randrange)}) == list(range(30))

    class Unrepeatable(Lazy):
        def __iter__(self):
            return (item for batch in super().__iter__() for item in batch)

        def __len__(self):
            return 30

    with pytest.raises(ValueError, match="has other graphs now"):
        resumed(wrapped(Unrepeatable(random.Random(0).randrange)))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize(("before", "passes", "after"), [(1, 1, 1), (2, 2, 0)])
def test_other_passes_in_between(order, workers, before, passes, after):
    dataset = InMemory(molecules(30))
    loader, resumed = (DataLoader(dataset, **ORDERS[order](dataset), **workers) for _ in range(2))
    batches = iter(loader)
    seen = labels(itertools.islice(batches, before))
    for _ in range(passes):
        list(loader)
    seen += labels(itertools.islice(batches, after))
    resumed.load_state_dict(saved(loader.state_dict()))
    rest = labels(batches)
    assert labels(resumed) == rest and len(seen + rest) == len(loader)
    assert len({*itertools.chain(*seen, *rest)}) == (15 if order == "ranks" else 30)
    assert order != "budget" or labels(resumed) == labels(loader)


def test_a_look_at_one_batch_is_not_the_epoch():
    loader = DataLoader(molecules(), 2)
    batches = iter(loader)
    next(batches), next(batches), list(loader), next(iter(loader))
    assert loader.state_dict()["delivered"] == 2
    del batches
    list(loader)
    assert "delivered" not in loader.state_dict()


def test_a_look_that_is_still_held_is_not_the_epoch():
    loader = DataLoader(molecules(), 2)
    look = iter(loader)
    next(look), list(loader)
    assert "delivered" not in loader.state_dict()
    next(look), list(itertools.islice(loader, 3))  # either may be meant, and the later one is
    assert loader.state_dict()["delivered"] == 3


class Ordering:
    """Its order depends on no generator that the loader can see."""

    def __init__(self, order, give):
        self.order, self.give, self.calls, self.items, self.array = order, give, 0, list(range(30)), np.arange(30)

    def __len__(self):
        return 30

    def __iter__(self):
        return self.give(self.order(self))

    def in_place(self):
        random.shuffle(self.items)
        return self.items

    def array_in_place(self):
        np.random.shuffle(self.array)
        return self.array

    def counted(self):
        self.calls += 1
        return random.Random(self.calls).sample(range(30), 30)

    def fresh(self):
        return np.random.default_rng().choice(30, 30).tolist()


def delegating(items):
    yield from items


def looping(items):
    return (item for item in items)


@pytest.mark.filterwarnings("error:The sampler does not repeat")
@pytest.mark.parametrize(
    ("order", "give"),
    [
        *itertools.product([Ordering.in_place, Ordering.array_in_place, Ordering.counted], [iter, looping]),
        *itertools.product([Ordering.fresh], [iter, delegating]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"drop_last": True, "num_workers": 1}])
def test_a_sampler_with_a_state_of_its_own(order, give, options):
    dataset = InMemory(molecules(30))
    loader, resumed, again = (DataLoader(dataset, 4, sampler=Ordering(order, give), **options) for _ in range(3))
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(saved(loader.state_dict()))
    expected = labels(batches)
    assert labels(itertools.islice(resumed, 2)) == expected[:2]
    again.load_state_dict(saved(resumed.state_dict()))
    assert labels(again) == expected[2:]
    assert order is not Ordering.counted or labels(again) == labels(loader)


def test_the_state_of_another_rank():
    class Shard(Lazy):
        def __iter__(self):
            yield from ([at] for at in range(self.rank, 20, 2))

    first, second = (DataLoader(molecules(30), batch_sampler=Shard(rank=rank)) for rank in (0, 1))
    train(first, 7)
    second.load_state_dict(first.state_dict())
    assert labels(second) == [[15], [17], [19]]
    first, second = (DataLoader(molecules(30), batch_sampler=Listing(rank=rank)) for rank in (0, 1))
    train(first, 7)
    with pytest.raises(ValueError, match="state_dict.. on each rank"):
        second.load_state_dict(first.state_dict())


def test_a_budget_of_other_sizes_is_refused():
    loader, other = (
        DataLoader(dataset, batch_sampler=BudgetSampler(dataset, 14)) for dataset in (molecules(), molecules())
    )
    next(iter(loader))
    with pytest.raises(ValueError, match="graphs of other sizes"):
        other.load_state_dict(loader.state_dict())
