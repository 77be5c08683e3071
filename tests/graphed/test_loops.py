"""A captured model in the loops that people write, with and without a stand-in for CUDA graphs."""

import copy
import dataclasses
import inspect
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tdgraph
from tdgraph.graphed.autograd import NeedsPlainCall
from tests.graphed.models import gin, mlp
from tests.replays import Calling, assert_same, assert_same_state, batches, recordings, replays, tape_graphs, twins


@pytest.fixture(params=["padded", "captured"])
def mode(request):
    with tape_graphs():
        yield request.param


def rows(count, width=4):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count), dtype=torch.float64)


def both(model, mode, loop, least=1):
    """Runs `loop` on the plain model and on a captured copy, and compares all that they give and leave."""
    plain, mine = twins(model.double(), mode)
    assert_same(loop(mine), loop(plain))
    assert_same_state(mine, plain)
    assert replays(mine) >= least, tdgraph.nn.explain(mine)
    return mine


def test_accumulation_with_an_average_of_the_weights(mode):
    averages = []

    def loop(model):
        optimizer, average, scores = torch.optim.SGD(model.parameters(), 0.1, 0.9), copy.deepcopy(model).eval(), []
        averages.append(average)
        for at, batch in enumerate(batches(6)):
            model(batch).square().mean().backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=at == 3)
            with torch.no_grad():
                for mean, value in zip(average.parameters(), model.parameters()):
                    mean.lerp_(value, 0.5)
                scores.append(average(batch))
        return scores

    both(gin(), mode, loop, 4)
    assert replays(averages[0]) == 4


def test_several_forward_passes_before_one_backward(mode):
    def loop(model):
        data = batches(3) + batches(1, size=20)
        for first, second in zip(data, data[::-1]):
            views = model(first), model(second), model(first)
            with torch.no_grad():
                model(second)
            (views[0] @ views[1].t()).sin().sum().add(views[2].sum()).backward()
        return views

    both(gin(), mode, loop, 12)


def heads():
    def forward(self, x):
        hidden = self.trunk(x)
        return {"a": self.a(hidden), "b": self.b(hidden).mean(0), "apart": self.apart(x).tanh(), "rows": len(x)}

    return Calling(
        forward, trunk=mlp(), a=nn.Linear(4, 1), b=nn.Linear(4, 1), apart=nn.Linear(4, 1), idle=nn.Linear(1, 1)
    )


def test_an_ignored_output_leaves_its_parameters_alone(mode):
    def loop(model):
        events = []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda grad, name=name: events.append((name, grad.clone())) or grad * 2)
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: events.append((f"{name} done", None)))
        steps = []
        for count, names in enumerate(["a", "a", "b", "a b", "apart", "a", "b apart", "b"], 5):
            model.zero_grad()
            out = model(rows(count))
            sum(out[name].sum() for name in names.split()).backward()
            steps.append([out, dict(events), len(events), [parameter.grad for parameter in model.parameters()]])
            events.clear()
        return steps

    assert recordings(both(heads(), mode, loop, 6)) == 1


def test_backward_passes_in_turn(mode):
    def loop(model):
        for count in range(5, 9):
            out = model(rows(count))
            out["a"].sum().backward(retain_graph=True)
            (slope,) = torch.autograd.grad(out["b"].sum(), model.b.weight, retain_graph=True)
            out["b"].sum().backward()
            model(rows(count + 1))
            out["apart"].sum().backward()  # it shares nothing with the others
            with pytest.raises(RuntimeError, match="second time"):
                torch.autograd.grad(out["a"].sum(), model.trunk[0].weight)
        return slope

    both(heads(), mode, loop, 6)


def test_results_last_and_can_be_written(mode):
    def loop(model):
        kept = []
        for count in (5, 6, 7, 7, 7):
            x = rows(count).add(len(kept)).requires_grad_()
            model.zero_grad()
            out = model(x).mul_(2)
            out.square().sum().backward()
            kept.append([out, x.grad, *(parameter.grad for parameter in model.parameters())])
        return kept

    both(mlp(), mode, loop, 3)


def test_a_step_between_forward_and_backward_is_an_error_as_in_torch(mode):
    def loop(model):
        for count in range(5, 9):
            out = model(rows(count))
            with torch.no_grad():
                model[3].weight.add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                out.sum().backward(inputs=[model[0].weight])

    both(mlp(), mode, loop, 2)


def test_modes_of_torch_and_of_the_model(mode):
    def loop(model):
        results = []
        for count in range(5, 9):
            results.append(model.train()(rows(count)))
            results[-1].sum().backward()
            with torch.no_grad():
                results.append(model(rows(count)))
            with torch.inference_mode():
                results.append(model.eval()(rows(count)))
            model.train()[1].eval()
            results.append(model(rows(count)))
        return results, [(result.requires_grad, result.is_inference()) for result in results]

    both(mlp(), mode, loop, 8)


def test_autocast_reads_the_weights_of_now():
    plain, mine = twins(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    for count in range(5, 10):
        with torch.autocast("cpu", torch.bfloat16):
            outs = [model(rows(count).float()) for model in (mine, plain)]
        for model, out in zip((mine, plain), outs):
            out.float().square().sum().backward()
            with torch.no_grad():
                model[0].weight.neg_()
        assert_same(*outs, 0.02)
        assert_same_state(mine, plain, 0.1)
    assert replays(mine) == 3


def test_parameters_that_move(mode):
    def loop(model):
        results = []
        for count in range(5, 13):
            model[0].weight.data = model[0].weight.data * 1.5
            if count == 8:
                model.float().double()
            if count == 10:
                model[3].requires_grad_(False)
            results.append(model(rows(count)))
            results[-1].sum().backward()
        return results

    assert recordings(both(mlp(), mode, loop, 4)) == 3


@pytest.mark.parametrize("save", [pickle.dumps, torch.save, "state"])
def test_resuming_from_a_checkpoint(save):
    def train(model, data):
        for batch in data:
            model.zero_grad()
            model(batch).sin().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()

    plain, mine = twins(gin().double())
    mine.function = plain.function = forward_of_gin
    data = batches(8)
    train(plain, data), train(mine, data[:4])
    if save == "state":
        resumed = tdgraph.capture(gin().double(), "padded")
        train(resumed, data[:3])
        resumed.load_state_dict(mine.state_dict())
    elif save is torch.save:
        torch.save(mine, file := io.BytesIO())
        resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        resumed = pickle.loads(pickle.dumps(mine))
    train(resumed, data[4:])
    assert_same_state(resumed, plain)
    assert replays(resumed) >= 2


def forward_of_gin(self, b):
    return tdgraph.nn.global_mean_pool(self.layer(b.x, b.edge_index).tanh(), b.batch)


def test_capture_is_in_place_and_can_be_undone():
    model = mlp()
    names, signature, attributes = list(model.state_dict()), inspect.signature(model.forward), set(vars(model))
    assert tdgraph.capture(tdgraph.capture(model), "padded") is model and type(model) is nn.Sequential
    assert list(model.state_dict()) == names and inspect.signature(model.forward) == signature
    assert set(vars(tdgraph.capture(model, "eager"))) == attributes
    with pytest.raises(ValueError, match="one of auto, eager"):
        tdgraph.capture(model, "fast")
    with pytest.raises(ValueError, match="need a CUDA device"):
        tdgraph.capture(model, "captured")(torch.ones(2, 4))
    assert tdgraph.capture(model)(torch.ones(2, 4)).shape == (2, 4) and "is on cpu" in tdgraph.nn.explain(model)


@dataclasses.dataclass
class Result:
    rows: torch.Tensor
    batch: object


def test_what_the_forward_does_to_its_arguments_reaches_the_caller(mode):
    def forward(self, b, features, *, scale):
        b.x, b.note = self.lin(b.x) * scale, "done"
        del b.z
        b.pos.mul_(2)
        features["h"] = features["h"].relu_() + b.x
        features["all"].append(b.num_nodes)
        return Result(b.x.mean(0), b), b.y, copy.copy(b)

    def loop(model):
        results = []
        for batch in batches(4):
            batch.names = ["a name"] * batch.num_graphs
            pos, leaf = batch.pos, batch.x.clone().requires_grad_()
            features = {"h": (hidden := leaf * 2), "all": []}
            result, y, other = model(batch, features, scale=0.5)
            assert result.batch is batch and y is batch.y and batch.pos is pos and "z" not in batch
            assert other is not batch and other.x is batch.x and other.names is batch.names and batch.note == "done"
            (features["h"].square().sum() + hidden.sum() + result.rows.sum()).backward()
            results += batch.x, pos, hidden, features, leaf.grad, other[1].pos
        return results

    both(Calling(forward, lin=nn.Linear(4, 4)), mode, loop, 2)


def dropping():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25), nn.Linear(4, 4)).double()


def test_draws_are_new_at_each_replay_and_follow_the_seed(mode):
    def run():
        torch.manual_seed(1)
        model = tdgraph.capture(nn.Dropout(0.25), mode)
        return torch.cat([model(torch.ones(count, 50)) for count in (19, 21, 20, 20, 20, 20)])

    out = run()
    assert out.equal(run()) and not out[-20:].equal(out[-40:-20]) and abs((out[40:] == 0).float().mean() - 0.25) < 0.03


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_a_checkpoint_calls_are_plain(use_reentrant):
    plain, mine = twins(dropping())
    for model in (plain, mine):
        torch.manual_seed(0)
        for count in range(5, 9):
            checkpoint(model, rows(count).requires_grad_(), use_reentrant=use_reentrant).sum().backward()
    assert_same_state(mine, plain)


def test_a_second_derivative_outside_is_right_or_an_error(mode):
    def penalty(model, count):
        x = rows(count).requires_grad_()
        torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()

    with pytest.warns(UserWarning, match="second derivative"):
        both(mlp(), mode, lambda model: [penalty(model, count) for count in range(5, 9)], 0)
    late = tdgraph.capture(mlp().double(), mode)
    for count in range(5, 8):
        late(rows(count).requires_grad_()).sum().backward()
    with pytest.raises(NeedsPlainCall, match="second derivative"), pytest.warns(UserWarning):
        penalty(late, 6)
    penalty(late, 6)


@pytest.mark.parametrize("how", ["grad", "with a leaf", "retain_grad", "hook"])
def test_the_gradient_of_an_output_that_feeds_another(how, mode):
    def saliency(model, count):
        first, second, out = model(rows(count))
        loss = out.sin().sum() + first.square().sum()
        if how in ("grad", "with a leaf"):
            return torch.autograd.grad(loss, [first, second, *[model.a[0].weight] * (how != "grad")])
        first.retain_grad() if how == "retain_grad" else second.register_hook(lambda grad: grad.tanh())
        loss.backward()
        return how == "hook" or first.grad

    def forward(self, x):
        return (first := self.a(x)), (second := first.tanh()), self.b(second + first)

    model = Calling(forward, a=mlp(), b=nn.Linear(4, 1))
    both(model, mode, lambda model: [saliency(model, count) for count in range(5, 9)], 2)


def test_results_share_their_memory_as_the_plain_ones_do(mode):
    def forward(self, x):
        hidden, other = self.lin(x * 2), self.lin(x.sin())
        return hidden, hidden[1:, :2], hidden.detach(), other[:, :3], other.t(), x[:, 1], self.count.detach()

    def loop(model):
        kept = []
        for count in range(5, 10):
            x = rows(count) if count < 9 else rows(4, count).t()
            results = model(x)
            for at in (0, 3, 5, 6):
                results[at].add_(1)
            sum(result.square().sum() for result in results).backward()
            kept.append([result.clone() for result in (*results, x, model.count)])
        return kept

    both(Calling(forward, lin=nn.Linear(4, 4), count=torch.zeros(2)), mode, loop, 2)


def test_a_copy_of_a_buffer_stays_one(mode):
    def forward(self, x):
        self.before.copy_(self.now)
        out = self.lin(x) * self.now.repeat(len(x), 1) * self.now.to(copy=True)
        self.now.add_(1)
        return out

    def loop(model):
        for count in range(5, 9):
            out = model(rows(count))
            model.now.mul_(1.5)
            out.sum().backward()
        return model.before, model.now

    both(
        Calling(forward, lin=nn.Linear(4, 4), now=torch.ones(4).double(), before=torch.ones(4).double()), mode, loop, 2
    )


def test_a_shallow_copy_runs_itself():
    other = copy.copy(model := tdgraph.capture(Calling(lambda self, x: x * self.gain, gain=1), "padded"))
    other.gain = 2
    for count in range(5, 9):
        assert_same(other(rows(count)), 2 * model(rows(count)))


def test_an_encoder_in_inference_gives_zeros_where_it_is_masked():
    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=torch.arange(x.shape[1]) > torch.tensor([[1], [3]]))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.LayerNorm(4))
    with torch.no_grad():
        both(
            Calling(forward, encoder=encoder).eval(),
            "padded",
            lambda m: [m(rows(2 * n).view(2, n, 4)) for n in range(5, 9)],
            2,
        )


def test_threads_that_share_a_model(mode):
    plain, mine = twins(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double(), mode)
    results = {}

    def work(start):
        for count in range(start, start + 20):
            results[count] = [torch.autograd.grad(m(rows(count)).sum(), m[0].weight) for m in (mine, plain)]

    threads = [threading.Thread(target=work, args=(start,)) for start in (5, 25)]
    work(45)
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 60 and replays(mine) > 20
    assert_same(*zip(*results.values()))


def test_a_captured_model_within_another_and_under_other_tracers():
    inner = tdgraph.capture(nn.Linear(4, 4).double(), "padded")
    outer = both(
        nn.Sequential(inner, nn.Tanh()), "padded", lambda model: [model(rows(count)) for count in range(5, 9)], 2
    )
    expected = outer(rows(6))
    assert_same(torch.func.vmap(outer)(rows(6)), expected)
    assert_same(torch.compile(outer, backend="eager", fullgraph=True)(rows(6)), expected)
