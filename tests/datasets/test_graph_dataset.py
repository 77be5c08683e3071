"""`GraphDataset` against PyG's `InMemoryDataset`, and `with_ids` with `put` against a list of graphs."""

import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.transforms as PT
from torch.testing import assert_close
from torch.utils.data import ConcatDataset, Subset
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, Data

import tdgraph.transforms as T
from tdgraph import BudgetSampler, DataLoader, DatasetWriter, Field, GraphBatch, GraphDataset
from tests.graphs import InMemory, assert_same, citation, random_edges

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def labelled(count=24):
    return [
        Data(x=torch.randn(size, 2), edge_index=random_edges(size + 2, size), y=torch.tensor([at % 3]), name=str(at))
        for at, size in enumerate(torch.randint(2, 7, (count,)).tolist())
    ]


def sharded(graphs, folder):
    cuts = [0, 5, 5, 6, len(graphs)]
    for at in range(4):
        GraphDataset(graphs[cuts[at] : cuts[at + 1]]).save(folder / str(at))
    return GraphDataset.load(sorted(folder.iterdir()))


@pytest.fixture(params=["in memory", "shards"])
def make(request, tmp_path):
    return GraphDataset if request.param == "in memory" else lambda graphs: sharded(graphs, tmp_path)


def assert_loads(dataset, expected):
    loader = DataLoader(dataset, 7)
    assert loader.explain().startswith("gather")
    for got, want in zip(loader, pyg.DataLoader(expected, 7), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("kind", ["plain", "typed"])
def test_chains_of_selections(make, kind, tmp_path_factory):
    graphs = labelled() if kind == "plain" else [citation(at) for at in range(24)]
    ours, theirs = make(graphs), InMemory(graphs)
    for step in [
        lambda source: source,
        lambda source: source[1:0.9],
        lambda source: source[::-1],
        lambda source: source.shuffle(),
        lambda source: source[torch.arange(len(source)) % 5 > 0],
        lambda source: pickle.loads(pickle.dumps(source)),
        lambda source: source[np.array([9, 0, 3, 3, -1, 7, 5])],
        lambda source: source[[2, 0, 1, 4]],
    ]:
        torch.manual_seed(1)
        ours, _, theirs = step(ours), torch.manual_seed(1), step(theirs)
        assert list(ours.indices()) == list(theirs.indices())
        assert_loads(ours, theirs)
        assert_same(ours[-1], theirs[-1])
        assert_same(GraphBatch.from_pyg(ours).to_pyg(), Batch.from_data_list(list(theirs)))
    other = theirs if kind == "plain" else ours  # PyG's storage has the types in another order
    assert_loads(ConcatDataset([Subset(ours, [1, 0]), other, ours[2:]]), [theirs[1], theirs[0], *theirs, *theirs[2:]])
    ours.save(path := tmp_path_factory.mktemp("subset"))
    assert_loads(GraphDataset.load(path), theirs)
    assert not list(DataLoader(ours[:0])) and not len(GraphBatch.from_pyg(ours[[]]))


def test_what_pyg_scripts_ask_for(make):
    graphs = labelled()
    ours, theirs = make(graphs)[3:][[5, 0, 9, 4]], InMemory(graphs)[3:][[5, 0, 9, 4]]
    for name in ("num_classes", "num_features", "num_edge_features", "name"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_close([ours.y, ours.x, ours.edge_index], [theirs.y, theirs.x, theirs.edge_index])
    assert not hasattr(ours, "pos") and ours.get_summary().num_nodes == theirs.get_summary().num_nodes
    assert_close(pyg.ImbalancedSampler(ours).weights, pyg.ImbalancedSampler(theirs).weights)
    assert list(iter(pyg.DynamicBatchSampler(ours, 12))) == list(iter(pyg.DynamicBatchSampler(theirs, 12)))
    assert list(BudgetSampler(ours, 12)) == list(BudgetSampler(theirs, 12))
    ours.transform, theirs.transform = T.Constant(), PT.Constant()
    assert_loads(ours, theirs)
    assert ours.num_features == 3 and GraphBatch.from_pyg(ours).num_features == 3
    ours.transform = PT.Constant()
    assert "every access" in DataLoader(ours).explain()
    assert_same(next(iter(DataLoader(ours, 4))), Batch.from_data_list(list(theirs)))
    with pytest.raises(IndexError):
        ours[[4]]


def test_info(tmp_path):
    info, paths = {"tasks": ["é", "b"], "mean": torch.ones(2), "std": float("nan")}, [tmp_path / name for name in "abc"]
    GraphDataset(labelled(4), T.Constant(), info).shuffle()[:3].save(paths[0])
    with DatasetWriter(paths[0], append=True, info={"tasks": info["tasks"]}) as writer:
        writer.add(labelled(1))
    with DatasetWriter(paths[1], info={"std": float("nan"), "job": 2}) as writer:
        writer.add(GraphDataset(labelled(2)))
    loaded = GraphDataset.load(paths[:2])
    assert repr(loaded.info) == repr(info | {"job": 2}) and len(loaded) == 6 and loaded.num_features == 2
    GraphDataset(labelled(2), info={"job": 3}).save(paths[2])
    with pytest.raises(ValueError, match=r"b and .*c differ in info\['job'\]"):
        GraphDataset.load(paths)
    assert GraphDataset.load(paths, info={"job": 0}).info == {"job": 0}
    with pytest.raises(TypeError, match="info must be"):
        GraphDataset(labelled(1), info={"f": len}).save(paths[2], overwrite=True)
    assert len(GraphBatch.load(paths[2])) == 2


def test_shards_that_differ_and_format_1(tmp_path):
    GraphDataset(labelled(2)).save(tmp_path / "a")
    GraphDataset([Data(x=torch.ones(2, 2))]).save(tmp_path / "b")
    with pytest.raises(ValueError, match="is missing in graph 2.*b at 2"):
        GraphDataset.load([tmp_path / "a", tmp_path / "b"])
    for at, x in enumerate([torch.ones(2, 2).double(), torch.ones(2, 3)]):
        GraphDataset([Data(x=x)]).save(tmp_path / str(at))
        with pytest.raises(ValueError, match=f"rows of 'x' are torch.float32 of the shape .2. in .*b and .*{at}"):
            GraphDataset.load([tmp_path / "b", tmp_path / str(at)])
    turned = [Data(**dict(reversed(graph.to_dict().items()))) for graph in labelled(2)]
    GraphDataset(turned).save(tmp_path / "turned")
    assert DataLoader(GraphDataset.load([tmp_path / "a", tmp_path / "turned"])).explain().startswith("gather")
    old = Path(__file__).parents[1] / "data" / "format-1"
    assert GraphDataset.load(old).info == {}
    assert_same(GraphDataset.load([old, old])[-1], GraphBatch.load(old)[-1].to_pyg())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output": "graph_batch"},
        {"num_workers": 1},
        {"batch_transform": T.Constant()},
        {"pad_to": {"nodes": 60, "edges": 80, "graphs": 8}},
        {"pad_to": {"nodes": 60, "graphs": 8}, "batch_transform": PT.Compose([copy.copy, T.Constant()])},
    ],
)
@pytest.mark.parametrize("source", [list, GraphDataset, lambda graphs: GraphDataset(graphs, T.Constant())])
def test_ids(options, source):
    dataset = Subset(source(labelled()), range(23, 3, -1))
    for batch in DataLoader(dataset, 6, shuffle=True, with_ids=True, **options):
        assert batch.graph_id.tolist() == [-1 if name is None else 23 - int(name) for name in batch.name]


def test_ids_that_cannot_be_given():
    with pytest.raises(ValueError, match="no collate_fn"):
        DataLoader(labelled(), with_ids=True, collate_fn=list)
    with pytest.raises(ValueError, match="have a field 'graph_id'"):
        next(iter(DataLoader([Data(x=torch.ones(1), graph_id=4)], with_ids=True)))


@pytest.mark.parametrize("name", ["x", "y", "edge_index"])
def test_put(make, name, tmp_path):
    graphs = labelled()
    whole, order = make(graphs), random.sample(range(24), 17)
    dataset, expected = whole[order], [graph.clone() for graph in graphs]
    for batch in DataLoader(dataset, 6, shuffle=True, with_ids=True):
        with torch.inference_mode():
            dataset.put(batch.graph_id, name, batch[name].flip(0) if name == "edge_index" else batch[name].double() + 1)
    for at in order:
        expected[at][name] = graphs[at][name].flip(0) if name == "edge_index" else graphs[at][name] + 1
    assert_loads(whole, expected)
    assert_loads(pickle.loads(pickle.dumps(whole)), expected)
    if paths := sorted(tmp_path.iterdir()):
        assert_loads(GraphDataset.load(paths), graphs)


def test_put_on_a_graph_batch_by_type():
    graphs = GraphBatch.from_pyg([citation(at) for at in range(6)])
    kind, part = graphs.edge_types[0], graphs[[4, 1]]
    assert graphs[kind].edge_index.any()
    graphs.put([4, 1], ("paper", "x"), part["paper"].x * 0)
    assert not graphs[[1, 4]]["paper"].x.any() and graphs[0]["paper"].x.any()
    plain = GraphBatch.from_pyg(labelled(3))
    before = plain.edge_index.clone()
    plain.put([0, 1, 2], "edge_index", before.flip(0))
    assert_close(plain.edge_index, before.flip(0))


def test_a_bad_put_changes_nothing(make):
    graphs = labelled()
    dataset, batch = make(graphs)[[0, 20, 7, 0]], Batch.from_data_list([graphs[0], graphs[20]])
    for ids, name, values, error in [
        ([0, 3], "y", batch.y, "more than once"),
        ([0, 4], "y", batch.y, "holds 4, which is none of the 4 graphs"),
        ([0, -1], "y", batch.y, "holds -1"),
        ([0.0, 1.0], "y", batch.y, "integers"),
        ([0, 1], "x", batch.x[1:], "have the shape"),
        ([0, 1], "x", batch.x[:, :1], "have the shape"),
        ([0, 1], "y", batch.y + 0.5, "cannot hold"),
        ([0, 1], "y", [1, 2], "dense tensor"),
        ([0, 1], "edge_index", batch.edge_index * 0, "'edge_index'.* graph 1"),
        ([0, 1], "name", batch.y, "no tensor"),
        ([0, 1], "z", batch.y, "no field 'z'"),
    ]:
        with pytest.raises((ValueError, TypeError, LookupError), match=error):
            dataset.put(ids, name, values)
    dataset.put([], "x", batch.x[:0])
    assert_loads(dataset, [graphs[at] for at in (0, 20, 7, 0)])
    twins = GraphBatch.from_pyg(graphs)
    twins.start = twins.x
    with pytest.raises(ValueError, match="same memory"):
        twins.put([0], "x", graphs[0].x)


@pytest.mark.parametrize("transform", [None, PT.Constant()])
def test_workers_see_a_write_or_it_raises(transform):
    dataset, ids = GraphDataset(labelled(), transform), torch.arange(24)
    ours = DataLoader(dataset, 12, num_workers=1, persistent_workers=True)
    theirs = pyg.DataLoader(dataset, 12, num_workers=1, persistent_workers=True)
    list(theirs)
    next(epoch := iter(ours))
    with pytest.raises(RuntimeError, match="workers have copies of 'y'"):
        dataset.put(ids, "y", ids)
    next(epoch)
    dataset.put(ids, "y", ids + 1)
    next(iter(ours))
    dataset.put(ids, "y", ids)
    assert_close(torch.cat([batch.y for batch in ours]), ids)
    with pytest.raises(RuntimeError, match="since this worker started"):
        list(theirs)


def test_workers_see_a_write_to_shared_memory():
    graphs = GraphBatch.from_pyg(labelled()).share_memory_()
    for batch in DataLoader(graphs, 4, num_workers=1):
        graphs.put([23], "y", torch.tensor([7]))
        last = batch.y[-1]
    assert last == 7


def test_declared_roles_hold_behind_a_transform_of_single_graphs(tmp_path):
    graph = Data(x=torch.ones(2, 1), parent=torch.tensor([0, 1]), class_index=torch.tensor([1]))
    fields = {"parent": Field("node", points_to="node"), "class_index": Field("graph")}
    dataset = GraphDataset(GraphBatch.from_pyg([graph] * 3, fields), PT.Constant())
    with DatasetWriter(tmp_path) as writer:
        writer.add(dataset)
    for batch in (next(iter(DataLoader(dataset, 3))), GraphDataset(dataset), GraphBatch.load(tmp_path)):
        assert batch.parent.tolist() == list(range(6)) and batch.class_index.tolist() == [1, 1, 1]


def test_what_would_be_lost(tmp_path):
    class Shifted(GraphDataset):
        def get(self, idx):
            return super().get(idx).update({"y": torch.tensor([100])})

    Shifted(labelled(2)).save(tmp_path)
    dataset = GraphDataset.load(tmp_path, T.ToUndirected())
    assert dataset.y.tolist() == [100, 100]
    dataset.y = dataset.y + 1
    assert [graph.y.item() for graph in dataset] == [101, 101]
    with pytest.raises(ValueError, match="ToUndirected.*'edge_index'"):
        dataset.put([0, 1], "edge_index", dataset.edge_index)
