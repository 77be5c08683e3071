"""`Field(fill=...)` gives what graphs that were filled by hand give, on every way in."""

import pickle
from math import nan

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset
from torch_geometric.data import Batch, Data, HeteroData

from tdgraph import DataLoader, DatasetWriter, Field, GraphBatch, GraphDataset, collate
from tdgraph import transforms as T

FIELDS = {
    "stress": Field("graph", fill=nan),
    "cell": Field("graph", fill=0),
    "forces": Field("node", fill=nan),
    "order": Field("edge", fill=-1),
    "parent": Field("node", points_to="node", fill=-1),
    "gap": Field("graph", fill=nan),
    "note": Field("graph", fill=""),
}
DECLARED = {name: Field(field.level, field.points_to) for name, field in FIELDS.items()}
HAVING = [(0,), (6,), (2, 3, 5), tuple(range(7))]


def pair(having):
    """Seven graphs of which only `having` have the fields, and the same ones filled by hand."""
    sparse, full = [], []
    for at in range(7):
        size = 2 + at % 3
        graph = Data(x=torch.randn(size, 2), edge_index=torch.randint(size, (2, at)))
        given = {
            "stress": torch.randn(1, 3, 3).double(),
            "cell": torch.randn(3, 3),
            "forces": torch.randn(size, 3),
            "order": torch.arange(at),
            "parent": torch.arange(size) - 1,
        }
        blank = {name: torch.full_like(value, FIELDS[name].fill) for name, value in given.items()}
        given, blank = given | {"gap": at + 0.5, "note": f"n{at}"}, blank | {"gap": nan, "note": ""}
        sparse.append(graph.clone().update(given if at in having else {}))
        full.append(graph.update(given if at in having else blank))
    return sparse, full


def assert_same(got, full):
    expected = GraphBatch.from_pyg(full, DECLARED)
    for name in ("x", "edge_index", *FIELDS.keys() - {"note"}):
        torch.testing.assert_close(got[name], expected[name], rtol=0, atol=0, equal_nan=True)
    assert list(got["note"]) == list(expected["note"])


@pytest.mark.parametrize("having", HAVING)
def test_from_pyg(having):
    sparse, full = pair(having)
    assert_same(GraphBatch.from_pyg(sparse, FIELDS), full)
    assert_same(collate([GraphBatch.from_pyg(sparse[:1]), *sparse[1:]], FIELDS), full)
    assert all("stress" not in graph for at, graph in enumerate(sparse) if at not in having)


@pytest.mark.parametrize(("having", "workers"), [*((having, 0) for having in HAVING), ((6,), 1)])
def test_loader(having, workers):
    sparse, full = pair(having)
    batches = list(DataLoader(sparse, 2, fields=FIELDS, num_workers=workers))
    assert len(batches) == 4
    for at, batch in enumerate(batches):
        assert_same(batch, full[2 * at : 2 * at + 2])


@pytest.mark.parametrize("transform", [None, T.Constant(0, cat=False)])
def test_joined_data_sets_keep_the_gather(transform):
    sparse, full = pair((4, 5, 6))
    parts = [GraphDataset(graphs, transform) for graphs in (sparse[:4], GraphBatch.from_pyg(sparse[4:], DECLARED))]
    loader = DataLoader(ConcatDataset(parts), 3, fields=FIELDS)
    assert loader.explain().startswith("gather")
    for at, batch in enumerate(loader):
        assert_same(batch, [transform(graph) if transform else graph for graph in full[3 * at : 3 * at + 3]])


def test_the_search_for_a_shape_draws_nothing():
    class Noisy(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return Data(x=torch.rand(2, 1), y=torch.ones(1) if at == 3 else None)

    def first_three(**options):
        torch.manual_seed(0)
        return [batch.x for batch, _ in zip(DataLoader(Noisy(), 1, **options), range(3))]

    assert torch.equal(torch.cat(first_three(fields={"y": Field("graph", fill=0)})), torch.cat(first_three()))


def test_a_stream_needs_the_field_in_its_first_batch():
    class Stream(IterableDataset):
        def __init__(self, graphs):
            self.graphs = graphs

        def __iter__(self):
            return iter(self.graphs)

    sparse, full = pair((1,))
    assert_same(list(DataLoader(Stream(sparse), 4, fields=FIELDS))[1], full[4:])
    with pytest.raises(ValueError, match="No graph so far has 'stress'"):
        list(DataLoader(Stream(sparse), 1, fields=FIELDS))


@pytest.mark.parametrize("having", HAVING)
@pytest.mark.parametrize("way", ["one by one", "rows", "appended"])
def test_writer(tmp_path, having, way):
    sparse, full = pair(having)
    first = 2 * (way == "appended" and 0 not in having)
    if first:
        GraphDataset(sparse[:first]).save(tmp_path)
    with DatasetWriter(tmp_path, append=True, fields=FIELDS) as writer:
        for source in sparse[first:] if way != "rows" else ():
            writer.add(source)
        if way == "rows":
            writer.add(range(7), convert=sparse.__getitem__, on_error="skip")
    assert not writer.skipped
    assert_same(GraphBatch.load(tmp_path), full)


def test_fields_that_replace_each_other_are_both_kept():
    graphs = [Data(x=torch.ones(2, 1), a=torch.ones(1)), Data(x=torch.ones(3, 1), b=torch.ones(1))]
    batch = GraphBatch.from_pyg(graphs, dict.fromkeys("ab", Field("graph", fill=0)))
    assert (batch.a.tolist(), batch.b.tolist()) == ([1, 0], [0, 1])
    with pytest.raises(ValueError, match=r"'b' is missing in graph 0.*\{'b': Field\(level, fill="):
        GraphBatch.from_pyg(graphs, {"a": Field("graph", fill=0)})


def test_heterogeneous():
    graphs = [HeteroData({"paper": {"x": torch.ones(size, 1)}}) for size in (2, 3)]
    graphs[1]["paper"].y = torch.tensor([5, 6, 7])
    fields = {("paper", "y"): Field("node", fill=-1)}
    assert GraphBatch.from_pyg(graphs, fields)["paper"].y.tolist() == [-1, -1, 5, 6, 7]
    assert [batch["paper"].y.tolist() for batch in DataLoader(graphs, fields=fields)] == [[-1, -1], [5, 6, 7]]


def write(graphs, fields, path):
    with DatasetWriter(path, fields=fields) as writer:
        for graph in graphs:
            writer.add(graph)


@pytest.mark.parametrize(
    "read",
    [
        lambda graphs, fields, _: GraphBatch.from_pyg(graphs, fields),
        lambda graphs, fields, _: list(DataLoader(graphs, fields=fields)),
        write,
    ],
)
def test_what_cannot_be_filled(read, tmp_path):
    plain = Data(x=torch.ones(2, 1))
    for fill in (nan, 0.5, "none"):
        with pytest.raises(ValueError, match="'y' has the type torch.int64, which cannot hold"):
            read([plain, Data(x=plain.x, y=torch.tensor([1]))], {"y": Field("graph", fill=fill)}, tmp_path)
    with pytest.raises(ValueError, match="'y' is sparse or nested"):
        read([plain, Data(x=plain.x, y={"a": torch.ones(1)})], {"y": Field("graph", fill=0)}, tmp_path)
    with pytest.raises(ValueError, match="fields= names 'y'"):
        read([plain, plain], {"y": Field("graph", fill=0)}, tmp_path)


def test_a_packed_source_without_the_field_is_an_error():
    graphs, fields = [Data(x=torch.ones(2, 1))] * 2, {"y": Field("graph", fill=0)}
    with pytest.raises(ValueError, match="fields= names 'y'"):
        list(DataLoader(GraphDataset(graphs), fields=fields))
    with pytest.raises(ValueError, match="fields= names 'y'"):
        GraphBatch.from_pyg(Batch.from_data_list(graphs), fields)


def test_the_fill_itself():
    assert pickle.loads(pickle.dumps(Field("node", fill=-2))).fill == -2
    with pytest.raises(ValueError, match="negative"):
        Field("node", points_to="node", fill=0)
    with pytest.raises(TypeError, match="a number or a string"):
        Field("node", fill=[0])
