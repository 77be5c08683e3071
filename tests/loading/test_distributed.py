"""The loader under DistributedDataParallel and Lightning. torchrun runs this file as each rank's program too."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import WeightedRandomSampler
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GINConv

from tdgraph import BudgetSampler, DataLoader, Field, nn
from tests.graphs import InMemory

GRAPHS, MAX_NODES, RANKS, EPOCHS = 30, 14, 2, 2
EVERY_GRAPH = list(range(GRAPHS))
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def torchrun(*program):
    """Run a program on two CPU processes that meet on the loopback address, and return what they print."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, program)]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=300)
        except subprocess.TimeoutExpired as late:
            pytest.fail(f"{late}\n{(late.stdout or b'').decode()}\n{(late.stderr or b'').decode()}")
        finally:
            process.terminate()  # if it were killed, it would leave its ranks behind
    assert process.returncode == 0, errors
    return out


def chains():
    """Paths of 2 to 7 nodes. `number` says which it is. `class_index` is 0, unless it is shifted like an index."""
    generator, graphs = torch.Generator().manual_seed(0), []
    for at in range(GRAPHS):
        x, number = torch.randn(2 + at % 6, 4, generator=generator), torch.tensor([at])
        edge_index = torch.stack([torch.arange(len(x) - 1), torch.arange(1, len(x))])
        graphs.append(Data(x=x, edge_index=edge_index, y=x.sum().view(1), number=number, class_index=0 * number))
    return InMemory(graphs)


def budget_loader(dataset, **options):
    return DataLoader(dataset, batch_sampler=BudgetSampler(dataset, MAX_NODES, shuffle=True), **options)


def numbers(batches):
    return [batch.number.tolist() for batch in batches]


def graphs_of(*runs):
    return sorted(number for run in runs for batch in run for number in batch)


class Model(lightning.LightningModule):
    """It keeps the batches that it is trained on, by epoch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.seen, self.validated = GINConv(torch.nn.Linear(4, 1)), {}, []

    def forward(self, batch):
        out = nn.global_add_pool(self.conv(batch.x, batch.edge_index), batch.batch, batch.num_graphs)
        return (out[:, 0] - batch.y).square().sum()

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).append(batch)
        return self(batch)

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def gradient(self):
        return torch.cat([parameter.grad.flatten() for parameter in self.parameters()])

    def epochs(self):
        return {epoch: numbers(batches) for epoch, batches in self.seen.items()}


def fit(data, checkpoint=None, validation=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": EPOCHS, "enable_checkpointing": "callbacks" in options, **options}
    model = Model()
    lightning.Trainer(accelerator="cpu", **quiet, **options).fit(model, data, validation, ckpt_path=checkpoint)
    return model


def run_rank(folder):
    rank, dataset, model = dist.get_rank(), chains(), Model()
    parallel, loader, results = DistributedDataParallel(model), budget_loader(dataset), {"ddp": []}
    for _ in range(EPOCHS):
        results["ddp"].append([])
        for batch in loader:
            model.zero_grad()
            parallel(batch).backward()
            results["ddp"][-1].append((batch.number.tolist(), model.gradient()))

    ddp = {"strategy": "ddp", "devices": RANKS}
    model = fit(DataLoader(dataset, 4, shuffle=True, follow_batch=["x"], fields={"class_index": Field("graph")}), **ddp)
    results["rebuilt"], results["path"] = model.epochs(), model.trainer.train_dataloader.explain()
    results["sampler"] = type(model.trainer.train_dataloader.sampler).__name__
    results["batches"] = [batch.to_dict() for batch in model.seen[0]]
    # A BudgetSampler divides the graphs among the ranks itself.
    results["budget"] = fit(budget_loader(dataset), use_distributed_sampler=False, **ddp).epochs()

    def own_shard():  # each rank shuffles its own graphs, by its own generator
        return DataLoader(dataset[rank::RANKS], 2, shuffle=True, generator=torch.Generator().manual_seed(rank))

    def weighted():  # Lightning wraps such a sampler, and counts on one seed for all ranks
        return DataLoader(dataset, 2, sampler=WeightedRandomSampler(torch.ones(GRAPHS), GRAPHS, replacement=False))

    for make, options in ((own_shard, {"use_distributed_sampler": False}), (weighted, {})):
        saver = ModelCheckpoint(Path(folder) / make.__name__, "saved", every_n_train_steps=11)
        whole = fit(make(), callbacks=[saver], **ddp, **options).epochs()
        results[make.__name__] = whole, fit(make(), saver.best_model_path, **ddp, **options).epochs()

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(budget_loader(dataset, batch_transform=lambda batch: batch.number.tolist()))
    results["accelerate"] = [list(prepared) for _ in range(EPOCHS)]
    torch.save(results, Path(folder) / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The results of each rank. All share one launch, which takes far longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("-m", "tests.loading.test_distributed", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def assert_shared_out(first, second):
    """At each epoch two ranks took as many steps, saw each graph once between them, and had new batches."""
    for epoch in range(EPOCHS):
        assert len(first[epoch]) == len(second[epoch])
        assert graphs_of(first[epoch], second[epoch]) == EVERY_GRAPH
    assert first[0] != first[1] and second[0] != second[1]


def test_ddp_sees_each_graph_once_an_epoch(ranks):
    assert_shared_out(*([[batch for batch, _ in epoch] for epoch in rank["ddp"]] for rank in ranks))


def test_ddp_has_the_gradients_of_one_process(ranks):
    dataset, model = chains(), Model()
    for epoch in range(EPOCHS):
        for steps in zip(*(rank["ddp"][epoch] for rank in ranks), strict=True):
            (whole,) = DataLoader(dataset, batch_sampler=[graphs_of([batch for batch, _ in steps])])
            model.zero_grad()
            (model(whole) / RANKS).backward()
            for _, gradient in steps:
                torch.testing.assert_close(gradient, model.gradient(), rtol=1e-4, atol=1e-4)


def test_lightning_rebuilds_the_loader_with_its_own_sampler(ranks):
    assert_shared_out(*(rank["rebuilt"] for rank in ranks))
    for rank in ranks:
        assert rank["sampler"] == "DistributedSampler" and rank["path"].startswith("gather")
        for batch in rank["batches"]:
            assert torch.equal(batch["x_batch"], batch["batch"])
            assert not batch["class_index"].any()


def test_lightning_with_a_budget(ranks):
    assert_shared_out(*(rank["budget"] for rank in ranks))


@pytest.mark.parametrize("order", ["own_shard", "weighted"])
def test_each_rank_resumes_with_its_own_graphs(ranks, order):
    for whole, resumed in (rank[order] for rank in ranks):
        assert resumed == {1: whole[1][3:]}
    assert graphs_of(*(rank[order][0][1] for rank in ranks)) == EVERY_GRAPH


def test_accelerate_with_a_budget(ranks):
    assert_shared_out(*(rank["accelerate"] for rank in ranks))


LOADERS = {
    "plain": lambda **options: DataLoader(chains(), 4, **options),
    "shuffle": lambda **options: DataLoader(chains(), 4, shuffle=True, **options),
    "budget": lambda **options: budget_loader(chains(), **options),
}


def run_and_resume(make_loader, folder, step, validation=None, **when):
    """The epochs of a whole run, and those of a run that goes on from its checkpoint at `step`."""
    saver = ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when)
    whole = fit(make_loader(), None, validation, max_epochs=3, callbacks=[saver])
    return whole.epochs(), fit(make_loader(), folder / f"{step}.ckpt", validation, max_epochs=3).epochs()


@pytest.mark.parametrize("order", LOADERS)
@pytest.mark.parametrize("saved_after", ["epoch", "validation", "last step"])
def test_resuming_at_the_end_of_an_epoch_runs_a_whole_next_one(order, saved_after, tmp_path):
    steps = len(LOADERS[order]())
    when = {
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False, "validation": DataLoader(chains(), GRAPHS)},
        "last step": {"every_n_train_steps": steps},
    }[saved_after]
    whole, resumed = run_and_resume(LOADERS[order], tmp_path, steps, **when)
    assert {epoch: graphs_of(batches) for epoch, batches in resumed.items()} == {1: EVERY_GRAPH, 2: EVERY_GRAPH}
    if order != "shuffle":  # that draws from torch's global generator, which Lightning does not save
        assert resumed == {1: whole[1], 2: whole[2]}


@pytest.mark.parametrize("order", LOADERS)
@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_within_an_epoch_runs_the_batches_not_yet_delivered(order, workers, tmp_path):
    step = len(LOADERS[order]()) + 3
    whole, resumed = run_and_resume(
        lambda: LOADERS[order](num_workers=workers), tmp_path, step, every_n_train_steps=step
    )
    assert list(resumed) == [1, 2] and resumed[1] == whole[1][3:]
    assert graphs_of(resumed[2]) == EVERY_GRAPH
    assert order == "shuffle" or resumed[2] == whole[2]


def test_pyg_s_lightning_dataset():
    class GraphDataModule(LightningDataset):
        def dataloader(self, dataset, **kwargs):
            return DataLoader(dataset, **kwargs)

    dataset = chains()
    theirs, ours = (
        fit(kind(dataset[:20], dataset[20:], batch_size=4, pin_memory=False))
        for kind in (LightningDataset, GraphDataModule)
    )
    assert ours.trainer.train_dataloader.explain().startswith("gather")
    assert ours.epochs() == theirs.epochs() and graphs_of(ours.epochs()[0]) == EVERY_GRAPH[:20]
    assert numbers(ours.validated) == numbers(theirs.validated) != []
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_rank(sys.argv[1])
    gc.collect()  # Lightning holds DDP in a cycle. If DDP outlives the group, torch can deadlock while freeing it.
    dist.destroy_process_group()
