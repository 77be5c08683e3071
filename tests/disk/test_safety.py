"""Writing is safe whoever calls and whatever else uses the files, and never changes a value."""

import dataclasses
import errno
import os
import pickle
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data, HeteroData

from tdgraph import DataLoader, DatasetWriter, Field, GraphBatch, collate
from tdgraph.disk import files
from tests.disk.test_save import contents
from tests.disk.test_writer import in_a_child, write
from tests.graphs import A, B, L, assert_holds, molecules

BIG = 2**24 + 1


def test_threads_share_a_writer(tmp_path):
    graphs = molecules(210)
    write(tmp_path, graphs[:10])
    with DatasetWriter(tmp_path, append=True) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.add, graphs[10:]))
    loaded = GraphBatch.load(tmp_path)
    assert_holds(loaded[loaded.y.argsort()], graphs)


def test_uses_of_a_writer_that_cannot_be_safe(tmp_path):
    def refused():
        with pytest.raises(RuntimeError, match="process that made it"):
            writer.add(B())
        writer.__exit__(SystemExit)
        os._exit(7)

    with DatasetWriter(tmp_path) as writer:
        writer.add(A())
        for inner in (lambda: writer.add(B()), writer.close):
            with pytest.raises(RuntimeError, match="in the middle of add"):
                writer.add(inner() or L() for _ in range(1))
        with pytest.raises(TypeError, match="process that made it"):
            pickle.dumps(writer)
        assert os.waitstatus_to_exitcode(in_a_child(refused)) == 7
    assert_holds(GraphBatch.load(tmp_path), [A()])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_linked_copies_keep_their_own_graphs(link, tmp_path):
    old, new, original, copy = molecules(5), molecules(40), tmp_path / "original", tmp_path / "copy"
    write(original, old)
    shutil.copytree(original, copy, copy_function=link)
    with DatasetWriter(copy, append=True) as first, DatasetWriter(original, append=True) as second:
        before = contents(original)
        first.add(new[:3])
        assert contents(original) == before
        second.add(new[3:])
    assert_holds(GraphBatch.load(copy), old + new[:3])
    assert_holds(GraphBatch.load(original), old + new[3:])


def test_a_linked_copy_that_was_made_during_a_write(tmp_path):
    old, new, original, copy = molecules(5), molecules(40), tmp_path / "original", tmp_path / "copy"
    write(original, old)
    with DatasetWriter(original, append=True) as writer:
        writer.add(new)
        shutil.copytree(original, copy, copy_function=os.link)
    reader = GraphBatch.load(original)
    assert_holds(write(copy, new[:1], append=True), old + new[:1])
    assert_holds(reader, old + new)


class Refilled(torch.utils.data.Dataset):
    def __init__(self, wrap):
        self.buffer, self.wrap = np.zeros(1), wrap

    def __len__(self):
        return 3

    def __getitem__(self, at):
        self.buffer[:] = at
        return self.wrap(self.buffer)


def typed(buffer):
    graph = HeteroData()
    graph["atom"].num_nodes, graph.v = 1, buffer
    return graph


@pytest.mark.parametrize(
    "wrap",
    [
        lambda buffer: Data(v=buffer, num_nodes=1),
        lambda buffer: Data(v={"deep": [(buffer,)]}, num_nodes=1),
        lambda buffer: {"v": [torch.from_numpy(buffer)], "num_nodes": 1},
        lambda buffer: SimpleNamespace(to_dict=lambda: {"v": buffer, "num_nodes": 1}),
        lambda buffer: GraphBatch.from_packed([0, 1], graphs={"v": torch.from_numpy(buffer)}),
        lambda buffer: GraphBatch.from_packed([0, 1], graphs={"v": [buffer]}),
        typed,
    ],
)
def test_a_source_that_fills_one_buffer_again(wrap, tmp_path):
    def innermost(value):
        while isinstance(value, (dict, list, tuple)):
            value = value["deep" if isinstance(value, dict) else 0]
        return value.item()

    dataset = Refilled(wrap)
    for pack in (GraphBatch.from_pyg, collate, lambda source: write(tmp_path, source, overwrite=True)):
        for source in (dataset, map(dataset.__getitem__, range(3))):
            assert [innermost(graph.v) for graph in pack(source).to_data_list()] == [0, 1, 2]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    inner: object


class Plain:
    def __init__(self, inner):
        self.inner, self.itself, self.lock = inner, self, threading.Lock()


@pytest.mark.parametrize("kind", [SimpleNamespace, Record, Plain])
def test_a_buffer_within_an_object(kind):
    graphs = GraphBatch.from_pyg(Refilled(lambda buffer: Data(v=kind(inner=[kind(inner=buffer)]), num_nodes=1)))
    assert [graph.v.inner[0].inner.item() for graph in graphs.to_data_list()] == [0, 1, 2]


def test_objects_that_are_not_copied():
    for value in (threading.Lock(), Plain({"word": 1}), torch.nn.Linear(1, 1), Record({threading.Lock()}), np):
        graphs = GraphBatch.from_pyg(Data(v=value, num_nodes=1) for _ in range(2))
        assert all(graph.v is value for graph in graphs.to_data_list())


@pytest.mark.parametrize(
    ("whole", "other"),
    [
        (torch.tensor([BIG]), torch.ones(1)),
        (torch.tensor(BIG), torch.tensor(0.5)),
        (torch.tensor([2049], dtype=torch.int16), torch.ones(1, dtype=torch.half)),
        (torch.tensor([2**63 - 1]), torch.ones(1, dtype=torch.float64)),
        (torch.tensor([BIG]), torch.ones(1, dtype=torch.complex64)),
    ],
)
def test_no_join_rounds_a_value(whole, other, tmp_path):
    graphs = [A(y=other), A(y=whole)]
    for join in (
        lambda: write(tmp_path, graphs),
        lambda: collate(graphs, {"y": Field("graph")}),
        lambda: torch.cat([collate([graph]) for graph in graphs]),
        lambda: collate(graphs[:1] * 2).__setitem__(1, graphs[1]),
        lambda: next(iter(DataLoader(graphs, 2))),
    ):
        with pytest.raises(ValueError, match="'y' has the type .* graph 1.* would round"):
            join()


def test_types_that_meet_without_loss():
    assert collate([A(y=torch.tensor([3])), A(y=torch.tensor([0.5]))]).y.tolist() == [3, 0.5]
    assert collate([A(ids=torch.tensor([BIG])), A(ids=torch.tensor([]))]).ids.tolist() == [BIG]


def test_python_numbers_on_a_type_that_some_graphs_lack():
    graphs = [HeteroData(atom={"num_nodes": 1, "time": time}) for time in (BIG, 0.5)]
    with pytest.raises(ValueError, match="'time' of type 'atom' .* would round"):
        collate([*graphs, HeteroData(bond={"num_nodes": 1})])


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_a_directory(code, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    assert_holds(write(tmp_path, [A(), B()]), [A(), B()])
    code = errno.EIO
    with pytest.raises(OSError, match=tmp_path.name):
        write(tmp_path, L(), append=True)
    assert_holds(GraphBatch.load(tmp_path), [A(), B()])


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    collate([A()]).save("~/set")
    assert_holds(write("~/set", B(), append=True), [A(), B()])
    assert len(collate([A()]).memmap("~/other")) == 1 and os.listdir() == ["home"]

    collate([L()]).save("./~/old")
    assert_holds(GraphBatch.load("./~/old"), [L()])
    with pytest.raises(FileNotFoundError, match="home/old"):
        GraphBatch.load("~/old")
    TensorDict(graphs=collate([B()]), batch_size=[1]).memmap("~/parent")
    assert_holds(TensorDict.load_memmap("~/parent")["graphs"], [B()])


@pytest.mark.parametrize("mapped_before", [0, 2, 7])
def test_load_while_another_process_overwrites(mapped_before, tmp_path, monkeypatch):
    write(tmp_path, [A(), B()])
    real, calls = files.map_bytes, iter(range(100))

    def map_bytes(*args):
        if next(calls) == mapped_before:
            collate([L()]).save(tmp_path, overwrite=True)
        return real(*args)

    monkeypatch.setattr(files, "map_bytes", map_bytes)
    assert_holds(GraphBatch.load(tmp_path), [L()])


def lines_run(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def test_pickling_takes_steps_in_proportion_to_the_fields(tmp_path):
    def steps(count):
        graphs = collate([A(**{f"f{at}": torch.ones(1) for at in range(count)})] * 2)
        loaded = graphs.memmap(tmp_path / str(count))
        return [lines_run(lambda source=source: pickle.dumps(source)) for source in (graphs, loaded, loaded[:1])]

    assert all(many < 4.5 * few for few, many in zip(steps(50), steps(200)))


def test_a_slice_of_shared_memory_is_saved_alone():
    graphs = collate(molecules(200))
    size = len(pickle.dumps(graphs[:2]))
    assert len(pickle.dumps(graphs.share_memory_()[:2])) < 1.2 * size
