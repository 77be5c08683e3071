"""The loader runs a data set's transform once for each batch, with the results of running it on each graph."""

import pytest
import torch
import torch_geometric.transforms as PyG
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Batch, Data, Dataset
from torch_geometric.loader import DataLoader as PygLoader

import tdgraph.transforms as T
from tdgraph import BudgetSampler, DataLoader, Field, GraphBatch, collate
from tests.graphs import A, B, InMemory, assert_same, graph
from tests.transforms.cases import assert_close, graphs


class Counted(T.BatchTransform):
    """It notes the size of the batch that it saw in each graph."""

    def forward(self, batch):
        batch.set_field("seen", torch.full((len(batch),), len(batch), device=batch.device), "graph")
        return batch


class Listed(Dataset):
    def __init__(self, graphs, transform=None):
        super().__init__(None, transform)
        self.graphs = graphs

    def len(self):
        return len(self.graphs)

    def get(self, index):
        return self.graphs[index]


def chain(library=T):
    return library.Compose([library.Center(), library.Distance(norm=False), library.AddSelfLoops("edge_attr")])


@pytest.mark.parametrize("source", [InMemory, Listed])
@pytest.mark.parametrize(
    "options",
    [{}, {"exclude_keys": ["pos"], "follow_batch": ["edge_attr"]}, {"num_workers": 1}, {"device": "cpu"}],
    ids=str,
)
def test_as_pyg_s_loader(source, options):
    given = graphs("x", "pos")
    ours = DataLoader(source(given, chain())[1:], 4, **options)
    theirs = PygLoader(source(given, chain(PyG))[1:], 4, **{key: options[key] for key in options if key != "device"})
    for got, expected in zip(ours, theirs, strict=True):
        assert_close(got, expected)
    assert ours.explain().startswith("gather" if source is InMemory else "collate")
    assert "Once for each batch: Center, Distance, AddSelfLoops." in ours.explain()


@pytest.mark.parametrize("compose", [T.Compose, PyG.Compose])
def test_only_the_part_up_to_the_last_foreign_step_runs_on_each_graph(compose):
    def note(data):
        return data.update({"before": data.seen})

    loader = DataLoader(InMemory([A(), B(), A()], compose([Counted(), note, Counted()])), 3)
    (batch,) = loader
    assert (batch.before.tolist(), batch.seen.tolist()) == ([1] * 3, [3] * 3)
    assert "On each graph: Counted, note. Once for each batch: Counted." in loader.explain()


def test_what_must_see_single_graphs():
    class Own(InMemory):
        def __getitem__(self, index):
            return super().__getitem__(index)

    class Foreign(T.Constant):
        def __call__(self, data):
            return data.update({"seen": torch.tensor([int(type(data) is Data)])})

    given = [A(), B()]
    for loader in (
        DataLoader(Own(given, Counted()), 2),
        DataLoader(InMemory(given, Foreign()), 2),
        DataLoader(InMemory(given, Counted()), 2, collate_fn=Batch.from_data_list),
        DataLoader(InMemory([B(), B()], T.Compose([Counted(), T.ToDense()])), 2),
    ):
        assert next(iter(loader)).seen.tolist() == [1, 1] and "Once for each batch" not in loader.explain()
    pairs = InMemory(given, T.Compose([lambda data: (data, data), Counted()]))
    assert [half.seen.tolist() for half in next(iter(DataLoader(pairs, 2)))] == [[1, 1]] * 2


@pytest.mark.parametrize("source", [InMemory, Listed])
def test_each_part_keeps_its_transform(source):
    given = graphs("x", "pos")
    base = source(given)
    parts = [base[:3], base[2:], base[::2]]
    parts[0].transform, parts[2].transform = T.Center(), T.Compose([T.NormalizeScale(), T.AddSelfLoops()])
    dataset = Subset(ConcatDataset(parts), [9, 0, 4, 11, 1, -1, 5])
    loader = DataLoader(dataset, 7)
    assert_close(next(iter(loader)), Batch.from_data_list(list(dataset)))
    assert loader.explain().startswith("gather" if source is InMemory else "collate")


def test_fields_refer_to_the_transformed_graphs():
    dataset = InMemory([A(parent=torch.tensor([0, 0])), B(parent=torch.tensor([0, 0, 1]))], T.VirtualNode())
    fields = {"parent": Field("node", "node"), "edge_type": Field("edge")}
    assert next(iter(DataLoader(dataset, 2, fields=fields))).parent.tolist() == [0, 0, -1, 3, 3, 4, -1]
    assert GraphBatch.from_pyg(dataset, fields).parent.tolist() == [0, 0, -1, 3, 3, 4, -1]
    with pytest.raises(ValueError, match="names 'parents'"):
        next(iter(DataLoader(dataset, 2, fields={"parents": Field("node")})))


@pytest.mark.parametrize("output", ["pyg", "graph_batch"])
def test_padding_comes_last(output):
    given, sizes, transform = [A(), B()], {"nodes": 9, "edges": 20}, T.VirtualNode()
    expected = transform(collate(given)).pad_to(**sizes).to_pyg()

    def sees_padding(batch):
        assert len(batch.node_mask) == 9
        return batch

    for dataset, batch_transform in (
        (InMemory(given, transform), sees_padding),
        (InMemory(given), transform),
        (given, PyG.Compose([transform, sees_padding])),
        (given, PyG.Compose([sees_padding, transform])),
    ):
        (batch,) = DataLoader(dataset, 2, output=output, pad_to=sizes, batch_transform=batch_transform)
        assert_close(batch if output == "pyg" else batch.to_pyg(), expected)


def test_budgets_count_the_transformed_graphs():
    dataset = InMemory([A(), B()] * 4, T.VirtualNode())
    loader = DataLoader(dataset, batch_sampler=BudgetSampler(dataset, max_nodes=7))
    assert [batch.num_nodes for batch in loader] == [7] * 4
    dataset.transform = None
    assert max(batch.num_nodes for batch in loader) <= 7 and len(loader) == 4
    dataset.transform = T.FixedPoints(3)
    iter(loader)
    dataset.transform.num = 4
    with pytest.warns(UserWarning, match="more than max_nodes=7"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_it_runs_after_the_move(workers):
    class Device(T.BatchTransform):
        def forward(self, batch):
            batch.place = [batch.device.type] * len(batch)
            return batch

    loader = DataLoader(InMemory([A(), B()], Device()), 2, device="meta", num_workers=workers)
    if not workers:
        assert next(iter(loader)).place == ["meta"] * 2
        return
    with pytest.raises(RuntimeError, match="transform cannot be pickled"):
        list(loader)
    loader.dataset.transform = Counted()
    assert next(iter(loader)).seen.is_meta


def test_a_new_transform_reaches_persistent_workers():
    dataset = InMemory([A(), B()], T.Compose([T.Constant(1)]))
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    assert next(iter(loader)).x.shape == (5, 2)
    dataset.transform.transforms.append(T.Constant(2))
    assert next(iter(loader)).x.shape == (5, 3)


@pytest.mark.parametrize("source", [InMemory, Listed])
@pytest.mark.parametrize("foreign", [[], [lambda data: data]])
def test_an_error_has_the_graph_s_number_in_the_data_set(source, foreign):
    given, transform = [A()] * 5 + [graph([1, 2], [(0, 0), (0, 1)])], T.Compose([T.OneHotDegree(1), *foreign])
    for loader in (DataLoader(source(given, transform), 4), DataLoader(source(given), 4, batch_transform=transform)):
        with pytest.raises(ValueError, match="'edge_index' of graph 5 gives"):
            list(loader)


def test_pyg_s_batch_transform_keeps_declarations_and_a_collate_fn_s_work():
    given = [Data(pos=torch.tensor([[0.0], [n]]), parent=torch.zeros(2, dtype=torch.int64)) for n in (2.0, 4.0)]
    declared = collate(given, {"parent": Field("node", "node")})
    (batch,) = DataLoader(declared, 2, batch_transform=PyG.Center())
    assert batch.parent.tolist() == [0, 0, 2, 2] and batch.pos[:, 0].tolist() == [-1, 1, -2, 2]

    def followed(samples):
        return Batch.from_data_list(samples, follow_batch=["pos"]).update({"flag": True})

    (batch,) = DataLoader(given, 2, collate_fn=followed, batch_transform=PyG.Center())
    assert batch.flag is True and batch.pos_ptr.tolist() == [0, 2, 4] and batch.pos[3] == 2
    (pair,) = DataLoader(given, 2, collate_fn=list, batch_transform=PyG.Center())
    assert_same(pair[1], PyG.Center()(given[1]))


@pytest.mark.parametrize("compose", [T.Compose, PyG.Compose])
def test_what_gets_the_whole_batch(compose):
    (dense,) = DataLoader([A(), B()], 2, batch_transform=PyG.ToDense())
    (counts,) = DataLoader([A(), B()], 2, batch_transform=compose([T.VirtualNode(), lambda batch: batch.ptr.tolist()]))
    assert dense.adj.shape == (5, 5) and counts == [0, 3, 7]
