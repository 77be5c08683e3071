"""`TrainStep` against the plain PyG loop. Without a GPU, a tape of operations stands in for a CUDA graph."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data, HeteroData

import tdgraph
from tdgraph import BudgetSampler, DataLoader, GraphBatch, TrainStep
from tdgraph.ops import derived
from tests.graphs import random_edges
from tests.training.models import (
    LAYERS,
    WIDTH,
    Net,
    Pair,
    Tape,
    alike,
    batches,
    captured,
    graph_loss,
    graphs,
    replays,
    sgd,
    tolerance,
)


@pytest.mark.parametrize("kind", LAYERS)
def test_padded_equals_the_plain_loop(kind):
    pair, loader = Pair(Net(kind), "padded"), DataLoader(graphs(27), 8, shuffle=True)
    pair.train([*loader, *loader])
    assert "eager" not in pair.step.explain()


@pytest.mark.parametrize("kind", LAYERS)
def test_replays_equal_the_plain_loop(kind, where):
    pair, data = captured(where, Net(kind), max_grad_norm=0.5), alike(3, where)
    smaller = Batch.from_data_list(
        [
            each.subgraph(torch.arange(1, each.num_nodes, device=where)) if at < 2 else each
            for at, each in enumerate(data[0].to_data_list())
        ]
    )
    pair.train([*data, smaller], tolerance(where))
    assert replays(pair) == 2 and "between" not in pair.step.explain()
    for batch in [*data, smaller]:
        with torch.inference_mode():
            assert_close(pair.step.predict(batch), pair.models[1].eval()(batch), atol=1e-5, rtol=0)
    assert pair.models[0].training and replays(pair) == 5


@pytest.mark.parametrize("kind", LAYERS)
def test_a_step_is_the_same_operations_for_two_batches_and_reads_nothing(kind, taped):
    pair, data, logs = captured("cpu", Net(kind)), alike(3), []
    pair.train(data)
    (own,) = pair.step._programs.values()
    for batch in (
        data[0],
        Batch.from_data_list([each.edge_subgraph(torch.arange(1, each.num_edges)) for each in data[1].to_data_list()]),
    ):
        own.buffers.fill(batch, own.buffers.layout.measure(batch))
        with Tape() as tape:
            own._whole()
        logs.append(
            [
                (func, [getattr(each, "shape", each) for each in tree_leaves((args, kwargs))])
                for func, args, kwargs, _ in tape.calls
            ]
        )
    assert logs[0] == logs[1]
    tags = {tag for func, _ in logs[0] for tag in func.tags}
    assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    known = {
        each.untyped_storage().data_ptr()
        for each in tree_leaves(
            [
                vars(own.buffers),
                own.job.parameters,
                own.job.buffers,
                own.job.update.state(),
                list(own.job.update._rates.values()),
            ]
        )
        if isinstance(each, torch.Tensor)
    }
    for func, args, kwargs, out in tape.calls:  # whatever else a step read would have come from the host
        assert all(
            each.untyped_storage().data_ptr() in known or not each.dim()
            for each in tree_leaves((args, kwargs))
            if isinstance(each, torch.Tensor)
        ), func
        known |= {each.untyped_storage().data_ptr() for each in tree_leaves(out) if isinstance(each, torch.Tensor)}


def test_a_loss_on_forces_runs_between_two_graphs(where):
    def forward(model, batch):
        batch.x = batch.x.detach().requires_grad_()
        energy = model(batch)
        return {"energy": energy, "force": (torch.autograd.grad(energy.sum(), batch.x, create_graph=True)[0], None)}

    def loss(out, batch):
        return graph_loss(out["energy"], batch) + F.mse_loss(out["force"][0][batch.z > 0], batch.force[batch.z > 0])

    model, data = Net(), alike(4, where)
    pair = captured(where, model, loss=loss, forward=forward, max_grad_norm=1.0)
    pair.train(data, tolerance(where))
    assert replays(pair) == 2 and "between" in pair.step.explain()
    for batch in alike(3, where):
        assert_close(pair.step.predict(batch), forward(pair.models[1].eval(), batch), atol=1e-5, rtol=0)


def test_a_budget_sampler_on_graph_batches(taped):
    data = GraphBatch.from_pyg(graphs(90))
    pair = captured("cpu", forward=lambda model, batch: model.head(batch.pool(model.nodes(batch), "max")))
    pair.train(list(DataLoader(data, batch_sampler=BudgetSampler(data, 80, shuffle=True), output="graph_batch"))[:-1])
    assert replays(pair) >= 2 and "between" in pair.step.explain()


def test_a_loss_that_reads_parameters_and_changes_its_terms(taped):
    def forward(model, batch):
        return model(batch), model.nodes(batch), model.first.weight

    def loss(out, batch):
        return graph_loss(out[0], batch) + (out[1].mean() if batch.x[0, 0] > 0 else out[2].sum())

    data = alike(8)
    for batch, sign in zip(data, [1, 1, 1, -1, -1, -1, 1, 1]):
        batch.x[0, 0] = sign
    pair = captured("cpu", loss=loss, forward=forward)
    pair.train(data)
    assert replays(pair) == 4


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
@pytest.mark.parametrize("cycles", [False, True])
def test_optimizers_and_schedulers(name, cycles, where, recwarn):
    options = {"momentum": 0.5} if name == "SGD" else {"eps": 0.1}
    pair = captured(where, optimizer=lambda model: getattr(torch.optim, name)(model.parameters(), 0.05, **options))
    kinds = torch.optim.lr_scheduler
    schedulers = [
        kinds.OneCycleLR(each, 0.05, 20) if cycles else kinds.ExponentialLR(each, 0.7) for each in pair.optimizers
    ]
    for batch in alike(6, where):
        pair.train([batch], tolerance(where))
        for each in schedulers:
            each.step()
    assert replays(pair) >= 2 and ("outside" in pair.step.explain()) == (cycles or name == "RMSprop")
    assert pair.optimizers[0].state_dict()["param_groups"] == pair.optimizers[1].state_dict()["param_groups"]
    assert not recwarn.list


def test_a_replay_follows_the_model_and_the_optimizer(where):
    pair, data = captured(where), alike(3, where)
    pair.train(data, tolerance(where))
    saved = copy.deepcopy((pair.models[0].state_dict(), pair.optimizers[0].state_dict()))
    for change in [
        lambda model, optimizer: model.eval(),
        lambda model, optimizer: model.train().first.requires_grad_(False),
        lambda model, optimizer: model.requires_grad_(True).load_state_dict(saved[0]),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(saved[1])),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
        lambda model, optimizer: setattr(model.first.bias, "data", model.first.bias.data * 2),
        lambda model, optimizer: model.head.insert(1, nn.Tanh()),
        lambda model, optimizer: model.atoms.register_forward_hook(lambda *given: given[2] * 2),
    ]:
        for each in zip(pair.models, pair.optimizers):
            change(*each)
        pair.train(data, tolerance(where))
        before = replays(pair)
        pair.train(data[:1], tolerance(where))
        assert replays(pair) == before + 1


def test_dropout_draws_anew_under_autocast(where):
    model = Net("GPS", lambda x, batch: F.dropout(x, 0.5) + torch.randn_like(x)).float().to(where)
    model.convs[0].attn.dropout = 0.5
    batch = alike(1, where)[0].apply(lambda each: each.float(), "x", "y")
    step = TrainStep(
        tdgraph.nn.fuse(model), graph_loss, torch.optim.SGD(model.parameters(), 0), "captured", autocast=torch.bfloat16
    )
    assert len({float(each) for each in [step(batch) for _ in range(5)]}) == 5
    assert "4 of them replays" in step.explain() and step.predict(batch).dtype is torch.bfloat16


def test_types_follow_batch_and_cells(taped):
    def graph(papers, words):
        data = HeteroData(y=torch.randn(1, 1).double(), cell=torch.randn(3, 3).double())
        data["paper"].x, data["word"].x = torch.randn(papers, 2).double(), torch.randn(words, 2).double()
        data["word", "in", "paper"].edge_index = random_edges(7 + papers, words, papers)
        return data

    def forward(model, batch):
        x = model["conv"](batch.x_dict, batch.edge_index_dict)["paper"]
        pooled = tdgraph.nn.global_add_pool(model["norm"](x), batch["paper"].x_batch)
        return pooled * batch.cell.view(-1, 3, 3).sum((1, 2))[:, None]

    model = nn.ModuleDict(
        {"conv": pyg.HeteroConv({("word", "in", "paper"): pyg.SAGEConv(-1, 1)}), "norm": nn.BatchNorm1d(1)}
    ).double()
    data = [Batch.from_data_list([graph(2 + at, 6 - at) for at in range(4)], follow_batch=["x"]) for _ in range(4)]
    step = TrainStep(tdgraph.nn.fuse(model), graph_loss, sgd(model), "captured", forward=forward)
    step(data[0])
    assert "lazy" in step.explain()
    pair = captured("cpu", model, forward=forward)
    pair.train(data)
    assert replays(pair) == 2


def test_compiled(where, monkeypatch):
    plain, seen = torch.compile, []

    def backend(graph, given):
        seen.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, given)

    monkeypatch.setattr(torch, "compile", lambda own, **options: plain(own, backend=backend, fullgraph=True, **options))
    pair, data = Pair(Net().to(where), "padded" if where == "cpu" else "captured", compile=True), alike(3, where)
    pair.train(data, tolerance(where))
    assert_close(pair.step.predict(data[0]), pair.models[1].eval()(data[0]), atol=1e-5, rtol=0)
    assert len(seen) == 2 and all("tdgraph.scatter_messages" in each for each in seen)


def test_eager_steps(tmp_path):
    pair = Pair(Net(), "auto")
    pair.train(batches(3, 4))
    assert "need a CUDA device" in pair.step.explain()
    with pytest.raises(ValueError, match="Expected more than 1 value"):
        Pair(Net(), "padded").step(batches(1)[0])
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        model = nn.parallel.DistributedDataParallel(Net("GINE"))
        expected, step = copy.deepcopy(model.module), TrainStep(model, graph_loss, sgd(model), "padded")
        assert_close(step(batch := batches(4)[0]), graph_loss(expected(batch), batch))
        assert "DistributedDataParallel" in step.explain()
    finally:
        torch.distributed.destroy_process_group()


def test_bad_arguments():
    model, batch = Net(), batches(3)[0]
    for arguments, options, error in [
        ((graph_loss, sgd(model), "fast"), {}, "mode is"),
        ((graph_loss, sgd(model), "captured"), {}, "need a CUDA device"),
        ((sgd(model), graph_loss), {}, "in that order"),
        ((graph_loss, sgd(model)), {"autocast": True}, "autocast"),
        ((lambda out, batch: out, sgd(model), "padded"), {}, r"one value, and gave the shape \[3, 1\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            TrainStep(model, *arguments, **options)(batch)
    with pytest.raises(RuntimeError, match="this is a Data"):
        TrainStep(model, graph_loss, sgd(model), "padded")(Data(x=torch.ones(2, WIDTH)))


def test_the_caller_s_autocast(where):
    """Its cache must not keep the cast of a weight out of the graph."""
    pair = captured(where, Net("GCN").float())
    for batch in alike(6, where):
        batch.apply(lambda each: each.float(), "x", "y")
        pair.models[1].load_state_dict(pair.models[0].state_dict())
        with torch.autocast(where, torch.bfloat16):
            assert_close(pair.step(batch), pair.plain(batch), atol=0.02, rtol=0.03)
    assert replays(pair) == 4


def test_derived_values_are_shared_within_one_capture_only(monkeypatch):
    index, calls = torch.arange(3), itertools.count()

    def fetch():
        return int(derived.derived_from(index, "count", (), lambda: torch.tensor(next(calls))))

    found = [fetch()]
    with monkeypatch.context() as patch:
        patch.setattr(derived, "_is_capturing", lambda value: True)
        for _ in range(2):
            with derived.one_capture():
                found += [fetch(), fetch()]
    assert [*found, fetch()] == [0, 1, 1, 2, 2, 3]
