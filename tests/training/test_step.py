"""`TrainStep` against the plain PyG loop. Without a GPU, a tape of operations stands in for a CUDA graph."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data, HeteroData

import tdgraph
from tdgraph import BudgetSampler, DataLoader, GraphBatch, TrainStep
from tdgraph.ops import derived
from tdgraph.packed.keys import EDGE, GRAPH, NODE
from tdgraph.training import program
from tdgraph.training.buffers import Buffers
from tdgraph.training.layout import Layout
from tests.graphs import random_edges
from tests.training.models import LAYERS, WIDTH, Net, Pair, Tape, TapeRecorder, batches, graph_loss, graphs, sgd


@pytest.fixture
def taped(monkeypatch):
    monkeypatch.setattr("tdgraph.training.step.Recorder", TapeRecorder)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """The device of a captured step."""
    if request.param == "cpu":
        request.getfixturevalue("taped")
    return request.param


def captured(where, model=None, **options):
    return Pair((model or Net()).to(where), "captured", **options)


def alike(count, where="cpu"):
    """Batches of the same size, with other values and edges."""
    first, result = graphs(6), []
    for _ in range(count):
        own = [each.clone() for each in random.sample(first, 6)]
        for each in own:
            each.x, each.edge_index = torch.randn_like(each.x), random_edges(each.num_edges, each.num_nodes)
        result.append(Batch.from_data_list(own).to(where))
    return result


def replays(pair):
    return sum(each.replays for each in pair.step._programs.values())


def tolerance(where):
    return 1e-8 if where == "cpu" else 1e-5  # a GPU reads the learning rate in float32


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


def test_python_state_is_noticed(where, monkeypatch):
    monkeypatch.setattr(program, "AUDIT_EVERY", 4)
    weight, data = [1.0], alike(4, where)
    pair = captured(where, loss=lambda out, batch: weight[0] * graph_loss(out, batch))
    pair.train(data, tolerance(where))
    weight[0] = 0.5
    with pytest.warns(UserWarning, match="Python state"):
        pair.train(data, tolerance(where))
    weight[0] = 0.1
    pair.step.reset()
    pair.train(data, tolerance(where))


def test_dropout_draws_anew_under_autocast(where):
    model = Net("GPS", lambda x, batch: F.dropout(x, 0.5) + torch.randn_like(x)).float().to(where)
    model.convs[0].attn.dropout = 0.5
    batch = alike(1, where)[0].apply(lambda each: each.float(), "x", "y")
    step = TrainStep(
        tdgraph.nn.fuse(model), graph_loss, torch.optim.SGD(model.parameters(), 0), "captured", autocast=torch.bfloat16
    )
    assert len({float(each) for each in [step(batch) for _ in range(5)]}) == 5
    assert "4 of them replays" in step.explain() and step.predict(batch).dtype is torch.bfloat16


@pytest.mark.parametrize(
    "twist",
    [
        lambda x, batch: x * x.mean(0),
        lambda x, batch: x / (1 + x.amax(0)),
        lambda x, batch: x * batch.x.max(),
        lambda x, batch: x / batch.num_nodes,
        lambda x, batch: F.dropout(x.softmax(0), 0.5),
        lambda x, batch: x + x[torch.randperm(len(x))],
        lambda x, batch: x * len(batch.name),
    ],
)
def test_a_model_that_sees_the_padding(twist, taped):
    pair, data = Pair(Net(twist=twist), "padded"), batches(6, 6)
    with pytest.raises(RuntimeError, match="sees the padding"):
        pair.step(data[0])
    assert_close(*(each.state_dict() for each in pair.models))
    pair = Pair(pair.models[0], "auto")
    with pytest.warns(UserWarning, match="sees the padding") as caught:
        for batch in data:
            torch.manual_seed(0)
            loss = pair.step(batch)
            torch.manual_seed(0)
            assert_close(loss, pair.plain(batch))
    assert len(caught) == 1 and "Training is eager" in pair.step.explain()


@pytest.mark.parametrize(
    ("kind", "twist", "message"),
    [
        ("GCN", None, r"in PyG's GCNConv. Call tdgraph.nn.fuse"),
        ("GIN", lambda x, batch: pyg.global_max_pool(x, batch.batch)[batch.batch], "Use tdgraph.nn.global_max_pool"),
        ("GIN", lambda x, batch: x * int(batch.z[0] + 1), r"waits for the device, in <lambda> \(test_step.py"),
        (
            "GIN",
            lambda x, batch: pyg.SoftmaxAggregation()(x, batch.batch)[batch.batch],
            "SoftmaxAggregation. Give it dim_size",
        ),
        ("GIN", lambda x, batch: x * random.random(), "Python's or NumPy's generator"),
    ],
)
def test_a_model_that_cannot_be_captured(kind, twist, message, where):
    data = alike(2, where)
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{message}"):
        captured(where, Net(kind, twist), fuse=False).step(data[0])
    assert Pair(Net(kind, twist).to(where), "padded", fuse=False).step(data[0]).isfinite()


def test_padding_that_is_not_finite_reaches_no_gradient():
    class Distances(Net):
        def nodes(self, batch):
            source, target = batch.edge_index
            near = 1 / (batch.x[source] - batch.x[target] + (source == target)[:, None]).norm(dim=1, keepdim=True)
            filters = self.first(near.expand(-1, 3)).tanh().square().sqrt()
            return checkpoint(self.convs[0], self.atoms(batch.z), batch.edge_index, filters, use_reentrant=False)

    Pair(Distances("GINE"), "padded").train(batches(6, 6))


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


def test_sizes_waste_little_and_cut_nothing():
    layout, sizes, waste = Layout(batches(3)[0]), [], []
    for _ in range(600):
        nodes = int((25 * torch.exp(0.45 * torch.randn(128))).sum())
        counts = {GRAPH: 128, NODE: nodes, EDGE: int(nodes * random.uniform(2.12, 2.18))}
        size = layout.choose(counts, sizes)
        sizes += [size] * (size not in sizes)
        assert all(size[key] > counts[key] for key in counts) and len(set(size.values())) == 3
        waste.append(1 - nodes / size[NODE])
    assert len(sizes) <= 6 and sum(waste) / len(waste) < 0.12
    pair = Pair(Net("GCN"), "padded")
    pair.train(batches(*(int(2 * 1.6**at) for at in range(10))))
    assert "larger than all sizes" in pair.step.explain()


def test_padding_edges_form_no_hub():
    batch = batches(40)[0]
    layout = Layout(batch)
    counts = layout.measure(batch)
    buffers = Buffers(layout, layout.choose(counts, []), torch.device("cpu"))
    buffers.fill(batch, counts)
    spare = buffers.padded(False)[0].edge_index[:, batch.num_edges :]
    assert spare.min() == batch.num_nodes and spare[1].bincount().max() <= 3 and (spare[0] != spare[1]).all()
    assert not layout.fits(counts, buffers.size | {NODE: batch.num_nodes + 1})


def test_compiled(where, monkeypatch):
    plain, calls = torch.compile, itertools.count()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: plain(
            function, backend=lambda graph, _: (next(calls), graph)[1], fullgraph=True, **options
        ),
    )
    Pair(Net().to(where), "padded" if where == "cpu" else "captured", compile=True).train(
        alike(3, where), tolerance(where)
    )
    assert next(calls) == 1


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


def test_a_parameter_beside_a_division_by_distances():
    class Bessel(Net):
        def nodes(self, batch):
            source, target = batch.edge_index
            radius = (batch.x[source] - batch.x[target] + (source == target)[:, None]).norm(dim=1, keepdim=True)
            x = self.atoms(batch.z)
            return x.index_add(0, target, x[source] * (self.frequencies * radius).sin() / radius)

    model = Bessel()
    model.frequencies = nn.Parameter(torch.rand(WIDTH).double())
    Pair(model, "padded").train(batches(6, 6, 5))


def test_a_leak_behind_weights_of_zero():
    def forward(model, batch):
        x = model.nodes(batch)
        return model.head[1](model.pool(x + model.gate * x.mean(0), batch.batch))

    model = Net()
    model.gate = nn.Parameter(torch.zeros(()).double())
    nn.init.zeros_(model.head[1].weight)
    with pytest.raises(RuntimeError, match="sees the padding"):
        Pair(model, "padded", forward=forward).step(batches(6)[0])
    assert not model.gate and not model.head[1].weight.any()


def test_a_count_of_graphs_from_the_batch_vector():
    def forward(model, batch):
        return model.head(pyg.global_add_pool(model.nodes(batch), batch.batch, int(batch.batch[-1]) + 1)) + batch.y

    pair = Pair(Net(), "padded", forward=forward)
    pair.train([first := batches(20)[0], Batch.from_data_list(first[:19])])
    assert len(pair.step._sizes.popitem()[1]) == 1


def test_a_loss_that_reads_what_the_model_stored(taped):
    def forward(model, batch):
        stored[:] = [model.first.weight.square().sum()]
        return model.nodes(batch)

    stored, model = [], Net()
    step = TrainStep(model, lambda out, batch: out.mean() + stored[0], sgd(model), "captured", forward=forward)
    with pytest.raises(RuntimeError, match="Return it as an output"):
        step(batches(6)[0])
