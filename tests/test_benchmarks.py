"""The benchmarks compare results before they time them, so running them is a test. test_docs.py runs `--quick`."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data

from benchmarks import gpu, messages, pooling, timing
from benchmarks.__main__ import main
from benchmarks.data import Datasets, offsets
from benchmarks.memory import peak_bytes
from benchmarks.pipelines import measuring
from benchmarks.plot import plot
from benchmarks.timing import Once, Settings, Skipped, Table, assert_same, seconds, within
from tdgraph import ops
from tdgraph.kernels import memory


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gpu_section(device, tmp_path):
    arguments = Datasets(None, quick=True), Settings(True, tmp_path, patience=100), device, torch.get_num_threads()
    tables = [gpu.measure(part, *arguments) for part in gpu.PARTS]
    assert [len(table.rows) for table in tables] == [7, 32, 8, 2, 4, 18]
    assert not any("skipped" in str(table) for table in tables)
    plot(tables, tmp_path / "results.png")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("change", [{"x": torch.tensor([1.0, 2.0001])}, {"name": "b"}, {"y": 1}])
def test_a_wrong_result_is_not_timed(change):
    graph = Data(x=torch.tensor([1.0, 2.0]), name="a")
    assert_same(graph.clone(), graph)
    with pytest.raises(AssertionError):
        assert_same(graph.clone().update(change), graph)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_a_slow_contender_is_measured_once_and_compiling_does_not_count(clock, tmp_path):
    costs = {"slow": [8, 8], "middling": [4, 4, 4], "compiled": [100, *[1] * 5]}

    def call(name):
        clock.now += costs[name].pop(0)

    measured = Settings(False, tmp_path, limit=10).compare({name: lambda name=name: call(name) for name in costs}, 5)
    assert not any(costs.values())
    row = {name: 1000 * each / 2 for name, each in measured.items()}
    row["gain"] = timing.times(row["slow"] / row["compiled"])
    assert str(Table("").add(row)).endswith("| 4,000 (once) | 2,000 | 500 | 8.00× (once) |\n")


def test_a_turn_does_not_flood_the_queue_of_a_gpu(clock, monkeypatch):
    queue = []

    def launch():
        clock.now += 1e-5
        queue.append(0.02)

    def synchronize():
        clock.now += sum(queue)
        queue.clear()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert seconds(launch, least=0.05) == pytest.approx(0.02, rel=0.01)
    assert clock.now < 0.1


def pooled(costs, clock, monkeypatch, folder, scale=1):
    """A table of contenders that take `costs` seconds on the whole input, and the most rows that each has seen."""
    lengths, seen, real = torch.tensor([5] * 64 + [12_800]), {}, pooling.contenders

    def contenders(name, ptr):
        def way(peer, x):
            if x.dtype == torch.float32:
                clock.now += costs[peer] * len(x) / int(lengths.sum())
                seen[peer] = max(seen.get(peer, 0), len(x))
            return real(name, ptr)["PyG", 0](x) * (scale if peer == "tdgraph" else 1)

        return {(peer, 0): lambda x, peer=peer: way(peer, x) for peer in costs}

    monkeypatch.setattr(pooling, "contenders", contenders)
    monkeypatch.setattr(timing, "seconds", lambda function, least=0: seconds(function))
    return pooling.tabulate("", {"skewed": (lengths, 2)}, Settings(False, folder, limit=1)), seen


@pytest.mark.parametrize(
    ("costs", "shown", "note"),
    [
        (
            {"tdgraph": 0.1, "PyG": 0.2, "torch": 64},
            "100,000 | 200,000 | skipped: over 1,000,000 | 0 | 2.00× |",
            "2.00×",
        ),
        ({"tdgraph": 0.1, "PyG": 2, "torch": 4}, "2,000,000 (once) | skipped: over 500,000", "mean: at least 5.00×"),
        ({"tdgraph": 64, "PyG": 0.2, "torch": 0.2}, "| none |", "no mean"),
    ],
)
def test_a_probe_keeps_a_slow_contender_from_the_whole_input(costs, shown, note, clock, monkeypatch, tmp_path):
    table, seen = pooled(costs, clock, monkeypatch, tmp_path)
    assert shown in str(table) and note in table.note
    assert bool(table.gains) == (costs["tdgraph"] < 3)
    for peer, cost in costs.items():
        assert isinstance(table.rows[0][peer], Skipped) == (seen[peer] < 13_120) == (cost > 3)
        assert isinstance(table.rows[0][peer], Once) == (cost == 2)


def test_wrong_pooling_is_not_timed(clock, monkeypatch, tmp_path):
    with pytest.raises(AssertionError, match="tdgraph"):
        pooled({"tdgraph": 0.1, "PyG": 0.2}, clock, monkeypatch, tmp_path, scale=1.001)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "softmax"])
def test_the_reference_is_pyg_s_on_long_segments_too(name):
    lengths = torch.tensor([pooling.LONG, 3, 1, pooling.LONG + 1, pooling.LONG, 2])
    x = torch.randn(int(lengths.sum()), 2, dtype=torch.float64)
    expected = pooling.contenders(name, offsets(lengths))["PyG", 0](x)
    torch.testing.assert_close(pooling.reference(name, x, lengths), expected)


@pytest.mark.parametrize("wrong", [lambda x: x * 1.01, lambda x: x + (x - x.detach())], ids=["value", "gradient"])
def test_wrong_messages_are_not_timed(wrong, tmp_path):
    ways = lambda index, x: x * 1, lambda index, x: wrong(x)
    with pytest.raises(AssertionError, match="sum"):
        messages.measure("sum", [(3, 2)], *ways, torch.zeros(2, 1), Settings(True, tmp_path))


@pytest.mark.parametrize("size", [1024, memory.HUGE], ids=["from torch", "from NumPy"])
def test_the_peak_is_of_new_tensors_that_live_together(size):
    kept = []

    def make():
        return memory.empty((size,), torch.uint8)

    def work():
        kept.clear()
        for _ in range(3):
            make()
        views = make()[:1], memory.zeros((size,), torch.uint8)[:1]
        torch.empty(100, dtype=torch.uint8)
        del views
        kept.append(make())

    assert [peak_bytes(work), peak_bytes(work), peak_bytes(lambda: None)] == [2 * size + 100, 2 * size + 100, 0]


def test_rows_are_printed_as_they_come(capsys):
    table = Table("Title").add({"a": 1.0, "b": "x"})
    assert capsys.readouterr().out == f"\n{table}" == "\n### Title\n\n| a | b |\n| --- | --- |\n| 1.00 | x |\n"
    table.add({"a": 2.0, "b": "y"})
    assert capsys.readouterr().out == "| 2.00 | y |\n"


def part(ending):
    table = Table("Part", {"first": 2.0}).add({"row": 1})
    if ending == "hangs":
        threading.Event().wait()
    assert ending != "fails"
    return table.add({"row": 2})


def test_a_part_ends_with_its_budget_and_keeps_its_rows():
    whole = within(60, "gpu.part", part, "returns", start_method="fork")
    assert (whole.rows, whole.gains, whole.note) == ([{"row": 1}, {"row": 2}], {"first": 2.0}, "")
    cut = within(1.5, "gpu.part", part, "hangs", start_method="fork")
    assert (cut.rows, cut.gains) == ([{"row": 1}], {}) and "stopped after 1.5 s" in str(cut)
    with pytest.raises(RuntimeError, match="part failed"):
        within(60, "gpu.part", part, "fails", start_method="fork")


def test_the_gpu_section_has_six_minutes_and_its_parts_run_alone(monkeypatch, tmp_path):
    budgets = {}
    monkeypatch.setattr(gpu, "within", lambda budget, title, *_: budgets.update({title: budget}) or Table(title))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)
    options = ["--out", str(tmp_path), "--threads", str(torch.get_num_threads())]
    main(["gpu.loading", "--patience", "2", *options])
    assert budgets == {"gpu.loading": 2 * gpu.PARTS["loading"][1]}
    main(["gpu", *options])
    assert len(budgets) == 6 and sum(budgets.values()) <= 340 and budgets["gpu.headline"] <= 170


def test_changed_lines_leave_out_the_signature():
    def before(x):
        x += 1
        x += 2
        return x

    def after(x):
        x *= 3
        return x

    assert measuring.lines_changed(before, after) == "+1 −2"


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_pipeline_with_other_losses_is_not_timed(factor):
    def side(factor):
        return lambda graphs, augment: (graphs, lambda batch: torch.tensor(batch * factor))

    pipeline = SimpleNamespace(NAME="wrong", with_pyg=side(1), with_tdgraph=side(factor))
    with pytest.raises(AssertionError, match="wrong"):
        measuring.disagreement(pipeline, [1.0, 2.0])


def test_kernels_are_timed_only_within_the_block(monkeypatch):
    monkeypatch.setenv("TDGRAPH_BACKEND", "numba")

    def pool():
        return ops.segment_reduce(torch.ones(3, 2), torch.tensor([0, 3]), "sum")

    expected = pool()
    with measuring.kernel_calls() as calls:
        assert pool().equal(expected) and calls
    calls.clear()
    assert pool().equal(expected) and not calls
