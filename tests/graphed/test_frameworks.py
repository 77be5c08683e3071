"""A captured model under DistributedDataParallel and Lightning. torchrun runs this file as each rank's program too."""

import copy
import gc
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tdgraph
from tests.graphed.models import gin
from tests.loading.test_distributed import torchrun
from tests.replays import Calling, assert_same_state, batches, graphs, replays, twins

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def on_each_rank():
    rank = dist.get_rank()
    data = batches(6, size=4 + 5 * rank, seed=rank)
    torch.manual_seed(0)
    model = Calling(
        lambda self, b: (out := self.gin(b), self.spare(out)), gin=gin(), spare=torch.nn.Linear(4, 1)
    ).double()
    models = [*twins(model), copy.deepcopy(model)]
    wrapped = [DistributedDataParallel(model, find_unused_parameters=True) for model in models]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in models]
    loss_fn = lambda out, batch: (out[0] - batch.y).square().mean()  # noqa: E731
    step = tdgraph.TrainStep(wrapped[2], loss_fn, optimizers[2], "padded")
    for batch in data:
        for parallel, optimizer in zip(wrapped[:2], optimizers):
            optimizer.zero_grad()
            loss_fn(parallel(batch), batch).backward()
            optimizer.step()
        step(batch)
        for mine in models[1:]:
            assert_same_state(mine, models[0])
    assert replays(models[1]) == replays(step) == 4 and "forward" not in vars(models[2])
    print(f"rank {rank} agrees\n", end="", flush=True)


def test_two_ranks_with_unequal_batches():
    out = torchrun("-m", "tests.graphed.test_frameworks")
    assert "rank 0 agrees" in out and "rank 1 agrees" in out


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gin, self.losses = gin(), []

    def forward(self, batch):
        return self.gin(batch)

    def training_step(self, batch):
        loss = (self(batch) - batch.y).square().mean()
        self.log("loss", loss, batch_size=batch.num_graphs)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.losses.append(self(batch).sum().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", precision=64, max_epochs=2, **quiet, **options)
    trainer.fit(module, tdgraph.DataLoader(graphs(23), 5), tdgraph.DataLoader(graphs(12, seed=1), 4))


def test_a_lightning_fit():
    plain, mine = twins(Module())
    for module in (plain, mine):
        fit(module, accumulate_grad_batches=2)
    assert_same_state(mine, plain)
    assert mine.losses == pytest.approx(plain.losses, rel=1e-9)
    assert replays(mine) == len(mine.losses) - 4, tdgraph.nn.explain(mine)


def test_a_lightning_optimizer_in_a_train_step_is_an_error():
    class Manual(Module):
        def on_train_start(self):
            tdgraph.TrainStep(self, torch.sum, self.optimizers())

    with pytest.raises(TypeError, match=r"tdgraph.capture\(model\)"):
        fit(Manual())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    on_each_rank()
    gc.collect()  # a DistributedDataParallel that outlives its group can hang
    dist.destroy_process_group()
