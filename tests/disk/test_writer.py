"""Streaming gives what packing at once would, and nothing that goes wrong loses data."""

import itertools
import json
import os
import random
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from tdgraph import DatasetWriter, Field, GraphBatch, collate
from tests.disk.test_save import contents
from tests.graphs import (
    KINDS,
    WRITES,
    A,
    B,
    E,
    InMemory,
    L,
    Pair,
    assert_holds,
    assert_same,
    citation,
    molecule,
    molecules,
    sample,
)

resource = pytest.importorskip("resource")


def write(folder, *sources, **options):
    with DatasetWriter(folder, progress=False, **options) as writer:
        for source in sources:
            writer.add(source)
    return GraphBatch.load(folder)


def uneven(number):
    """Types come and go, guesses fit by chance, and a type widens."""
    graph = citation(number)
    papers = graph["paper"].num_nodes
    graph["paper"].maybe = torch.rand(papers if number < 4 else 7)
    graph["paper"].once = torch.rand(1 if number < 6 else papers)
    graph.y = graph.y if number < 5 else graph.y / 2
    if number < 3 or random.random() < 0.4:
        del graph["author"], graph[WRITES]
    else:
        graph["author"].title = f"title {number}"
    return graph


@pytest.mark.filterwarnings("ignore:.*data_class=")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*KINDS, uneven])
def test_any_division_gives_the_same(kind, seed, tmp_path):
    random.seed(seed)
    graphs, start = sample(kind, 12), 0
    while start < len(graphs):
        with DatasetWriter(tmp_path, append=True, progress=False) as writer:
            for _ in range(3):
                piece = graphs[start : start + random.randint(0, 3)]
                writer.add(piece[0] if len(piece) == 1 else random.choice([list, iter, collate])(piece))
                start += len(piece)
                assert len(writer) == start
    loaded, whole = GraphBatch.load(tmp_path, type(graphs[0])), collate(graphs)
    assert_same(loaded.to_pyg(), whole.to_pyg())
    for got, expected in zip(loaded.to_data_list(), whole.to_data_list(), strict=True):
        assert_same(got, expected)
    meta = json.loads((tmp_path / "meta.json").read_text())
    assert {path.stem for path in tmp_path.glob("*.memmap")} == {name for name in meta if name.startswith("tdgraph-")}


def test_every_source(tmp_path):
    graphs = molecules(6)
    sources = InMemory(graphs)[[3, 1]], InMemory(graphs, lambda graph: graph), Batch.from_data_list(graphs)
    loaded = write(tmp_path, *sources, graphs[2].to_dict(), [collate(graphs[:2]), graphs[5]])
    assert_holds(loaded, [graphs[3], graphs[1], *graphs, *graphs, graphs[2], *graphs[:2], graphs[5]])
    assert_holds(write(tmp_path, loaded[:2], append=True)[-2:], [graphs[3], graphs[1]])


def test_nothing_and_careless_shapes(tmp_path):
    assert len(write(tmp_path)) == 0
    loaded = write(
        tmp_path, L(edge_attr=torch.zeros(0)), B(edge_attr=torch.ones(2, 3)), E(edge_attr=torch.zeros(0)), append=True
    )
    assert loaded.edge_attr.shape == (2, 3) and loaded.ptr.tolist() == [0, 1, 4, 4]


def test_a_graph_that_is_changed_after_add(tmp_path):
    graph = A()
    with DatasetWriter(tmp_path) as writer:
        for _ in range(3):
            writer.add(graph)
            graph.x += 10
    assert GraphBatch.load(tmp_path).x.view(-1).tolist() == [1, 2, 11, 12, 21, 22]


def test_a_generator_that_fills_one_graph_again(tmp_path):
    def refilled():
        graph = A()
        for number in range(4):
            graph.y, graph.x[:] = number, number
            yield graph

    for graphs in (write(tmp_path, refilled()), GraphBatch.from_pyg(refilled())):
        assert graphs.y.tolist() == graphs.x[::2, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("numbers", list(itertools.permutations([0, 1700000001, 1700000001.25])))
def test_python_numbers_stay_exact(numbers, tmp_path):
    for number in numbers:
        loaded = write(tmp_path, A(time=number), append=True)
    for graphs in (loaded, torch.cat([collate([A(time=number)]) for number in numbers])):
        assert [repr(graph.time) for graph in graphs.to_data_list()] == list(map(repr, numbers))


@pytest.mark.parametrize("order", [1, -1])
def test_a_common_type_that_would_round_is_refused(order, tmp_path):
    first, second = [A(y=torch.tensor([2**24 + 1])), A(y=torch.ones(1))][::order]
    write(tmp_path, first)
    with pytest.raises(ValueError, match="'y' has the type .* from graph 1 on.* would round"):
        write(tmp_path, second, append=True)
    assert_holds(GraphBatch.load(tmp_path), [first])


def test_a_declaration_must_fit_the_earlier_graphs(tmp_path):
    graph, index = B(parent=torch.tensor([-1, 0, 7])), {"parent": Field("node", points_to="node")}
    good = B(parent=torch.tensor([-1, 0, 1]))
    write(tmp_path, graph)
    with pytest.raises(ValueError, match="'parent' is declared for graph 1 in another way"):
        write(tmp_path, good, fields=index, append=True)
    with pytest.raises(ValueError, match="'parent' of graph 0 holds 7"):
        torch.cat([collate([graph]), collate([good], index)])
    write(tmp_path, graph, fields={"parent": Field("node")}, append=True)
    with pytest.raises(ValueError, match="'parent' has different roles"):
        write(tmp_path, good, fields=index, append=True)


def test_an_appended_subclass_is_remembered(tmp_path):
    write(tmp_path, A())
    with pytest.warns(UserWarning, match="data_class=Pair"):
        write(tmp_path, Pair(**A().to_dict()), append=True)


def test_a_writer_that_is_never_closed_warns(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        DatasetWriter(tmp_path).add(A())


def test_a_data_set_without_its_manifest_is_not_swept_away(tmp_path):
    write(tmp_path, A())
    (tmp_path / "meta.json").unlink()
    before = contents(tmp_path)
    for attempt in (collate([B()]).save, lambda folder: DatasetWriter(folder, append=True)):
        with pytest.raises(FileNotFoundError, match="meta.json is missing"):
            attempt(tmp_path)
        assert contents(tmp_path) == before
    assert_holds(write(tmp_path, B(), overwrite=True), [B()])


def test_declarations_hold_for_appended_graphs(tmp_path):
    write(tmp_path, A(class_index=4), fields={"class_index": Field("graph")})
    assert write(tmp_path, B(class_index=4), append=True).class_index.tolist() == [4, 4]
    with pytest.raises(ValueError, match="fields= names 'clas_index'"):
        write(tmp_path, A(class_index=4), fields={"clas_index": Field("graph")}, append=True)
    late = write(tmp_path / "late", sample(uneven), fields={("author", "age"): Field("node")})
    assert len(late) == 9


def test_progress_bar(tmp_path, capsys):
    with DatasetWriter(tmp_path) as writer:
        writer.add(InMemory(molecules(7)))
    assert "7/7" in capsys.readouterr().err


class Growing(torch.utils.data.Dataset):
    """Small graphs, then 200 of 256 KiB."""

    def __init__(self, wrap):
        self.wrap = wrap

    def __len__(self):
        return 300

    def __getitem__(self, at):
        return Data(v=self.wrap(np.ones(1 if at < 100 else 1 << 15)), num_nodes=1)


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, lambda array: {"nested": [array]}])
def test_memory_is_bounded(wrap, tmp_path, monkeypatch):
    monkeypatch.setattr("tdgraph.datasets.writer.PIECE_BYTES", 1 << 20)
    tracemalloc.start()  # it sees NumPy's memory
    try:
        write(tmp_path, Growing(wrap))
        assert tracemalloc.get_traced_memory()[1] < 200 * (1 << 18) / 4
    finally:
        tracemalloc.stop()


BAD = {
    "'y' is missing in graph 1[01]": lambda graph: graph.pop("y"),
    r"'x' of graph 11 has .*5\]": lambda graph: graph.update({"x": torch.ones(3, 5)}),
    "'edge_index' of graph 11 holds 9": lambda graph: graph.update({"edge_index": torch.tensor([[0], [9]])}),
    "'name' of graph 11 holds a object": lambda graph: graph.update({"name": object()}),
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("good", [1, 2])
def test_a_failed_add_adds_nothing(message, good, tmp_path):
    graphs, bad = molecules(11), molecule(nodes=3)
    BAD[message](bad)
    with DatasetWriter(tmp_path) as writer:
        writer.add(graphs[:-good])
        before = contents(tmp_path)
        with pytest.raises((ValueError, TypeError), match=message):
            writer.add([collate(graphs[-good:]), bad])
        assert contents(tmp_path) == before  # on a full disk, the manifest needs that space
        writer.add(graphs[:2])
    assert_holds(GraphBatch.load(tmp_path), graphs[:-good] + graphs[:2])


def test_nothing_is_replaced_unless_asked(tmp_path):
    first = write(tmp_path / "set", [A(), B()])
    for attempt in (collate([L()]).save, collate([L()]).memmap, DatasetWriter):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            attempt(tmp_path / "set")
    first[1:].save(tmp_path / "set", overwrite=True)
    assert_holds(GraphBatch.load(tmp_path / "set"), [B()])
    assert_holds(first, [A(), B()])
    for name in ("notes.txt", "meta.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises((FileExistsError, ValueError), match=str(tmp_path)):
            first.save(tmp_path, overwrite=True)
        assert (tmp_path / name).read_text() == "{}"


def test_one_writer_at_a_time(tmp_path):
    with DatasetWriter(tmp_path) as writer:
        writer.add(A())
        with pytest.raises(RuntimeError, match="Another writer"):
            DatasetWriter(tmp_path)
    with pytest.raises(RuntimeError, match="closed"):
        writer.add(A())
    assert_holds(GraphBatch.load(tmp_path), [A()])


def in_a_child(function):
    if not (child := os.fork()):
        try:
            function()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1]


@pytest.mark.parametrize("mode", ["new", "append", "overwrite"])
def test_a_writer_killed_at_any_step(mode, tmp_path):
    old, new = [A(name="a"), B(name="b")] * (mode != "new"), [B(name="c"), L(name="d")]
    options, seen = {} if mode == "new" else {mode: True}, set()
    for step in range(100):
        folder, calls = tmp_path / str(step), iter(range(step))
        if old:
            write(folder, old)

        def doomed(folder=folder, calls=calls):
            def dying(real):
                return lambda *args: real(*args) if next(calls, None) is not None else os.kill(os.getpid(), 9)

            for name in ("fsync", "replace", "unlink"):
                setattr(os, name, dying(getattr(os, name)))
            write(folder, new, **options)

        status = in_a_child(doomed)
        held = GraphBatch.load(folder).to_data_list() if (folder / "meta.json").exists() else []
        done = [graph.name for graph in held] != [graph.name for graph in old]
        seen.add(done)
        expected = old * (mode == "append") + new if done else old
        assert_holds(write(folder, [A(name="e")], append=True), [*expected, A(name="e")])
        assert len(list(folder.glob("*.memmap"))) == 7
        if not status:
            break
    assert seen == {False, True} and not status


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_full_disk(mode, tmp_path):
    write(tmp_path, molecules())
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        for limit, graphs in ((20_000, [molecule(nodes=5000)]), (2000, [molecule()])):  # values, then the manifest
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            with pytest.raises(OSError, match=f"too large: .*{tmp_path.name}"):
                write(tmp_path, graphs, **{mode: True})
            assert contents(tmp_path) == before
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_truncated_or_missing_file_is_named(tmp_path):
    write(tmp_path, molecules())
    for path in [*tmp_path.glob("*.memmap"), tmp_path / "meta.json"]:
        whole = path.read_bytes()
        for damage in (lambda: path.write_bytes(whole[:-1]), lambda: path.write_bytes(b""), path.unlink):  # noqa: B023
            damage()
            with pytest.raises((ValueError, FileNotFoundError), match=path.name):
                GraphBatch.load(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize(("at", "change"), [(0, 1), (1, 1), (1, -5), (2, 1), (2, -1), (1, 1 << 40)])
def test_wrong_offsets_are_named(at, change, tmp_path):
    write(tmp_path, [A(name="a"), B(name="b")])
    meta = json.loads((tmp_path / "meta.json").read_text())
    names = [name for name, entry in meta.items() if name.startswith("tdgraph-") and "crc32" in entry]
    assert len(names) == 4
    for name in names:
        offsets = np.memmap(tmp_path / f"{name}.memmap", np.int64)
        offsets[at] += change
        with pytest.raises(ValueError, match=f"{name}.memmap is damaged"):
            GraphBatch.load(tmp_path)
        offsets[at] -= change


def places(value):
    for name, entry in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, name
        if isinstance(entry, (dict, list)):
            yield from places(entry)


@pytest.mark.filterwarnings("ignore:.*data_class=")
def test_a_damaged_manifest_never_gives_other_graphs(tmp_path):
    graphs, path, refused = [A(name="a"), B(name="b")], tmp_path / "meta.json", 0
    write(tmp_path, graphs)
    meta = json.loads(path.read_text())
    for holder, name in list(places(meta)):
        right = holder[name]
        for wrong in (None, -1, 1, 7, "../x", [], {}):
            holder[name] = wrong
            path.write_text(json.dumps(meta))
            try:
                loaded = GraphBatch.load(tmp_path)
            except ValueError as error:
                refused += 1
                assert str(tmp_path) in str(error)
            else:
                assert_holds(loaded, graphs)
        holder[name] = right
    assert refused > 500


def test_a_newer_format(tmp_path):
    write(tmp_path, [A()])
    path = tmp_path / "meta.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    before = contents(tmp_path)
    for attempt in (GraphBatch.load, lambda folder: DatasetWriter(folder, append=True)):
        with pytest.raises(ValueError, match="meta.json has format version 2"):
            attempt(tmp_path)
    assert contents(tmp_path) == before
