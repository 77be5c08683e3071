"""The loader beside PyG's."""

import collections
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch_geometric.transforms as T
from torch.utils.data import ConcatDataset, IterableDataset, Subset, WeightedRandomSampler, get_worker_info
from torch_geometric.data import Batch, Data, Dataset, OnDiskDataset, TemporalData
from torch_geometric.loader import DataLoader as PygLoader

from tdgraph import DataLoader, Field, GraphBatch, collate
from tdgraph.loading import packed_batch
from tdgraph.loading.packed_batch import PackedBatch
from tests.graphs import (
    KINDS,
    A,
    B,
    E,
    InMemory,
    L,
    assert_holds,
    assert_same,
    assert_same_value,
    molecule,
    molecules,
    sample,
)

Named = collections.namedtuple("Named", "graph label")


def epochs(kind, dataset, count=2, **options):
    torch.manual_seed(1)
    loader = kind(dataset, **{"batch_size": 4, **options})
    return [list(loader) for _ in range(count)], len(loader) if hasattr(dataset, "__len__") else 0, torch.rand(1)


def assert_like_pyg(dataset, path, reference=None, **options):
    assert DataLoader(dataset, **options).explain().startswith(path)
    got = epochs(DataLoader, dataset, **options)
    assert_same_value(got, epochs(PygLoader, dataset if reference is None else reference, **options))
    return got[0]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_graph_on_each_path(kind, every_gather):
    graphs = sample(kind)
    batches = assert_like_pyg(InMemory(graphs), "gather", shuffle=True)
    assert_like_pyg(collate(graphs), "gather", graphs, shuffle=True)
    assert_like_pyg(graphs, "collate", shuffle=True)
    expected = epochs(PygLoader, InMemory(graphs), shuffle=True)[0]
    assert_same_value(batches[0][0].to_data_list(), expected[0][0].to_data_list())


@pytest.mark.parametrize("source", [InMemory, list])
@pytest.mark.parametrize("kind", KINDS)
def test_follow_batch_and_exclude_keys(kind, source):
    dataset = source(sample(kind))
    names = sorted(dataset[0].keys())
    for at, name in enumerate(names):
        assert_like_pyg(dataset, "", follow_batch=[name], exclude_keys=[names[at - 1]])


@pytest.mark.parametrize("source", [InMemory, list])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_last": True, "batch_size": 5},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"sampler": WeightedRandomSampler(torch.ones(12), 20)},
        {"batch_sampler": [[3, -1], [0]], "batch_size": 1},
        {"batch_size": 100},
    ],
)
def test_torch_options(source, options):
    assert_like_pyg(source(molecules()), "", **options)


def test_a_generator():
    dataset = InMemory(molecules())
    runs = [
        epochs(kind, dataset, shuffle=True, generator=torch.Generator().manual_seed(5))
        for kind in (DataLoader, PygLoader)
    ]
    assert_same_value(*runs)


def test_wrappers():
    first, second = InMemory(molecules()), InMemory(molecules(7))
    for dataset in (
        first[3:],
        first.shuffle()[torch.arange(12) % 2 == 0],
        Subset(first[2:], torch.tensor([5, 0, -1, 0])),
        ConcatDataset([first[[4, 1]], second, Subset(first, range(3, 9))]),
        Subset(first + second, [18, 2, 12, 11]),
        InMemory([molecule(nodes=3)]),
    ):
        assert_like_pyg(dataset, "gather", shuffle=True)


def test_joined_data_sets_that_differ():
    wide = molecules()
    for data in wide:
        data.x = data.x.double()
    assert_like_pyg(InMemory(molecules()) + InMemory(wide), "collate", shuffle=True)


def test_strided_fields(every_gather):
    dataset = InMemory(molecules())
    data = dataset._data
    data.x, data.edge_index = data.x[:, 1:3], data.edge_index.T.contiguous().T
    data.pos, data.edge_attr = torch.randn(len(data.x), 4, 6, dtype=torch.cdouble)[:, ::2, ::3], data.edge_attr[:, 0]
    data.y = data.y[:1].expand(12)
    assert_like_pyg(dataset, "gather", shuffle=True)


@pytest.mark.parametrize("source", [InMemory, list, collate])
@pytest.mark.parametrize("output", ["pyg", "graph_batch"])
@pytest.mark.parametrize("batch_size", [1, 12])
def test_a_batch_never_aliases_the_data_set(source, output, batch_size):
    dataset = source(molecules())
    loader = DataLoader(dataset, batch_size, output=output)
    before = [batch.x.clone() for batch in loader]
    for batch in loader:
        batch.x.zero_()
    assert_same_value([batch.x for batch in loader], before)


def test_changes_to_the_data_set_are_seen_at_the_next_epoch():
    dataset = InMemory(molecules())
    loader = DataLoader(dataset, 12)

    def labels():
        return next(iter(loader)).y[:2].tolist()

    assert labels() == [0, 1]
    with pytest.warns(UserWarning):
        dataset.data.y = dataset.data.y + 10
    assert labels() == [10, 11]
    dataset._data.y.mul_(2)
    assert labels() == [20, 22]
    dataset._data.share_memory_()
    dataset._data.name[0] = "renamed"
    assert labels() == [20, 22] and next(iter(loader)).name[0] == "renamed"
    dataset.transform = lambda data: data.update({"y": -data.y})
    assert labels() == [-20, -22] and "transform" in loader.explain()


@pytest.mark.parametrize("source", [list, collate])
def test_edits_between_epochs(source):
    dataset = source([A(), B()])
    loader = DataLoader(dataset, 2)
    assert next(iter(loader)).num_nodes == 5
    dataset[0] = L()
    assert next(iter(loader)).num_nodes == 4


class OwnGet(InMemory):
    def get(self, idx):
        return super().get(idx).update({"extra": idx})


class OwnItem(InMemory):
    def __getitem__(self, idx):
        return super().__getitem__(idx), idx


class Computed(Dataset):
    def len(self):
        return 7

    def get(self, idx):
        return Data(x=torch.randn(idx, 2))


class Stream(IterableDataset):
    def __iter__(self):
        return (Data(x=torch.full((at, 2), 1.0)) for at in range(9))


def jitter(data):
    return data.update({"x": data.x + torch.rand(1)})


@pytest.mark.parametrize("workers", [0, 2])
def test_data_sets_with_a_meaning_of_their_own(workers):
    graphs = molecules()
    for dataset in (InMemory(graphs, jitter), OwnGet(graphs), OwnItem(graphs), Computed(), Stream()):
        assert_like_pyg(dataset, "collate", num_workers=workers)
    assert "from_pyg" in DataLoader(OwnGet(graphs)).explain() and "get()" in DataLoader(OwnGet(graphs)).explain()


def test_whatever_else_pyg_takes():
    graphs = molecules()
    events = TemporalData(src=torch.tensor([0]), dst=torch.tensor([1]), t=torch.tensor([2]))
    for samples in (
        [(data, graphs[0], 1.5, "text") for data in graphs],
        [{"a": data, "b": {"c": [data, torch.ones(2)]}} for data in graphs],
        [Named(data, 3) for data in graphs],
        [torch.ones(2)] * 5,
        [Batch.from_data_list([A(), B()])] * 5,
    ):
        assert_like_pyg(samples, "collate")
    assert next(iter(DataLoader([events] * 2, 2))).dst.tolist() == next(iter(PygLoader([events] * 2, 2))).dst.tolist()
    assert_like_pyg(InMemory(graphs), "collate", batch_size=None, sampler=[[1, 2], [5]])


@pytest.mark.parametrize("source", [InMemory, list, collate, lambda graphs: list(collate(graphs))])
@pytest.mark.parametrize("workers", [0, 1])
def test_graph_batches_as_output(source, workers):
    graphs = [*molecules(), molecule(nodes=0)]
    for at, batch in enumerate(DataLoader(source(graphs), 6, output="graph_batch", num_workers=workers)):
        assert_holds(batch, graphs[6 * at : 6 * at + 6])
        assert batch.validate()


def test_empty_data():
    assert list(DataLoader(collate([]), 4)) == list(DataLoader([], 4)) == []
    assert_like_pyg(InMemory([E(), E(), L()]), "gather", batch_size=2)


@pytest.mark.parametrize("source", [InMemory, list])
def test_declared_fields(source):
    dataset = source(
        [A(class_index=4, parent=torch.tensor([-1, 0])), B(class_index=4, parent=torch.tensor([-1, 0, 1]))]
    )
    fields = {"class_index": Field("graph"), "parent": Field("node", points_to="node")}
    (batch,) = DataLoader(dataset, 2, fields=fields)
    assert (batch.class_index.tolist(), batch.parent.tolist()) == ([4, 4], [-1, 0, -1, 2, 3])
    with pytest.raises(ValueError, match="names 'nope'"):
        list(DataLoader(dataset, 2, fields={"nope": Field("node")}))


@pytest.mark.parametrize("source", [InMemory, list])
def test_a_warning_comes_once(source):
    loader = DataLoader(source([B() for _ in range(6)]), 2, follow_batch=["nope"])
    with pytest.warns(UserWarning, match="follow_batch") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize("source", [InMemory, list])
def test_a_label_that_is_named_like_an_index(source):
    dataset = source([B(class_index=4 + at) for at in range(4)])
    with pytest.raises(ValueError, match="'class_index' of graph 0 holds 4"):
        list(DataLoader(dataset, 2))
    assert next(iter(DataLoader(dataset, 2, fields={"class_index": Field("graph")}))).class_index.tolist() == [4, 5]


@pytest.mark.parametrize("source", [InMemory, list])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_graph_is_named_by_its_number_in_the_data_set(source, workers):
    graphs = [B() for _ in range(8)]
    graphs[6].edge_index[1, 0] = 3
    with pytest.raises(ValueError, match="'edge_index' of graph 6 holds 3 at edge 0"):
        list(DataLoader(source(graphs), 4, num_workers=workers))


def test_bad_slices_and_numbers_never_reach_the_kernel():
    dataset = InMemory(molecules())
    with pytest.raises(IndexError, match="12 is out of range"):
        list(DataLoader(dataset, batch_sampler=[[0, 12]]))
    with pytest.raises(TypeError, match="integers"):
        list(DataLoader(dataset, batch_sampler=[[0.5]]))
    dataset._data.x = dataset._data.x[:5]
    with pytest.raises(ValueError, match="slices of 'x' do not fit"):
        list(DataLoader(dataset))


def test_collate_fn_and_batch_transform():
    dataset = InMemory(molecules())
    assert list(DataLoader(dataset, 5, collate_fn=len)) == [5, 5, 2]
    assert list(DataLoader(dataset, 5, batch_transform=lambda batch: batch.num_graphs)) == [5, 5, 2]
    assert isinstance(next(iter(DataLoader(dataset, 5, collate_fn=collate))), GraphBatch)
    loader = DataLoader(dataset, 5)
    assert DataLoader(dataset, 5, collate_fn=loader.collate_fn).explain().startswith("gather")
    assert_same(loader.collate_fn([A(), B()]), Batch.from_data_list([A(), B()]))
    with pytest.raises(ValueError, match="no effect"):
        DataLoader(dataset, collate_fn=len, output="graph_batch")


def test_a_loader_can_be_pickled_and_nested():
    loader = DataLoader(InMemory(molecules()), 6)
    pairs = [(outer.y[0].item(), inner.y[0].item()) for outer in loader for inner in loader]
    assert pairs == [(0, 0), (0, 6), (6, 0), (6, 6)]
    assert_same_value(list(pickle.loads(pickle.dumps(loader))), list(loader))


def set_transform(worker):
    dataset = get_worker_info().dataset
    (dataset.dataset if isinstance(dataset, Subset) else dataset).transform = jitter


def test_worker_init_fn_reaches_the_data_set():
    for dataset in (InMemory(molecules()), Subset(InMemory(molecules()), [3, 1, 2])):
        assert_like_pyg(dataset, "gather", num_workers=1, worker_init_fn=set_transform)


def test_num_nodes_with_slices_of_its_own():
    dataset = InMemory([Data(edge_index=torch.tensor([[0], [1]]))] * 2)
    dataset._data.num_nodes, dataset.slices["num_nodes"] = torch.tensor([5, 5]), torch.arange(3)
    (batch,) = DataLoader(dataset, 2)
    assert batch.edge_index.tolist() == [[0, 5], [1, 6]] and batch.ptr.tolist() == [0, 5, 10]


def test_odd_containers_and_late_options():
    (batch,) = DataLoader(InMemory([A(), B()]), batch_sampler=[{1}])
    assert batch.num_nodes == 3
    loader = DataLoader([A()], collate_fn=lambda graphs: collections.OrderedDict(x=graphs[0].x), device="meta")
    assert next(iter(loader))["x"].is_meta
    with pytest.raises(ValueError, match="pad_to cannot be changed"):
        loader.pad_to = {"nodes": 9}


@pytest.mark.parametrize("source", [InMemory, list])
@pytest.mark.parametrize("workers", [0, 1])
def test_device(source, workers):
    loader = DataLoader(
        source(molecules()), 4, device="meta", num_workers=workers, batch_transform=lambda b: (b, b.x.device)
    )
    for batch, device in loader:
        assert device.type == batch.edge_index.device.type == batch.batch.device.type == batch.ptr.device.type == "meta"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "pin_memory": True}])
def test_batches_arrive_on_a_gpu(kind, options):
    dataset = InMemory(sample(kind, 40))
    got = [batch.cpu() for batch in DataLoader(dataset, 4, device="cuda", **options)]
    assert_same_value(got, list(PygLoader(dataset, 4)))


@pytest.mark.gpu
def test_a_data_set_on_a_gpu_is_gathered_without_waiting():
    graphs = molecules(40)
    loader = DataLoader(collate(graphs).cuda(), 8)
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "compiled" in loader.explain()
    assert_same_value([batch.cpu() for batch in batches], list(PygLoader(graphs, 8)))


def test_a_stop_in_a_transform_never_shortens_a_batch():
    dataset = InMemory(molecules(8), lambda graph: next(iter([graph] * (graph.name != "graph 6"))))
    assert_same_value(list(DataLoader(dataset, 4)), list(PygLoader(dataset, 4)))


def test_graphs_whose_x_is_nested():
    graphs = [Data(x=torch.nested.nested_tensor([torch.ones(size) for size in sizes])) for sizes in ((3, 4), (3, 4, 5))]
    (got,), expected = DataLoader(graphs, 2), Batch.from_data_list(graphs)
    assert str(got) == str(expected) and got.ptr.tolist() == [0, 2, 5]
    assert_same_value(got.x.unbind(), expected.x.unbind())


def test_a_slice_of_an_on_disk_data_set(tmp_path):
    dataset = OnDiskDataset(str(tmp_path))
    dataset.extend(molecules(6))
    for part, expected in (
        (dataset[4:], [4, 5]),
        (Subset(dataset[2:], [3, 0]), [5, 2]),
        (dataset[[3, 1, 3]], [3, 1, 3]),
    ):
        assert next(iter(DataLoader(part, 3))).y.tolist() == expected
    dataset.close()


def add_one(batch):
    assert batch.num_graphs > 1
    batch.pos = batch.pos + 1
    return batch


@pytest.mark.parametrize(
    "options", [{}, {"output": "graph_batch"}, {"follow_batch": ["pos"]}, {"pad_to": {"nodes": 6}}]
)
def test_pyg_s_transforms_never_take_a_batch_for_one_graph(options):
    dataset = InMemory([Data(pos=torch.tensor(pos).view(2, 1)) for pos in ([0.0, 2.0], [10.0, 14.0])])
    (plain,) = DataLoader(dataset, 2, **options)
    for transform, expected in (
        (T.Center(), [-1, 1, -2, 2]),
        (T.Compose([T.Compose([T.Center()]), add_one]), [0, 2, -1, 3]),
        (type("Renamed", (T.NormalizeScale,), {})(), [-1, 1, -1, 1]),
    ):
        loader = DataLoader(dataset, 2, batch_transform=transform, **options)
        (batch,) = loader
        assert batch.pos[:4, 0].tolist() == pytest.approx(expected, abs=1e-5) and "each graph" in loader.explain()
        assert type(batch) is type(plain) and str(batch) == str(plain)


def test_pyg_s_transforms_that_are_right_on_a_batch_get_it_whole():
    transform = T.Compose([T.AddSelfLoops(), T.Constant()])
    (batch,) = DataLoader([A(), B()], 2, batch_transform=transform)
    assert_same(batch, transform(Batch.from_data_list([A(), B()])))


@pytest.mark.parametrize("output", ["pyg", "graph_batch"])
def test_an_edge_that_leaves_its_graph_is_never_delivered(output, tmp_path):
    graphs = collate([A(), B()]).memmap(tmp_path)
    graphs.edges["edge_index"].values().numpy()[2, 0] = 3  # as a flipped bit in the file would
    for use in (lambda: list(DataLoader(graphs, output=output)), lambda: graphs.to("meta"), lambda: graphs[[1]]):
        with pytest.raises(ValueError, match="'edge_index' of graph 1 holds 3"):
            use()


def test_the_default_device_does_not_move_the_loader():
    graphs = molecules()
    dataset, expected = collate(graphs), list(PygLoader(graphs, 4))
    with torch.device("meta"):
        got, shuffled = list(DataLoader(dataset, 4)), next(iter(DataLoader(dataset, 4, shuffle=True)))
        packed = PackedBatch(dataset._current(), None).bundle()
    assert_same_value(got, expected)
    assert shuffled.x.is_cpu and packed.block.is_cpu


def test_copies_to_a_gpu_share_one_stream(monkeypatch):
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(packed_batch, "_copy_stream", functools.cache(packed_batch._copy_stream.__wrapped__))
    for _ in range(3):
        arrived = packed_batch._to_gpu(mock.MagicMock(), torch.device("cuda", 0))
    assert torch.cuda.Stream.call_count == 1
    arrived.record_stream.assert_called_once_with(torch.cuda.current_stream())
    torch.cuda.current_stream().wait_stream.assert_called_with(torch.cuda.Stream())


def test_only_cuda_gets_a_copy_that_the_host_does_not_wait_for():
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits.append(not (kwargs or {}).get("non_blocking")) if function is torch.Tensor.to else None
            return function(*args, **(kwargs or {}))

    waits = []
    with Copies():
        list(DataLoader([(A(), torch.ones(1))] * 2, 2, device="meta"))
    assert waits and all(waits)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_reuses_its_memory(workers):
    class Reusing(torch.utils.data.IterableDataset):
        def __iter__(self):
            assert not workers or torch.utils.data.get_worker_info().dataset is self
            graph = A()
            for number in range(50):
                graph.x.numpy()[:] = number
                yield graph

    batches = DataLoader(Reusing(), 5, num_workers=workers)
    assert torch.cat([batch.x[::2, 0] for batch in batches]).tolist() == list(range(50))


def test_pyg_s_collate_says_what_to_pass():
    with pytest.raises(TypeError, match="to_data_list"):
        Batch.from_data_list(list(collate([A(), B()])))
