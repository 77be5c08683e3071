"""Under Lightning, every option holds or the user is told. Two ranks: tests/loading/test_distributed.py."""

import importlib
import itertools
import multiprocessing

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tdgraph import DataLoader
from tdgraph.integrations import lightning as integration
from tests.graphs import A, B
from tests.loading.test_distributed import chains, fit, run_and_resume

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_still_calls_from_the_functions_that_we_look_for(package, tmp_path):
    """If this fails, Lightning has renamed or moved a function that tdgraph/integrations/lightning.py names."""
    framework, calls = importlib.import_module(package), []

    class Sample:
        def __iter__(self):
            calls.append(("batch size", integration.is_inferring_batch_size()))
            return iter([torch.ones(1)])

    class Loader(torch.utils.data.DataLoader):
        def __iter__(self):
            calls.append((self.name, integration.is_fetching_to_train()))
            return super().__iter__()

        def state_dict(self):
            calls.append(("saving", integration.is_saving()))
            return {}

        def load_state_dict(self, state):
            pass

    class Module(framework.LightningModule):
        def training_step(self, batch):
            self.log("loss", 1.0, on_epoch=True)
            with pytest.raises(TypeError, match="Lightning optimizer"):
                integration.check_optimizer(self.optimizers())
            integration.check_optimizer(self.optimizers().optimizer)

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)])

    training, validation = Loader([Sample()], None), Loader([0], None)
    training.name, validation.name = "training", "validation"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = framework.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet)
    trainer.fit(Module(), training, validation)
    assert set(calls) == {("batch size", True), ("training", True), ("validation", False), ("saving", True)}
    calls.clear()
    iter(Sample()), iter(training), training.state_dict()
    assert calls == [("batch size", False), ("training", False), ("saving", False)]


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
