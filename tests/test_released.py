"""What earlier releases wrote still opens, and what was written for them still runs. Only public names are used."""

import inspect
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch

from tdgraph import DataLoader, DatasetWriter, Field, GraphBatch, GraphDataset
from tests import released
from tests.graphs import assert_same, assert_same_value
from tests.released import FIELDS, citation, molecule, plain

DATA = Path(__file__).parent / "data"
RELEASES = ["release-1", "release-2"]


@pytest.fixture(params=["release-1/{}.pickle", "release-1/{}.pt", "release-2/{}.pickle"])
def opened(request):
    def read(name):
        path = DATA / request.param.format(name)
        return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else torch.load(path, weights_only=False)

    return read


def collated(graphs):
    """PyG's batch, with `parent` as an index whose markers stay."""
    batch = Batch.from_data_list(graphs)
    if "parent" in batch:
        batch.parent = torch.where(batch.parent < 0, batch.parent, batch.parent + batch.ptr[batch.batch])
    return batch


def assert_holds(batch, graphs):
    assert type(batch) is GraphBatch and batch.batch_size == (len(graphs),) and batch.validate()
    assert_same_value(batch.to_data_list(), graphs)
    assert_same(batch.to_pyg(), collated(graphs))


def padded():
    """Three graphs with 9 nodes and 15 edges, and the graph that pads them to 12 and 20."""
    graphs, padding = [plain(number) for number in range(3)], plain(0)
    padding.x, padding.edge_attr, padding.y = torch.zeros(3, 2), torch.zeros(5, 1).long(), torch.tensor([0])
    padding.edge_index = torch.tensor([[0, 1, 2, 0, 1], [1, 2, 0, 1, 2]])
    for graph in [*graphs, padding]:
        for name, count in (("node_mask", graph.num_nodes), ("edge_mask", graph.num_edges), ("graph_mask", 1)):
            graph[name] = torch.full((count,), graph is not padding)
    return [*graphs, padding]


BATCHES = {
    "homogeneous": ([molecule(number) for number in range(3)], FIELDS),
    "heterogeneous": ([citation(number) for number in range(3)], None),
    "padded": (padded(), None),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_opens_and_works(opened, name, tmp_path):
    batch, (graphs, fields) = opened(name), BATCHES[name]
    assert_holds(batch, graphs)
    assert_same(batch[1].to_pyg(), graphs[1])
    assert_holds(batch[1:], graphs[1:])
    assert_holds(batch[torch.tensor([2, 0, 2])], [graphs[2], graphs[0], graphs[2]])
    fresh = GraphBatch.from_pyg(graphs[::-1], fields)
    assert_holds(torch.cat([batch, fresh]), graphs + graphs[::-1])
    assert_holds(torch.cat([fresh, batch]), graphs[::-1] + graphs)
    assert_same_value(list(DataLoader(batch, 2)), [collated(graphs[:2]), collated(graphs[2:])])
    assert_holds(pickle.loads(pickle.dumps(batch)), graphs)
    batch.save(tmp_path / "saved")
    assert_holds(GraphBatch.load(tmp_path / "saved"), graphs)


def without_last_node(graph):
    keep = torch.arange(graph.num_nodes) < graph.num_nodes - 1
    result = graph.subgraph(keep)
    if "nested" in graph:
        result.nested = {**graph.nested, "node_charge": graph.nested["node_charge"][keep]}
    return keep, result


@pytest.mark.parametrize("name", ["homogeneous", "padded"])
def test_a_subgraph(opened, name):
    masks, expected = zip(*map(without_last_node, BATCHES[name][0]))
    assert_holds(opened(name).subgraph(torch.cat(masks)), list(expected))


def test_a_heterogeneous_subgraph(opened):
    graphs = BATCHES["heterogeneous"][0]
    masks = [torch.arange(graph["paper"].num_nodes) != 1 for graph in graphs]
    expected = [graph.subgraph({"paper": mask}) for graph, mask in zip(graphs, masks)]
    assert_holds(opened("heterogeneous").subgraph({"paper": torch.cat(masks)}), expected)


def test_an_index_is_still_declared(opened):
    batch = opened("homogeneous")
    assert batch.parent.tolist() == [-1, 0, -1, 2, 3, -1, 5, 6, 7]
    assert batch[1:].parent.tolist() == [-1, 0, 1, -1, 3, 4, 5]


def test_a_single_graph(opened, tmp_path):
    single = opened("single")
    assert single.batch_size == ()
    assert_same(single.to_pyg(), molecule(1))
    keep, expected = without_last_node(molecule(1))
    declared = GraphBatch.from_pyg(single, {"nested.node_charge": Field("node")})  # one graph's sizes do not tell
    assert_same(declared.subgraph(keep).to_pyg(), expected)
    assert_holds(torch.stack([GraphBatch.from_pyg([molecule(2)], FIELDS)[0], single]), [molecule(2), molecule(1)])
    single.save(tmp_path / "saved")
    assert_same(GraphBatch.load(tmp_path / "saved").to_pyg(), molecule(1))


def test_a_pyg_batch_of_the_loader(opened):
    batch, graphs = opened("pyg"), BATCHES["homogeneous"][0]
    assert_same(batch, collated(graphs))
    assert_same_value(batch.to_data_list(), Batch.from_data_list(graphs).to_data_list())
    assert_same(GraphBatch.from_pyg(batch)[torch.tensor([2, 0])].to_pyg(), collated([graphs[2], graphs[0]]))


def test_a_field(opened):
    field = opened("field")
    assert field == Field("edge", points_to=("node", "node"), dim=1)
    graphs = [plain(number).update({"ends": plain(number).edge_index}) for number in range(3)]
    batch = GraphBatch.from_pyg(graphs, {"ends": field})
    assert torch.equal(batch.ends, collated([plain(number) for number in range(3)]).edge_index)


def test_segments(opened):
    segments = opened("segments")
    assert type(segments) is type(GraphBatch.from_pyg([plain(0)]).segments())
    assert (segments.ptr.tolist(), segments.total, segments.max_length) == ([0, 2, 5, 9], 9, 4)
    assert segments.index.tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert segments.to_dense(torch.arange(9))[0].tolist() == [[0, 1, 0, 0], [2, 3, 4, 0], [5, 6, 7, 8]]


def test_a_saved_data_set_opens_with_its_info(tmp_path):
    graphs, folder = BATCHES["homogeneous"][0], shutil.copytree(DATA / "release-2" / "dataset", tmp_path / "dataset")
    dataset = GraphDataset.load(folder)
    assert_same_value(list(dataset), graphs)
    assert_same_value(dataset.info, released.INFO)
    assert_holds(GraphBatch.load(folder), graphs)
    with DatasetWriter(folder, append=True, progress=False) as writer:
        writer.add([molecule(3)])
    assert_holds(GraphBatch.load(folder), [*graphs, molecule(3)])
    assert_same_value(GraphDataset.load(folder).info, released.INFO)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("order", "workers", "stop"), released.CHECKPOINTS)
def test_a_checkpoint_resumes(release, order, workers, stop):
    state, epochs = torch.load(DATA / release / "checkpoints.pt", weights_only=True)[order, workers, stop]
    loader = released.loader(order, workers)
    loader.load_state_dict(state)
    expected = [[collated([plain(number) for number in batch]) for batch in epoch] for epoch in epochs]
    assert_same_value(released.go_on(loader, loader if stop == "within" else []), expected)


def breaks(then, now):
    """Why a call that fitted the function `then` may fail or mean something else with `now`."""
    old, new = (inspect.signature(function).parameters for function in (then, now))
    kinds, places = {parameter.kind for parameter in new.values()}, list(new)
    for place, (name, was) in enumerate(old.items()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if was.kind not in kinds:
                yield f"{was} is gone"
            elif (
                was.kind == was.VAR_POSITIONAL
                and [parameter.kind for parameter in new.values()].index(was.kind) != place
            ):
                yield f"{was} has moved"
        elif name not in new:
            yield f"{name} is gone"
        elif new[name].kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            yield f"{name} is now {new[name].kind.description}"
        elif was.kind != was.KEYWORD_ONLY and places.index(name) != place:
            yield f"{name} has moved"
        elif was.default is not was.empty and new[name].default is was.empty:
            yield f"{name} is now required"
        elif was.default not in (was.empty, ...) and repr(new[name].default) != repr(was.default):
            yield f"{name} has another default"
    for name, parameter in new.items():
        if (
            name not in old
            and parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ):
            yield f"{name} is new and required"


def broken_names(owners):
    """Each line of api.txt is a name, with its parameters if it is called."""
    for line in (DATA / "release-1" / "api.txt").read_text(encoding="utf-8").splitlines():
        path, called, parameters = line.partition("(")
        try:
            value = eval(path, owners)
        except AttributeError:
            yield f"{path} is gone"
            continue
        if called:
            yield from (f"{path}: {why}" for why in breaks(eval(f"lambda {parameters[:-1]}: None"), value))
        elif inspect.isroutine(value) and not path.endswith("__"):
            yield f"{path} is now a method"


@pytest.fixture
def owners(tmp_path):
    with released.owners(tmp_path) as found:
        yield found


def test_every_name_and_signature_still_binds(owners):
    assert list(broken_names(owners)) == []


def test_a_changed_package_is_noticed(owners, monkeypatch):
    monkeypatch.delattr("tdgraph.scatter.gather_csr")
    monkeypatch.setattr("tdgraph.ops.segment_reduce", lambda values, ptr, reduce="mean": None)
    monkeypatch.setattr(type(owners["segments"]), "max_length", lambda self: 0)
    assert list(broken_names(owners)) == [
        "segments.max_length is now a method",
        "tdgraph.ops.segment_reduce: reduce has another default",
        "tdgraph.scatter.gather_csr is gone",
    ]


@pytest.mark.parametrize(
    ("now", "reasons"),
    [
        (lambda a, b=1, new=0, *, c=None, other=2, **options: 0, []),
        (lambda a=0, b=1, c=None, **kwargs: 0, []),
        (lambda a, b=1, **kwargs: 0, ["c is gone"]),
        (lambda z, b=1, *, c=None, **kwargs: 0, ["a is gone", "z is new and required"]),
        (lambda a, new=0, b=1, *, c=None, **kwargs: 0, ["b has moved"]),
        (lambda a, *, b=1, c=None, **kwargs: 0, ["b is now keyword-only"]),
        (lambda a, /, b=1, *, c=None, **kwargs: 0, ["a is now positional-only"]),
        (lambda a, b=True, *, c=None, **kwargs: 0, ["b has another default"]),
        (lambda a, b, *, c=None, **kwargs: 0, ["b is now required"]),
        (lambda a, b=1, *, c=None, new, **kwargs: 0, ["new is new and required"]),
        (lambda a, b=1, *, c=None: 0, ["**kwargs is gone"]),
    ],
)
def test_which_changes_break_a_call(now, reasons):
    assert list(breaks(lambda a, b=1, *, c=None, **kwargs: 0, now)) == reasons
