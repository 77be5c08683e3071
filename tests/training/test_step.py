"""`TrainStep` against the plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import tdgraph
from tdgraph import TrainStep
from tests.graphed.models import forces, gin
from tests.replays import Calling, assert_same, assert_same_state, batches, replays, tape_graphs


def squared_error(out, batch):
    return F.mse_loss(out[:, :1], batch.y)


def compare(model, build=lambda parameters: SGD(parameters, 0.1), loss_fn=squared_error, between=None, **options):
    """Six steps of each loop. `between(model, optimizer, at)` runs after every one."""
    plain, mine = model.double(), copy.deepcopy(model)
    theirs, ours = build(plain.parameters()), build(mine.parameters())
    forward = options.get("forward", lambda model, batch: model(batch))
    step = TrainStep(mine, loss_fn, ours, options.pop("mode", "padded"), **options)
    for at, batch in enumerate(batches(6)):
        theirs.zero_grad()
        result = loss_fn(forward(plain, given := batch.clone()), given)
        (result["loss"] if isinstance(result, dict) else result).backward()
        if "max_grad_norm" in options:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), options["max_grad_norm"])
        theirs.step()
        found = step(batch.clone())
        assert_same(found, result, 1e-7)
        assert not any(part.requires_grad for part in (found.values() if isinstance(found, dict) else [found]))
        assert_same_state(mine, plain, 1e-7)
        assert_same(ours.state_dict()["state"], theirs.state_dict()["state"], 1e-7)
        for pair in ((plain, theirs), (mine, ours)) if between else ():
            between(*pair, at)
    assert "forward" not in vars(mine)
    return step


def smooth():
    """No bias before a norm, whose gradient would be rounding that Adam amplifies."""
    return Calling(
        lambda self, b: tdgraph.nn.global_mean_pool(self.lin(b.x).tanh(), b.batch), lin=torch.nn.Linear(4, 4)
    )


@pytest.mark.parametrize("mode", ["padded", "captured", "auto"])
def test_steps_equal_the_plain_loop(mode):
    with tape_graphs():
        assert replays(compare(gin(), mode=mode, max_grad_norm=0.1)) == 4


OPTIMIZERS = {
    "momentum": lambda parameters: SGD(parameters, 0.1, 0.9, 0.1, 0.01),
    "nesterov": lambda parameters: SGD(parameters, 0.1, 0.9, nesterov=True, maximize=True),
    "adam": lambda parameters: Adam(parameters, 0.01, weight_decay=0.1),
    "groups": lambda parameters: AdamW([{"params": [part], "lr": 0.01 * part.dim()} for part in parameters]),
    "amsgrad": lambda parameters: Adam(parameters, 0.01, amsgrad=True),
    "other": lambda parameters: RMSprop(parameters),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_under_a_scheduler(name):
    schedulers = {}

    def build(parameters):
        optimizer = OPTIMIZERS[name](parameters)
        schedulers[optimizer] = lr_scheduler.OneCycleLR(optimizer, 0.05, 10)
        return optimizer

    def between(model, optimizer, at):
        schedulers[optimizer].step()
        model.lin.bias.requires_grad_(at != 3)  # its count then lags behind
        if at == 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    assert replays(compare(smooth(), build, between=between)) == 3


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_a_parameter_that_is_a_strided_view(kind):
    def between(model, optimizer, at):
        model.lin.weight.data = model.lin.weight.data.repeat_interleave(2, 1)[:, ::2]

    compare(smooth(), lambda parameters: kind(parameters, 0.1), between=between)


def test_an_optimizer_that_accumulates_and_one_with_hooks():
    class Accumulating(SGD):
        def zero_grad(self):
            pass

    compare(smooth(), lambda parameters: Accumulating(parameters, 0.1))
    calls = []
    compare(
        smooth(), between=lambda _, optimizer, at: at or optimizer.register_step_post_hook(lambda *_: calls.append(1))
    )
    assert len(calls) == 10


def test_a_dict_of_losses_with_a_weight_that_changes():
    weight = [1.0]

    def loss_fn(out, batch):
        fit, size = squared_error(out, batch), out.abs().mean()
        return {"loss": fit + weight[0] * size, "fit": fit}

    assert replays(compare(gin(), loss_fn=loss_fn, between=lambda *call: weight.__setitem__(0, call[2] / 7))) == 4


def with_forces(model, batch):
    batch.x.requires_grad_()
    energy = model(batch)
    return energy + torch.autograd.grad(energy.sum(), batch.x, create_graph=True)[0].square().sum()


def test_forces_in_forward_are_replayed_and_in_the_loss_are_plain():
    step = compare(gin(), forward=with_forces)
    assert replays(step) == 4 and step.predict(batches(1)[0]).shape == (3, 4)

    def loss_fn(out, batch):
        return torch.autograd.grad(out.sum(), batch.x, create_graph=True)[0].square().sum()

    with pytest.warns(UserWarning, match="second derivative"):
        step = compare(smooth(), loss_fn=loss_fn, forward=lambda model, b: model(b.requires_grad_("x")))
    assert "plain, since a second derivative" in step.explain()


@pytest.mark.parametrize("build", [gin, forces])
def test_predict(build):
    model = build().double()
    step = TrainStep(model, squared_error, SGD(model.parameters(), 0.1), "padded")
    for batch in batches(5):
        with torch.no_grad():
            found = step.predict(batch)
        assert model.training and not found.requires_grad
        assert_same(found, copy.deepcopy(model).eval()(batch.clone()))
    assert replays(step) >= 2


def test_an_interrupt_in_the_loss_counts_no_step():
    def loss_fn(out, batch):
        if batch.num_graphs < 5:
            raise KeyboardInterrupt
        return squared_error(out, batch)

    model = smooth().double()
    step, (*data, last) = TrainStep(model, loss_fn, optimizer := Adam(model.parameters()), "padded"), batches(5)
    list(map(step, data))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(KeyboardInterrupt):
        step(last)
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before, 0)


def test_autocast_and_reset():
    model, kinds = smooth(), []
    loss_fn = lambda out, _: kinds.append(out.dtype) or out.float().sum()  # noqa: E731
    step = TrainStep(model, loss_fn, SGD(model.parameters(), 0.1), "padded", autocast=torch.bfloat16)
    for batch in batches(4):
        step(batch.apply(torch.Tensor.float, "x"))
    assert kinds == [torch.bfloat16] * 4 and replays(step) == 2
    step.reset()
    assert step.explain() == "Nothing has run yet."


def test_eager_steps_say_why():
    assert 'mode is "eager"' in compare(gin(), mode="eager").explain()
    assert "the model is on cpu" in compare(gin(), mode="auto").explain()


def test_bad_arguments():
    model, batch = gin().double(), batches(1)[0]
    optimizer = SGD(model.parameters(), 0.1)
    for options, message in [
        ({"mode": "fast"}, "one of"),
        ({"autocast": torch.int8}, "autocast"),
        ({"max_grad_norm": 0}, "above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            TrainStep(model, squared_error, optimizer, **options)
    with pytest.raises(TypeError, match="in that order"):
        TrainStep(model, optimizer, squared_error)
    with pytest.raises(ValueError, match="need a CUDA device"):
        TrainStep(model, squared_error, optimizer, "captured")(batch)
    for loss_fn, message in [(lambda out, _: out, r"shape \[3, 4\]"), (lambda out, _: {"mse": out}, r"keys \['mse'\]")]:
        with pytest.raises(ValueError, match=message):
            TrainStep(model, loss_fn, optimizer)(batch)
