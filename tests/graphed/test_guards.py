"""What a recording assumed is checked at each call, and what cannot be checked is never replayed."""

import argparse
import array
import contextvars
import itertools
import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn

import tdgraph
from tdgraph.static.errors import CannotReplay
from tests.graphed.models import gin, mlp
from tests.graphed.test_loops import both, rows
from tests.replays import Calling, assert_same, assert_same_state, batches, recordings, replays, tape_graphs, twins

SCALE = 1.0


class Settings:
    shift = 0.0


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return -Reversed.strength * grad * weight, (grad * x).sum(0)


def stateful():
    factor = 1.0

    def forward(self, x):
        x = self.drop(self.body(x)) * SCALE * factor + Settings.shift + self.options.bias + self.table["add"][0]
        x = x * getattr(self, f"gain_{x.shape[1]}") * getattr(self, "extra", 1) * float(self.array[0]) + self.offset
        return Reversed.apply(x, self.weight) * self.teacher(x)

    def set_factor(value):
        nonlocal factor
        factor = value

    attributes = {"options": argparse.Namespace(bias=0.0), "table": {"add": [0.0]}, "array": np.ones(1), "gain_4": 1.0}
    modules = {
        "body": mlp(),
        "drop": nn.Dropout(0.0),
        "teacher": nn.Linear(4, 4),
        "weight": nn.Parameter(torch.ones(4)),
    }
    return Calling(forward, offset=torch.zeros(4), **attributes, **modules), set_factor


def seeded_layer():
    torch.manual_seed(1)
    return nn.Linear(4, 4).double()


CHANGES = {
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 1.000001),
    "class attribute": lambda model, patch: patch.setattr(Settings, "shift", 1.0),
    "read in backward": lambda model, patch: patch.setattr(Reversed, "strength", 0.5),
    "object": lambda model, patch: setattr(model.options, "bias", 2.0),
    "list in a dict": lambda model, patch: model.table["add"].insert(0, 3.0),
    "array": lambda model, patch: model.array.fill(2),
    "computed name": lambda model, patch: setattr(model, "gain_4", 2.0),
    "new attribute": lambda model, patch: setattr(model, "extra", 2.0),
    "tensor": lambda model, patch: setattr(model, "offset", torch.ones(4)),
    "dropout": lambda model, patch: setattr(model.drop, "p", 1.0),
    "momentum": lambda model, patch: setattr(model.body[1], "momentum", 0.5),
    "teacher": lambda model, patch: setattr(model, "teacher", seeded_layer()),
    "parameter": lambda model, patch: setattr(model.teacher, "bias", seeded_layer().bias),
    "hook": lambda model, patch: model.teacher.register_forward_hook(lambda *call: call[2] * 2),
    "method": lambda model, patch: setattr(model.teacher, "forward", torch.sin),
    "closure": None,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_python_state_shows_at_once(name):
    model, set_factor = stateful()

    def loop(model):
        results = []
        with pytest.MonkeyPatch.context() as patch:
            set_factor(1.0)
            for count in range(5, 10):
                if count == 8:
                    set_factor(2.0) if name == "closure" else CHANGES[name](model, patch)
                results.append(model(rows(count)))
                results[-1].sum().backward()
        return results

    assert recordings(both(model, "padded", loop, 2)) == 2


class Slotted:
    __slots__ = ("__gain",)

    def gain(self, value=None):
        self.__gain = value or self.__gain
        return self.__gain


HOLDERS = {
    "tensor": (lambda: torch.ones(1), lambda held: getattr(held, "gain", 1), lambda held: setattr(held, "gain", 2)),
    "local": (threading.local, lambda held: getattr(held, "gain", 1), lambda held: setattr(held, "gain", 2)),
    "context": (lambda: contextvars.ContextVar("gain"), lambda held: held.get(1), lambda held: held.set(2)),
    "event": (threading.Event, lambda held: 1 + held.is_set(), lambda held: held.set()),
    "array": (lambda: array.array("i", [1]), lambda held: held[0], lambda held: held.insert(0, 2)),
    "method": (lambda: {}.get, lambda held: held("gain", 1), lambda held: held.__self__.update(gain=2)),
    "slots": (lambda: (held := Slotted(), held.gain(1))[0], lambda held: held.gain(), lambda held: held.gain(2)),
    "environment": (dict, lambda _: int(os.getenv("A_GAIN", "1")), lambda _: os.environ.update(A_GAIN="2")),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_state_that_no_attribute_holds(name, monkeypatch):
    monkeypatch.setenv("A_GAIN", "1")
    make, read, change = HOLDERS[name]
    model = tdgraph.capture(Calling(lambda self, x: x * read(self.held), held=make()), "padded")
    for count in range(5, 10):
        if count == 8:
            change(model.held)
        assert_same(model(rows(count)), rows(count) * (1 + (count >= 8)))
    assert replays(model) == 2


def test_state_that_changes_before_the_backward_pass_reads_it(monkeypatch):
    model = tdgraph.capture(stateful()[0].double(), "padded")
    outs = [model(rows(count)) for count in range(5, 9)]
    model.eval(), outs[2].sum().backward()
    monkeypatch.setattr(Reversed, "strength", 2.0)
    with pytest.raises(RuntimeError, match="`Reversed.strength` changes"), pytest.warns(UserWarning):
        outs[3].sum().backward()


@pytest.mark.filterwarnings("ignore:The model is no longer")
def test_an_integer_argument_as_text():
    model = Calling(
        lambda self, x, task: x * self.gains.get(f"task {task}", 1) + (type(task) is int), gains={"task 3": 2}
    )
    both(model, "padded", lambda model: [model(rows(5), task) for task in (0, 1, 1, 3, 3)])


def test_what_the_forward_does_not_read_may_change():
    def loop(model):
        for count in range(5, 11):
            model.losses, model.offset = [*getattr(model, "losses", []), count], model.offset.add_(1)
            model.gain_4, model.last_result = float(count - count + 1), model(rows(count))
        return model.last_result

    assert recordings(both(stateful()[0], "padded", loop, 4)) == 1


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x * self.gain, "`model.gain` keeps changing"),
        (lambda self, x: sum(x[at] for at in range(len(x))), r"keeps changing \(.*test_guards.py:\d+"),
    ],
)
def test_guards_that_keep_failing_give_one_warning(forward, cause):
    def loop(model):
        return [setattr(model, "gain", count) or model(rows(count)) for count in range(5, 15)]

    with pytest.warns(UserWarning, match=cause) as caught:
        assert recordings(both(Calling(forward, gain=0), "padded", loop, 0)) == 3
    assert len(caught) == 1


def test_branches_on_sizes_and_values():
    def forward(self, x):
        x = self.body(x)
        return x.sin() if len(x) > 8 else x.cos() if x.max().item() > 5 else x

    def loop(model):
        for count, scale in [(5, 1), (6, 1), (7, 1), (9, 1), (7, 50), (6, 1), (10, 1), (6, 50)]:
            model.body[3].bias.data.fill_(scale)
            model(rows(count)).sum().backward()

    assert recordings(both(Calling(forward, body=mlp()), "padded", loop, 4)) == 3


@pytest.mark.parametrize("mode", ["padded", "captured"])
@pytest.mark.parametrize(("field", "value"), [("edge_index", "one past"), ("edge_index", -1), ("batch", -3)])
def test_a_bad_index_gives_the_plain_error_and_the_plain_state(mode, field, value):
    def loop(model):
        for at, batch in enumerate(batches(5)):
            if at == 3:
                batch[field].view(-1)[0] = batch.num_nodes if value == "one past" else value
                with pytest.raises((IndexError, RuntimeError), match="ndex|indices") as caught:
                    model(batch)
            else:
                model(batch).sum().backward()
        assert not isinstance(caught.value, CannotReplay)

    with tape_graphs():
        both(gin(), mode, loop, 2)


def test_an_index_of_fixed_shape_and_an_integer_division_are_checked_too():
    plain, mine = twins(
        Calling(lambda self, x, index: (self.table(index)[index - 1], 6 // index), table=nn.Embedding(3, 2))
    )
    for _ in range(3):
        assert_same(*(model(rows(3), torch.tensor([1, 2])) for model in (mine, plain)))
    for index, error in [([1, 3], IndexError), ([1, 0], RuntimeError)]:
        with pytest.raises(error, match="index out of range|ZeroDivision"):
            mine(rows(3), torch.tensor(index))
    assert replays(mine) == 1


def test_sizes_from_the_data_grow():
    def loop(model):
        return [model(torch.full((4,), top)) for top in (3, 4, 3, 40, 5000, 4000, 3)]

    both(Calling(lambda _, counts: torch.arange(len(counts)).repeat_interleave(counts).cumsum(0)), "padded", loop, 4)


@pytest.mark.parametrize("call", [1, 3])
def test_an_interrupt_leaves_no_trace(call, monkeypatch):
    """At the second call it comes while the model is recorded, and at the fourth within a replay."""

    def interrupt(*_):
        raise KeyboardInterrupt

    plain, mine = twins(gin().double())
    code = plain.layer.forward.__code__
    for at, batch in enumerate(batches(6)):
        if at == call:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(
                    "tdgraph.static.recording.Backward" if call == 1 else "tdgraph.graphed.variant.corner", interrupt
                )
                mine(batch)
            assert_same_state(mine, plain)
        for model in (plain, mine):
            model(batch).sum().backward()
    assert_same_state(mine, plain)
    assert replays(mine) == 4 and plain.layer.forward.__code__ is code


def test_the_model_sees_no_padding():
    """Each of these differs if a mean or a count takes in padding, or rows of an earlier call."""

    def forward(self, b):
        h = self.lin(b.x)
        self.seen.add_(1)
        h = h / (b.x[:, 0] < 99).sum() + self.gate * h.mean(0) + b.x.mean(0) / 10 - 10
        return gnn.global_add_pool(outside(h), b.batch)

    def loop(model):
        outside.reset_running_stats(), model.seen.zero_()
        results = [model(batch) for batch in batches(3, 9) + batches(3, 4)]
        sum(result.sin().sum() for result in results).backward()
        return results, model.seen, outside.running_var.clone(), outside.num_batches_tracked.clone()

    outside = nn.BatchNorm1d(4, affine=False).double()
    both(
        Calling(forward, lin=nn.Linear(4, 4), gate=nn.Parameter(torch.zeros(1)), seen=torch.zeros(())),
        "padded",
        loop,
        4,
    )


def test_tied_scores_and_a_cached_normalization():
    def forward(self, b):
        x, _, _, batch, order, _ = self.pool(b.x.new_ones(b.num_nodes, 4), b.edge_index, batch=b.batch)
        return gnn.global_add_pool(x * b.x[order], batch)

    both(Calling(forward, pool=gnn.TopKPooling(4)), "padded", lambda model: list(map(model, batches(4))), 2)
    (batch,) = batches(1)
    both(
        gnn.GCNConv(4, 4, cached=True),
        "padded",
        lambda model: [model(batch.x * at, batch.edge_index) for at in range(4)],
        2,
    )


def test_builtins_keep_their_meaning():
    def forward(self, x):
        assert int is int and isinstance(len(x), int) and list(map(int, "12")) == [1, 2] and max("a", "b") == "b"
        assert int.from_bytes(*[b"a", "big"]) == 97
        return torch.zeros(max(int(x[:, 0].gt(0).sum()), len(x) // 2), dtype=int) + int("7")

    assert recordings(both(Calling(forward), "padded", lambda model: [model(rows(n)) for n in range(8, 16)], 6)) == 1


def count(self, x):
    self.steps += 1
    return x * self.steps


def keep(self, x):
    self.kept.append(x.sum())
    return x


def swallow(self, x):
    try:
        return x * x.detach().numpy().max()
    except RuntimeError:
        return x


def assign_data(self, x):
    self.lin.weight.data = self.lin.weight.data.clamp(max=0.1)
    return self.lin(x)


def hook_on_gradient(self, x):
    (out := self.lin(x)).register_hook(self.kept.append)
    return out * 2


class Branching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad if grad.abs().max() < 10 else grad / 10


UNRECORDABLE = [
    (count, "changes `model.steps`"),
    (keep, "changes `model.kept`"),
    (hook_on_gradient, "changes `model.kept`|cannot be watched"),
    (lambda self, x: x * self.rng.random(), "draws from or seeds `model.rng`"),
    (lambda self, x: x * random.random(), "draws from or seeds `random`"),
    (lambda self, x: x * np.random.rand(), "draws from or seeds `numpy.random`"),
    (lambda self, x: x + torch.rand(4, generator=torch.manual_seed(0)), "generator of its own"),
    (lambda self, x: x if next(self.counter) % 50 else -x, "iterator `model.counter`"),
    (lambda self, x: x if time.time() > 0 else -x, "the clock"),
    (swallow, r"hands a tensor to NumPy \(.*test_guards.py:\d+\). Keep"),
    (assign_data, "assigns to `.data`"),
    (lambda self, x: x if type(x * 1) is torch.Tensor else -x, "another path"),
    (lambda self, x: x if torch.rand(()) < 0.5 else x * 1, "branches on a random value"),
    (lambda self, x: Branching.apply(self.lin(x)), "reads a number from a gradient"),
    (lambda self, x: checkpoint(lambda h: F.dropout(h, 1e-9).sin(), self.lin(x), use_reentrant=False), "draws"),
]


@pytest.mark.parametrize(("forward", "message"), UNRECORDABLE, ids=[row[1][:24] for row in UNRECORDABLE])
def test_what_cannot_be_recorded_gets_one_message_and_the_plain_result(forward, message):
    def build():
        torch.manual_seed(0)
        state = {"steps": 0, "kept": [], "rng": random.Random(0), "counter": itertools.count()}
        return Calling(forward, lin=nn.Linear(4, 4), **state).double()

    def loop(model):
        random.seed(0), np.random.seed(0)
        results = [model(rows(size).requires_grad_()) for size in range(5, 11)]
        sum(result.sum() for result in results).backward()
        return results, model.steps, model.kept

    with tape_graphs(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = loop(auto := tdgraph.capture(build()))
    assert_same(found, loop(build()))
    assert len(caught) == 1 and "cannot be replayed" in tdgraph.nn.explain(auto)
    with pytest.raises(CannotReplay, match=message):
        loop(tdgraph.capture(build(), "padded"))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, b: b.x * len(b.names[0]), "reads `names`"),
        (lambda _, b: b[0].x, "_slice_dict"),
    ],
)
def test_python_values_of_a_batch_cannot_be_read(forward, message):
    model = tdgraph.capture(Calling(forward), "padded")
    with pytest.raises(CannotReplay, match=message):
        for batch in batches(3):
            batch.names = ["a"] * batch.num_graphs
            model(batch)


def test_a_forward_hook_that_keeps_something():
    model, features = tdgraph.capture(mlp().double(), "padded"), {}
    model[2].register_forward_hook(lambda module, args, out: features.update(last=out))
    with pytest.raises(CannotReplay, match="changes `features.last`"):
        for size in range(5, 8):
            model(rows(size))
    assert type(features["last"]) is torch.Tensor and len(features["last"]) == 7
