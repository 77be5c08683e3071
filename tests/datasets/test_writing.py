"""What was written to a data set is there, where it belongs, or the write is refused."""

import copy
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch_geometric.transforms as PT
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data

import tdgraph.transforms as T
from tdgraph import DataLoader, DatasetWriter, GraphBatch, GraphDataset
from tests.graphs import InMemory, bipartite, citation, mixed, molecule, sample, stacked
from tests.graphs import pair as two_graphs


def graph(number=0):
    return Data(
        x=torch.tensor([1.0, 2.0, 3.0]),
        pos=torch.eye(3),
        edge_index=torch.tensor([[2, 0], [1, 1]]),
        edge_attr=torch.tensor([21.0, 1.0]),
        y=torch.tensor([number + 1.0]),
        count=number,
        score=number + 0.1,
        name=str(number),
        more={"w": torch.tensor([number])},
    )


def reverse(data):
    data.x = data.x.flip(0)
    return data


def double(data):
    data.y = data.y * 2
    return data


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("place", ["data set", "twin", "loader", "loader of a batch"])
@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (reverse, "x"),
        (double, "y"),
        (T.RemoveDuplicatedEdges(), "edge_attr"),
        (PT.Compose([PT.Constant(), PT.RemoveDuplicatedEdges()]), "edge_index"),
        (T.Center(), "pos"),
    ],
)
def test_put_behind_a_transform(transform, name, place, as_list):
    dataset = GraphBatch.from_pyg([graph()]) if place == "loader of a batch" else GraphDataset([graph()])
    if place == "data set":
        dataset.transform = transform
    source = GraphDataset(dataset, transform) if place == "twin" else dataset
    (batch,) = DataLoader(source, with_ids=True, batch_transform=transform if "loader" in place else None)
    with pytest.raises(ValueError, match=f"may reorder or change '{name}'.*as_stored=True"):
        dataset.put(batch.graph_id.tolist() if as_list else batch.graph_id, name, batch[name])
    assert getattr(dataset, name).equal(graph()[name])
    dataset.put(batch.graph_id, name, batch[name], as_stored=True)
    assert getattr(dataset, name).equal(batch[name])


def test_put_of_a_field_that_the_transforms_leave():
    dataset = GraphDataset([graph()], T.RadiusGraph(2.0))
    for batch in DataLoader(dataset, with_ids=True, batch_transform=T.Constant()):
        dataset.put(batch.graph_id, "pos", batch.pos + 1)
    assert dataset.pos.equal(torch.eye(3) + 1)


def test_put_behind_a_rotation():
    dataset = GraphDataset([graph().update({"forces": torch.eye(3), "spin": torch.eye(3)})])
    (batch,) = DataLoader(dataset, with_ids=True, batch_transform=T.RandomRotate(90, vectors=["spin"]))
    dataset.put(batch.graph_id, "y", batch.y + 1)
    assert dataset.y.tolist() == [2]
    for name in ("pos", "forces", "spin"):
        with pytest.raises(ValueError, match="RandomRotate"):
            dataset.put(batch.graph_id, name, batch[name])


@pytest.mark.parametrize("holder", [GraphDataset, GraphBatch.from_pyg])
@pytest.mark.parametrize("convert", [lambda batch: batch, GraphBatch.from_pyg])
def test_put_behind_a_transform_that_is_called_by_hand(holder, convert):
    dataset = holder([graph()])
    loader = DataLoader(dataset, with_ids=True)
    batch = convert(next(iter(loader)))
    result = T.Compose([T.RemoveDuplicatedEdges(), T.Center()])(batch)
    computed = result.edge_attr * 1
    for ids, values in [(result.graph_id, computed), (batch.graph_id, computed), ([0], result.edge_attr)]:
        with pytest.raises(ValueError, match="RemoveDuplicatedEdges, which may reorder"):
            dataset.put(ids, "edge_attr", values)
    dataset.put(result.graph_id, "pos", result.pos)
    assert dataset.pos.equal(result.pos)
    (batch,) = loader
    dataset.put(batch.graph_id, "edge_attr", batch.edge_attr + 1)
    with pytest.raises(ValueError, match="RemoveDuplicatedEdges"):
        dataset.put([0], "edge_attr", T.RemoveDuplicatedEdges()(dataset[0]).edge_attr)
    assert dataset.edge_attr.tolist() == [22, 2]


def test_put_into_the_result_of_a_transform():
    graphs = T.RemoveDuplicatedEdges()(GraphBatch.from_pyg([graph(), graph()]))
    graphs.edge_attr[:2] += 1
    graphs.put([1], "edge_attr", graphs[:1].edge_attr)
    assert graphs.edge_attr.tolist() == [2, 22] * 2


def test_put_tells_the_passes_apart():
    dataset = GraphDataset([graph(), graph()])
    turned, plain = (DataLoader(dataset, with_ids=True, batch_transform=step) for step in (reverse, None))
    kept, _ = turned
    for batch in plain:
        dataset.put(batch.graph_id.tolist(), "x", batch.x + 1)
    with pytest.raises(ValueError, match="reverse"):
        dataset.put(kept.graph_id, "x", kept.x)
    for one, other in zip(turned, plain):
        dataset.put(other.graph_id, "x", other.x + 1)
        with pytest.raises(ValueError, match="reverse"):
            dataset.put(one.graph_id.tolist(), "x", one.x)
    assert dataset.x.tolist() == [3, 4, 5] * 2


@pytest.mark.parametrize(
    ("dtype", "value", "is_held"),
    [
        (torch.float16, torch.tensor([1e5]), False),
        (torch.float16, torch.tensor([1e-10]), False),
        (torch.float16, torch.tensor([70000]), False),
        (torch.float32, torch.tensor([-1e300], dtype=torch.float64), False),
        (torch.float32, torch.tensor([2**24 + 1]), False),
        (torch.float32, torch.tensor([1j]), False),
        (torch.complex64, torch.tensor([1e300j], dtype=torch.complex128), False),
        (torch.uint8, torch.tensor([-1], dtype=torch.int8), False),
        (torch.int8, torch.tensor([200], dtype=torch.uint8), False),
        (torch.int32, torch.tensor([-torch.inf]).half(), False),
        (torch.int64, torch.tensor([torch.nan]), False),
        (torch.bool, torch.tensor([2]), False),
        (torch.float16, torch.tensor([0.1]), True),
        (torch.float16, torch.tensor([1e-6]), True),
        (torch.float16, torch.tensor([-torch.inf]), True),
        (torch.float16, torch.tensor([torch.nan]), True),
        (torch.float64, torch.tensor([0.1]).bfloat16(), True),
        (torch.complex64, torch.tensor([0.1], dtype=torch.float64), True),
        (torch.int8, torch.tensor([-3.0]), True),
    ],
)
def test_put_casts(dtype, value, is_held):
    dataset = GraphDataset([Data(x=torch.ones(1, dtype=dtype))])
    if is_held:
        dataset.put([0], "x", value)
    else:
        with pytest.raises(TypeError, match="'x' has the type.*cannot hold"):
            dataset.put([0], "x", value)
    expected = value.to(dtype) if is_held else torch.ones(1, dtype=dtype)
    torch.testing.assert_close(dataset.x, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=["whole", "mapped", "shards", "slice", "shuffled shards"])
def pair(request, tmp_path):
    """Graphs 0 and 1, in each way that a data set can hold them."""
    if request.param in ("whole", "slice"):
        return (
            GraphDataset([graph(0), graph(1)]) if request.param == "whole" else GraphDataset(map(graph, range(3)))[:2]
        )
    for name, numbers in {"a": [0], "b": [1], "both": [0, 1]}.items():
        GraphDataset(map(graph, numbers)).save(tmp_path / name)
    if request.param == "shuffled shards":
        return GraphDataset.load([tmp_path / "b", tmp_path / "a"])[[1, 0]]
    return GraphDataset.load(tmp_path / "both" if request.param == "mapped" else [tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    "write",
    [
        "dataset.y[0] = 5",
        "dataset.y -= 1",
        "dataset.y[1:] *= 3",
        "y = dataset.y; y /= 2",
        "dataset.y.view(1, 2)[0].clamp_(max=1)",
        "dataset.y.data.zero_()",
        "dataset.y.detach().split(1)[1].add_(4)",
        "for value in dataset.y: value += 1",
        "torch.neg(dataset.y, out=dataset.y)",
        "torch.nn.init.constant_(dataset.y, 7)",
        "torch.nn.functional.hardtanh(dataset.y, inplace=True)",
        "one, other = dataset.y, dataset.y; one[0] = 8; other[1] = 9",
        "y = dataset.y.clone(); y += 1; dataset.y[[0]].zero_()",
        "dataset.edge_index[0, 3] = 4",
        "dataset.count += 2",
        "dataset.score[1] = 0.5",
        "dataset.more['w'][1] = 6",
    ],
)
def test_a_write_in_place(pair, write):
    expected = next(iter(DataLoader([graph(0), graph(1)], 2)))
    for dataset in (pair, expected):
        exec(write, {"dataset": dataset, "torch": torch})
    for dataset in (pair, list(pair), pickle.loads(pickle.dumps(pair))):
        (batch,) = DataLoader(dataset, 2)
        for name in ("y", "edge_index", "count", "score", "more"):
            torch.testing.assert_close(batch[name], expected[name])


def test_a_write_that_cannot_reach_the_graphs(pair):
    index = pair.edge_index
    with pytest.raises((ValueError, IndexError), match="'edge_index'"):
        index[0, 0] = 5
    assert index[0, 0] == pair.edge_index[0, 0] == 2
    with pytest.raises(ValueError, match="read-only"):
        index.numpy()[0, 0] = 0
    for field, place in ((pair.name, 0), (pair.more, "w")):
        with pytest.raises(TypeError, match="would not reach the graphs"):
            field[place] = "lost"
    with pytest.raises(ValueError, match="'y'"):
        pair.y = pair.y[:1]
    assert pair.y.tolist() == [1, 2]


def test_an_assignment_replaces_the_field(pair):
    earlier = pair.y
    pair.y = pair[[1, 0]].y + 1
    assert [graph.y.item() for graph in pair] == [3, 2]
    earlier[0] = 3  # a copy from before must not bring back the other old values
    assert [graph.y.item() for graph in pair] == [3, 2]


def test_a_field_is_an_ordinary_value(pair, tmp_path):
    y = pair.y
    for copied in (y + 0, copy.deepcopy(y), pickle.loads(pickle.dumps(y)), torch.tensor(np.asarray(y))):
        assert type(copied) is torch.Tensor and copied.tolist() == [1, 2]
    assert (repr(y), f"{y[0]:.1f}", type(copy.deepcopy(pair.name))) == ("tensor([1., 2.])", "1.0", list)
    GraphDataset([Data(x=pair.x, y=y[1])], info={"y": y, "names": pair.name}).save(tmp_path / "new")
    loaded = GraphDataset.load(tmp_path / "new")
    assert loaded.y.tolist() == [2] and loaded.info["y"].tolist() == [1, 2] and loaded.info["names"] == ["0", "1"]


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
@pytest.mark.parametrize("alias", [torch.Tensor.numpy, lambda tensor: tensor.data])
def test_an_uncounted_write_to_a_map_reaches_other_processes(alias, dumps, tmp_path):
    GraphBatch.from_pyg([Data(x=torch.zeros(5000))] * 2).save(tmp_path)
    graphs = GraphBatch.load(tmp_path)
    assert graphs.x.sum() == 0 and graphs.is_memmap() and len(dumps(graphs)) < 5000
    alias(graphs.x)[-1] = 5
    assert pickle.loads(dumps(graphs)).x[-1] == pickle.loads(dumps(graphs[1:])).x[-1] == 5


def add(source, path, **options):
    with DatasetWriter(path, overwrite=True) as writer:
        writer.add(source, **options)


@pytest.mark.parametrize(
    "resave",
    [
        lambda path: GraphBatch.load(path).save(path, overwrite=True),
        lambda path: GraphBatch.load(path)[[1, 0]][:1].clone().double().save(path, overwrite=True),
        lambda path: torch.cat([GraphBatch.load(path), GraphBatch.load(path)]).save(path, overwrite=True),
        lambda path: T.AddSelfLoops()(GraphBatch.load(path)).save(path, overwrite=True),
        lambda path: T.Compose([reverse])(GraphBatch.load(path)).save(path, overwrite=True),
        lambda path: GraphBatch.load(path).subgraph([0, 3]).save(path, overwrite=True),
        lambda path: pickle.loads(pickle.dumps(GraphBatch.load(path))).memmap(path, existsok=True),
        lambda path: GraphBatch.from_pyg(GraphDataset.load(path, reverse)).save(path, overwrite=True),
        lambda path: GraphDataset(GraphBatch.load(path)).save(path, overwrite=True),
        lambda path: GraphDataset(Subset(GraphDataset.load(path), [1])).save(path, overwrite=True),
        lambda path: add(GraphDataset.load(path), path),
        lambda path: add(GraphDataset.load(path, reverse), path, on_error="skip"),
        lambda path: add(ConcatDataset([GraphDataset.load(path)] * 2), path),
        lambda path: add([GraphBatch.load(path)], path),
    ],
)
def test_info_travels(resave, tmp_path):
    GraphDataset([graph(0), graph(1)], info={"mean": 1.5}).save(tmp_path)
    resave(tmp_path)
    assert GraphDataset.load(tmp_path).info == {"mean": 1.5}


def test_info_is_merged_or_refused(tmp_path):
    one, other = (GraphDataset([graph()], info={"mean": mean, mean: {"a": 1, "b": 2}}) for mean in (1, 2))
    with DatasetWriter(tmp_path, info={1: {"b": 2, "a": 1}, "job": 0}) as writer:
        writer.add(one)
        with pytest.raises(ValueError, match=r"info\['mean'\]: 1 and 2"):
            writer.add(other)
    both = torch.cat([GraphBatch.from_pyg(one), GraphBatch.from_pyg(other)])
    for attempt in (
        lambda: DatasetWriter(tmp_path, append=True, info={"mean": 2}),
        lambda: both.save(tmp_path, overwrite=True),
        lambda: GraphDataset(both),
    ):
        with pytest.raises(ValueError, match=r"info\['mean'\]"):
            attempt()
    assert GraphDataset.load(tmp_path).info == one.info | {"job": 0} and len(GraphBatch.load(tmp_path)) == 1
    with DatasetWriter(tmp_path, append=True) as writer:
        writer.info["mean"] = 1.5
        writer.add(other)
    assert GraphDataset.load(tmp_path).info == GraphDataset(both, info={"mean": 1.5, "job": 0}).info
    assert GraphDataset.load(tmp_path).info == one.info | other.info | {"mean": 1.5, "job": 0}


def test_a_batch_of_the_loader_carries_no_info():
    graphs = GraphBatch.from_pyg(GraphDataset([graph()], info={"table": torch.zeros(100_000)}))
    (batch,) = DataLoader(graphs, output="graph_batch")
    assert len(pickle.dumps(batch)) < 100_000 < len(pickle.dumps(graphs))


def shift_by(draw):
    def shift(data):
        data.pos = data.pos + draw()
        return data

    return shift


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: Subset(source, [1])])
@pytest.mark.parametrize("kind", [InMemory, GraphDataset])
@pytest.mark.parametrize(
    "transform",
    [T.RandomJitter(0.5), PT.RandomJitter(0.5), shift_by(np.random.rand), shift_by(random.Random(0).random)],
)
def test_a_random_transform_of_the_source_stays_random(transform, kind, wrap):
    dataset = GraphDataset(wrap(kind([graph(), graph()], transform)), double)
    assert not dataset[0].pos.equal(dataset[0].pos) and dataset[0].y == 2 and dataset.pos[:3].equal(torch.eye(3))


def test_other_transforms_of_the_source():
    fixed = GraphDataset(InMemory([graph()], reverse))
    assert fixed.transform is None and fixed.x.tolist() == [3, 2, 1]
    with pytest.raises(ValueError, match="would keep one draw"):
        GraphDataset(ConcatDataset([InMemory([graph()], T.RandomJitter(0.5))]))


@pytest.mark.parametrize("kind", [molecule, citation, mixed])
def test_a_class_with_pygs_rules_need_not_be_named(kind, tmp_path):
    graphs = sample(kind, 4)
    named = type("Named", (type(graphs[0]),), {})
    for item in graphs:
        object.__setattr__(item, "__class__", named)
    GraphDataset(graphs).save(tmp_path)
    with pytest.warns(UserWarning, match="data_class=Named"):
        assert len(GraphDataset.load(tmp_path)) == 4


@pytest.mark.parametrize("kind", [two_graphs, bipartite, stacked])
def test_a_class_with_rules_of_its_own_must_be_named(kind, tmp_path):
    GraphDataset(sample(kind, 4)).save(tmp_path)
    for load in (GraphDataset.load, GraphBatch.load, GraphBatch.load_memmap):
        with pytest.raises(ValueError, match="in another way. Pass data_class="):
            load(tmp_path)


def test_such_a_class_opens_within_a_tensordict(tmp_path):
    batch = GraphBatch.from_pyg(sample(two_graphs, 4))
    TensorDict(graphs=batch, batch_size=[4]).memmap(tmp_path)
    with pytest.warns(UserWarning, match="data_class=Pair"):
        loaded = TensorDict.load_memmap(tmp_path)["graphs"]
    assert all(loaded[name].equal(batch[name]) for name in sample(two_graphs, 1)[0].to_dict())
