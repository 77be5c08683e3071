"""Under Accelerate, every option holds or the user is told. Two ranks: tests/loading/test_distributed.py."""

import itertools
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import Subset
from torch_geometric.loader import DataLoader as PygLoader

from tdgraph import BudgetSampler, DataLoader, Field, collate
from tdgraph.integrations.accelerate import unwrap_proxy
from tests.graphs import A, B, InMemory, assert_same_value, molecules
from tests.loading.test_loader import Stream
from tests.loading.test_resume import labels


def doubled(batch):
    batch.x = batch.x * 2
    return batch


@pytest.fixture
def prepare():
    return Accelerator(cpu=True).prepare


@pytest.mark.parametrize("rebuild", [prepare_data_loader, skip_first_batches])
def test_accelerate_still_reads_from_the_functions_that_we_look_for(rebuild):
    """If this fails, Accelerate or torch has changed a function that tdgraph/integrations/accelerate.py names."""
    loader = DataLoader(InMemory(molecules()), 5, batch_transform=len)
    rebuilt = rebuild(loader)
    for name in ("dataset", "collate_fn"):
        assert unwrap_proxy(getattr(rebuilt, name)) is getattr(loader, name) is not getattr(rebuilt, name)
    assert list(rebuilt) == [5, 5, 2]


def test_a_prepared_loader_s_parts_can_be_sent_to_a_spawned_worker(prepare):
    prepared = prepare(DataLoader(InMemory(molecules()), 5, batch_transform=len))
    next(iter(prepared))
    dataset, collate_fn = pickle.loads(pickle.dumps((prepared.dataset, prepared.collate_fn)))
    assert list(torch.utils.data.DataLoader(dataset, 5, collate_fn=collate_fn)) == [5, 5, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_transform": doubled, "shuffle": True},
        {"follow_batch": ["x"], "exclude_keys": ["name"], "fields": {"y": Field("graph")}},
        {"pad_to": {"nodes": 40, "edges": 40}, "drop_last": True},
        {"num_workers": 1},
    ],
)
def test_accelerate_keeps_every_option_and_the_gather(options, prepare, monkeypatch):
    loader, runs = DataLoader(InMemory(molecules()), 5, **options), []
    monkeypatch.setattr("torch_geometric.data.in_memory_dataset.separate", None)  # no graph is fetched alone
    for candidate in (prepare(loader), loader):
        torch.manual_seed(0)
        runs.append(list(candidate))
    assert_same_value(*runs)


def test_accelerate_with_other_sources(prepare):
    graphs = collate([A(), B()])
    prepared = prepare(DataLoader(graphs, 1, output="graph_batch", batch_transform=doubled))
    assert [batch.x.sum() for batch in prepared] == [6, 120]
    graphs.x = graphs.x + 1
    assert [batch.x.sum() for batch in skip_first_batches(prepared, 1)] == [126]
    assert list(prepare(DataLoader([A()] * 3, 2, collate_fn=len, batch_transform=str))) == ["2", "1"]
    streamed = prepare_data_loader(DataLoader(Stream(), 9, batch_transform=doubled), dispatch_batches=False)
    assert [batch.x.sum() for batch in streamed] == [144]


def test_accelerate_with_workers_tells_where_the_transform_runs(prepare):
    with pytest.warns(UserWarning, match="batch_transform runs in the workers"):
        prepared = prepare(DataLoader([A(), B()], 2, batch_transform=doubled, num_workers=1))
    assert [batch.x.sum() for batch in prepared] == [126]


def test_skipping_batches_of_a_loader_that_was_not_prepared():
    for graphs in ([A(), B()], collate([A(), B()])):
        skipped = skip_first_batches(DataLoader(graphs, 1, batch_transform=doubled), 1)
        assert [batch.x.sum() for batch in skipped] == [120]
    assert [batch.x.sum() for batch in skip_first_batches(DataLoader(Stream(), 9, batch_transform=doubled))] == [144]


@pytest.mark.parametrize("source", [list, InMemory, collate])
def test_the_parts_of_a_prepared_loader_serve_elsewhere(source, prepare):
    prepared = prepare(DataLoader(source([A(), B()]), 1, batch_transform=doubled))
    dataset, collate_fn = prepared.dataset, prepared.collate_fn
    loaders = [
        DataLoader(dataset, 2, collate_fn=collate_fn),
        DataLoader(Subset(dataset, [1, 0]), 2),
        torch.utils.data.DataLoader(Subset(dataset, [1, 0]), 2, collate_fn=collate_fn),
        [collate_fn([A(), B()])],
        *([] if source is collate else [PygLoader(dataset, 2)]),
    ]
    assert [batch.x.sum() for loader in loaders for batch in loader] == [63] * len(loaders)


def test_accelerate_resumes_a_budget_in_its_epoch():
    dataset = InMemory(molecules(40))

    def make(**options):
        loader = DataLoader(dataset, batch_sampler=BudgetSampler(dataset, 20, shuffle=True))
        return prepare_data_loader(loader, use_stateful_dataloader=True, **options)

    loader, resumed = make(), make()
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert labels(resumed) == labels(batches) != []
    with pytest.warns(UserWarning, match="leaves out the epoch"):
        make(num_processes=2, process_index=0)


def test_accelerate_deals_a_budget_out_once(prepare):
    dataset = InMemory(molecules(40))
    loader = DataLoader(dataset, batch_sampler=BudgetSampler(dataset, 20, shuffle=True))
    ranks = [prepare_data_loader(loader, num_processes=3, process_index=rank) for rank in range(3)]
    epochs = [list(map(labels, ranks)) for _ in range(2)]
    for epoch in epochs:
        assert set(map(len, epoch)) == {len(ranks[0])}
        assert sorted(itertools.chain(*itertools.chain(*epoch))) == list(range(40))
    assert epochs[0] != epochs[1]
