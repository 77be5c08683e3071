"""Saved graphs come back whole, and a loaded data set is served and edited like any other."""

import copy
import enum
import io
import json
import os
import pickle
import shutil
import sys
import zlib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import ConcatDataset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as PygLoader

from tdgraph import BudgetSampler, DataLoader, Field, GraphBatch, collate
from tests.graphs import (
    CITES,
    KINDS,
    A,
    B,
    E,
    L,
    Pair,
    assert_holds,
    assert_same,
    assert_same_value,
    assert_shared_offsets,
    molecules,
    pair,
    sample,
)

DATA = Path(__file__).parents[1] / "data"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    graphs = molecules(40)
    collate(graphs).save(tmp_path / "set")
    return graphs, tmp_path / "set"


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, tmp_path):
    graphs = sample(kind)
    collate(graphs).save(tmp_path)
    loaded = GraphBatch.load(tmp_path, data_class=type(graphs[0]))
    assert loaded.validate() and loaded.is_memmap()
    assert_holds(loaded, graphs)
    assert_holds(loaded[2:7][1:], graphs[3:7])
    assert_holds(loaded[[5, 0, 5]], [graphs[5], graphs[0], graphs[5]])
    assert_holds(torch.cat([loaded[:2], loaded[7:]]), graphs[:2] + graphs[7:])
    assert_holds(copy.deepcopy(loaded), graphs)
    assert_holds(loaded.apply(torch.clone), graphs)
    assert_same(loaded[4].to_pyg(), graphs[4])
    assert repr(loaded) == repr(collate(graphs))


def test_single_empty_and_edgeless(tmp_path):
    for name, graphs in {"none": [], "edgeless": [L(), E()], "nothing": [E()]}.items():
        assert_holds(collate(graphs).memmap(tmp_path / name), graphs)
    assert collate(molecules())[:0].memmap(tmp_path / "cut").x.shape == (0, 4)
    single = collate([A(name="a"), B(name="b")])[1].memmap(tmp_path / "single")
    assert single.batch_size == () and single.name == "b"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.uint8, torch.float64])
def test_types_and_strides(dtype, tmp_path):
    values = (torch.rand(5, 6) * 3).to(dtype)[:, ::2]
    batch = collate([A(), B()])
    batch.h = values.conj()
    assert torch.equal(batch.memmap(tmp_path).h, values.conj())


def test_python_values(tmp_path):
    values = [
        *("", "a\nb", '"],["', "é😀\ud800\0", None, b"\xff", 2**70, -0.0, float("inf"), True, 1 + 2j),
        *([], [1, (2, [3])], {1, 2}, frozenset("a"), {"tuple": [1], 2: None}, torch.Size([3])),
        *(np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]), np.zeros((0, 2), "f2"), np.float32(0.1), np.str_("")),
        *(np.datetime64("2020-01-01"), ["a", torch.arange(3).bfloat16(), torch.zeros(0, 2), torch.tensor(True)]),
    ]
    batch = collate([L() for _ in values])
    batch.set_field("value", values)
    assert [(type(value), repr(value)) for value in batch.memmap(tmp_path).value] == [
        (type(v), repr(v)) for v in values
    ]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_and_wrapped_values(layout, tmp_path):
    graphs = [A(), B()]
    for graph in graphs:
        graph.adj_t = torch.rand(graph.num_nodes, graph.num_nodes).round().to_sparse(layout=layout)
        graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2, sort_order="row")
    loaded = collate(graphs).memmap(tmp_path)
    assert_holds(loaded, graphs)
    assert loaded[1].to_pyg().edge_index.is_sorted_by_row


def test_declared_fields_stay_declared(tmp_path):
    graphs = [A(parent=torch.tensor([-1, 0]), class_index=4), B(parent=torch.tensor([-1, 0, 1]), class_index=4)]
    loaded = collate(graphs, {"parent": Field("node", "node"), "class_index": Field("graph")}).memmap(tmp_path)
    assert loaded.parent.tolist() == [-1, 0, -1, 2, 3] and loaded.class_index.tolist() == [4, 4]


def test_names_stay_names(tmp_path):
    graph = HeteroData()
    names = ["../up", "a/b", "a.b", "A.B", "é😀", "con", "", "\0", "x" * 300, "meta.json", "tdgraph"]
    for at, name in enumerate(names):
        graph["a/../b"][name] = torch.full((2,), at)
    graph["a/../b"].num_nodes, graph.nested = 2, {3: torch.ones(1), "3": {"/": "text"}}
    assert_holds(collate([graph, graph]).memmap(tmp_path / "set"), [graph, graph])
    assert os.listdir(tmp_path) == ["set"]


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize("value", [object(), Colour.RED, np.array([None]), {"a": print}])
def test_what_needs_pickle_is_refused(value, tmp_path):
    with pytest.raises(TypeError, match="'extra' of graph 1 holds a .* only pickle"):
        collate([A(extra="fine"), B(extra=value)]).save(tmp_path / "set")
    assert not os.listdir(tmp_path)


def test_a_subclass_comes_back_through_data_class(tmp_path):
    collate(sample(pair)).save(tmp_path)
    assert type(GraphBatch.load(tmp_path, Data)[0].to_pyg()) is Data
    assert type(GraphBatch.load_memmap(tmp_path, "cpu", data_class=Pair)[0].to_pyg()) is Pair
    with pytest.raises(TypeError, match="data_class must be Data"):
        GraphBatch.load(tmp_path, HeteroData)


def test_within_a_tensordict(tmp_path):
    graphs = molecules(3)
    TensorDict(graphs=collate(graphs), reward=torch.ones(3), batch_size=[3]).memmap(tmp_path)
    assert_holds(TensorDict.load_memmap(tmp_path)[1:]["graphs"], graphs[1:])


def test_the_files_are_a_memmap_directory_of_tensordict(saved):
    graphs, folder = saved
    meta = json.loads((folder / "meta.json").read_text())
    (folder / "meta.json").write_text(json.dumps({**meta, "shape": [], "_type": str(TensorDict)}))
    (name,) = (field["values"] for field in meta["tdgraph"]["fields"] if field["key"] == [None, "x"])
    assert torch.equal(TensorDict.load_memmap(folder)[name], torch.cat([graph.x for graph in graphs]))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_serves_it(saved, workers):
    graphs, folder = saved
    ours, theirs = (
        kind(source, 7, True, generator=torch.Generator().manual_seed(1), num_workers=workers)
        for kind, source in ((DataLoader, GraphBatch.load(folder)), (PygLoader, graphs))
    )
    assert "compiled" in ours.explain()
    assert_same_value(list(ours), list(theirs))


def test_budgets_and_padding(saved):
    graphs, folder = saved
    loaded = GraphBatch.load(folder)
    sampler = BudgetSampler(loaded, max_nodes=20, max_edges=30, max_graphs=8)
    batches = list(DataLoader(loaded, batch_sampler=sampler, pad_to={"nodes": 21, "edges": 30, "graphs": 9}))
    assert [name for batch in batches for name in batch.name if name] == [graph.name for graph in graphs]
    assert loaded[:3].pad_to(graphs=4).name == ["graph 0", "graph 1", "graph 2", None]
    assert_shared_offsets(loaded)


def test_edits_never_reach_the_files(saved):
    graphs, folder = saved
    before, loaded = contents(folder), GraphBatch.load(folder)
    loaded.x.zero_()
    loaded.edges["edge_attr"].add_(1)
    loaded[3] = graphs[0]
    assert not loaded[4].x.any() and contents(folder) == before
    assert_holds(GraphBatch.load(folder), graphs)


def send(value):
    """As multiprocessing does. It returns the size of the message too."""
    message = bytes(ForkingPickler.dumps(value))
    return pickle.loads(message), len(message)


def test_another_process_gets_the_path(tmp_path):
    graphs = [Data(x=torch.randn(5000, 8), name=str(at) * 5000) for at in range(9)]
    loaded = collate(graphs).memmap(tmp_path)
    for chosen in (slice(None), slice(2, 8)):
        received, size = send(loaded[chosen])
        assert size < 4000 and not received.x.is_shared() and not loaded.x.is_shared()
        assert_holds(received, graphs[chosen])
    assert len(pickle.dumps(loaded)) < 4000 and pickle.loads(pickle.dumps(loaded)).is_memmap()
    assert len(pickle.dumps(loaded[4])) < 2 * graphs[4].x.nbytes


def test_edits_and_replaced_files_go_by_value(saved):
    graphs, folder = saved
    edited, untouched = GraphBatch.load(folder), GraphBatch.load(folder)
    with torch.inference_mode():
        edited[:5].y.add_(100)
    edited.name = ["new"] * len(graphs)
    assert not edited.is_memmap()
    for received in (send(edited)[0], pickle.loads(pickle.dumps(edited))):
        assert_holds(received, edited.to_data_list())
        assert received.y[0] == 100
    collate([A()]).save(folder, overwrite=True)
    assert_holds(send(untouched)[0], graphs)


def test_torch_save_holds_the_values(saved):
    graphs, folder = saved
    file = io.BytesIO()
    torch.save(GraphBatch.load(folder), file)
    shutil.rmtree(folder)
    assert_holds(torch.load(io.BytesIO(file.getvalue()), weights_only=False), graphs)


def test_a_spawned_worker(saved):
    graphs, folder = saved
    edited = GraphBatch.load(folder)
    edited.y = edited.y.clone()
    slices = GraphBatch.load(folder)[5:], edited[:4], collate(graphs)[:4]  # by path, by both, and by value
    loader = DataLoader(ConcatDataset(slices), 9, exclude_keys=["pos"], num_workers=1, multiprocessing_context="spawn")
    assert_same_value(list(loader), list(PygLoader(graphs[5:] + 2 * graphs[:4], 9, exclude_keys=["pos"])))


def test_a_read_only_directory_opens(saved, monkeypatch):
    graphs, folder = saved
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    modes, before, real_open = [], contents(folder), open
    # Permissions do not bind root, so the calls are watched too.
    monkeypatch.setattr("builtins.open", lambda path, mode: modes.append(mode) or real_open(path, mode))
    loaded = GraphBatch.load(folder)
    monkeypatch.undo()
    assert set(modes) == {"rb"} and contents(folder) == before
    assert_holds(loaded, graphs)
    folder.chmod(0o755)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_data_set_larger_than_memory_opens(tmp_path):
    collate([Data(x=torch.ones(1, 1)) for _ in range(1 << 12)]).save(tmp_path)
    meta = json.loads((tmp_path / "meta.json").read_text())
    name = meta["tdgraph"]["fields"][0]["values"]
    meta[name]["shape"][1] = width = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 12
    os.truncate(tmp_path / f"{name}.memmap", 4 * width << 12)  # four times the memory, nearly all a hole
    meta["crc32"] = zlib.crc32(json.dumps({**meta, "crc32": 0}, sort_keys=True).encode())
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    assert GraphBatch.load(tmp_path)[[0, 4000]].x.sum(1).tolist() == [1 << 12, 0]
    (tmp_path / f"{name}.memmap").unlink()


def first_release():
    """The graphs of tests/data/format-1, and their declarations."""
    graphs = []
    for count in (1, 3):
        graph = HeteroData(name=f"é {count}", score=count / 3, array=np.arange(count), parts=[torch.ones(count)])
        graph["paper"].x, graph["paper"].parent = torch.arange(2.0 * count).view(-1, 2), torch.arange(count) - 1
        graph["author"].num_nodes = count - 1
        graph[CITES].edge_index = torch.tensor([[0, count - 1], [count - 1, 0]])
        graphs.append(graph)
    return graphs, {"parent": Field("node", points_to="node")}


def test_format_1_opens():
    graphs, fields = first_release()
    for loaded in (GraphBatch.load(DATA / "format-1"), TensorDict.load_memmap(DATA / "format-1")):
        assert_same_value(loaded.to_data_list(), graphs)
        assert_same(loaded.to_pyg(), collate(graphs, fields).to_pyg())
