"""Under Lightning, Accelerate and torchdata, every option holds or the user is told. Two ranks: test_distributed.py."""

import copy
import itertools
import multiprocessing

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import Subset
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader as PygLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tdgraph import BudgetSampler, DataLoader, Field, collate
from tests.graphs import A, B, InMemory, assert_same_value, molecules
from tests.loading.test_distributed import chains, fit, run_and_resume
from tests.loading.test_loader import Stream
from tests.loading.test_resume import labels

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def doubled(batch):
    batch.x = batch.x * 2
    return batch


@pytest.fixture
def prepare():
    return Accelerator(cpu=True).prepare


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
    for each in (prepare(loader), loader):
        torch.manual_seed(0)
        runs.append(list(each))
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


@pytest.mark.parametrize("pad_to", [None, {"graphs": 4}])
def test_lightning_weights_a_logged_mean_by_graphs(pad_to):
    class Logging(lightning.LightningModule):
        def validation_step(self, batch):
            self.log("mean", batch.y[0])

    graphs = [A(y=0.0), B(y=0.0), A(y=3.0)]
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    loader = DataLoader(graphs, 2, output="graph_batch", pad_to=pad_to)
    assert trainer.validate(Logging(), loader, verbose=False) == [{"mean": 1}]


def test_lightning_stops_persistent_workers():
    before = set(multiprocessing.active_children())
    loader = DataLoader(chains(), 10, num_workers=1, persistent_workers=True)
    model = fit(loader)
    assert set(multiprocessing.active_children()) <= before and len(model.epochs()[1]) == 3
    assert len(list(loader)) == 3


def test_lightning_resumes_a_sampler_without_a_length(tmp_path):
    class Pairs:
        def __iter__(self):
            yield from torch.randperm(30).view(-1, 5).tolist()

    whole, resumed = run_and_resume(
        lambda: DataLoader(chains(), batch_sampler=Pairs()), tmp_path, 8, every_n_train_steps=8
    )
    assert resumed[1] == whole[1][2:]


@pytest.mark.parametrize(("step", "limit"), [(1, 1.0), (2, 2), (6, 2)])
def test_lightning_with_one_loader_for_training_and_validation(step, limit, tmp_path):
    def run(checkpoint=None, **options):
        loader = DataLoader(chains(), 5)
        return fit(loader, checkpoint, loader, val_check_interval=1, limit_val_batches=limit, **options).epochs()

    saver = ModelCheckpoint(
        tmp_path, "{step}", auto_insert_metric_name=False, save_top_k=-1, save_on_train_epoch_end=False
    )
    whole, resumed = run(callbacks=[saver]), run(tmp_path / f"{step}.ckpt")
    assert [*itertools.chain(*resumed.values())] == [*itertools.chain(*whole.values())][step:]


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_resumes_a_budget_in_its_epoch(workers):
    graphs = collate(molecules(40))

    def make(epoch, state=None):
        sampler = BudgetSampler(graphs, 20, shuffle=True)
        sampler.set_epoch(epoch)
        loader = StatefulDataLoader(graphs, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
        loader.load_state_dict(state or {})
        return loader

    loader = make(2)
    batches = iter(loader)
    next(batches)
    state, rest = copy.deepcopy(loader.state_dict()), labels(batches)
    assert labels(make(0, copy.deepcopy(state))) == rest != []
    assert labels(make(3, loader.state_dict())) == labels(make(3))
    (state["_snapshot"]["_main_snapshot"] if workers else state)["_sampler_iter_state"] = None  # as with version 0.1.0
    assert labels(make(2, state)) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_loads_and_resumes(workers):
    graphs = collate(molecules())
    loader, resumed = (StatefulDataLoader(graphs, 4, True, collate_fn=collate, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert labels(resumed) == labels(batches) != []


def test_pyg_s_collate_says_what_to_pass():
    with pytest.raises(TypeError, match="to_data_list"):
        Batch.from_data_list(list(collate([A(), B()])))
