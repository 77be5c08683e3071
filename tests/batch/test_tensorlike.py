"""A GraphBatch beside a plain list of graphs."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorClass, is_tensorclass
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, global_mean_pool

from tdgraph import Field, GraphBatch, collate
from tests.graphs import KINDS, A, B, E, L, assert_holds, assert_same, assert_shared_offsets, molecules, sample

INDICES = [
    slice(2, 5),
    slice(None, None, 2),
    slice(None, None, -1),
    slice(5, 2),
    slice(-3, 100),
    [],
    [3, -1, 3, 0],
    np.array([8, 1], np.int32),
    torch.tensor([7, 2, 2]),
    torch.arange(9) % 3 == 0,
    [False] * 9,
    range(1, 4),
    (slice(1, 3), ...),
    ...,
]


@pytest.mark.parametrize("kind", KINDS)
def test_indexing(kind, every_gather):
    graphs = sample(kind)
    batch = collate(graphs)
    for index in INDICES:
        numbers = np.arange(9)[index.numpy() if isinstance(index, torch.Tensor) else index]
        assert_holds(batch[index], [graphs[at] for at in numbers])


def test_an_int_gives_a_single_graph():
    batch = collate([A(y=torch.ones(1)), B(y=torch.zeros(1))])
    for index in (1, -1, np.int64(1), torch.tensor(1), (1,)):
        graph = batch[index]
        assert graph.batch_size == () and graph.edge_index.tolist() == [[0, 1], [1, 2]]
    assert (graph.nodes["x"].shape, graph.graphs["y"].shape, graph.y.shape) == ((3, 1), (), (1,))
    assert graph.unsqueeze(0).batch_size == (1,) and graph[None].squeeze().batch_size == ()


@pytest.mark.parametrize("index", [2, -3, [0, 2], [0.0], [True], [[0]], (0, 0), None, torch.ones(2, dtype=torch.uint8)])
def test_bad_indices(index):
    with pytest.raises(IndexError):
        collate([A(), B()])[index]


def test_slices_are_views_and_other_indices_copy():
    batch = collate([A(), B(), L()])
    assert batch[1:3].ptr.tolist() == [0, 3, 4] and batch[1:3].edge_index.tolist() == [[0, 1], [1, 2]]
    for view in (batch[1:], batch.split([1, 2])[1], batch.chunk(3)[1], batch[1]):
        assert view.x.data_ptr() == batch.x[2:].data_ptr()
    batch[[1]].x.zero_()
    assert batch.x.sum() == 70


@pytest.mark.parametrize("kind", KINDS)
def test_split_cat_and_stack(kind):
    graphs = sample(kind)
    batch, reference = collate(graphs), torch.arange(9)
    for cut in (
        lambda x: x.split(4),
        lambda x: torch.split(x, [0, 7, 2]),
        lambda x: x.chunk(4),
        lambda x: x[:0].chunk(2),
    ):
        assert list(map(len, cut(batch))) == list(map(len, cut(reference)))
    assert_holds(torch.cat(batch.split(4)), graphs)
    assert_holds(torch.cat([batch[:0], collate(graphs[5:]), collate([]), collate(graphs[:1])]), graphs[5:] + graphs[:1])
    assert_holds(torch.stack(batch.unbind()), graphs)
    assert_holds(torch.stack([GraphBatch.from_pyg(data) for data in graphs]), graphs)


def test_joins_that_make_no_sense():
    batch = collate([A(), B()])
    with pytest.raises(ValueError, match=r"Use torch\.cat"):
        torch.stack([batch, batch])
    with pytest.raises(ValueError, match=r"Use torch\.stack"):
        torch.cat([batch[0], batch[1]])
    with pytest.raises(IndexError, match="dim=1"):
        torch.cat([batch, batch], 1)
    with pytest.raises(ValueError, match="do not add up"):
        batch.split([1, 2])


def through_a_file(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "to": lambda batch: batch.to("cpu", copy=True),
    "clone": torch.clone,
    "consolidate": lambda batch: batch.consolidate(),
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "save": lambda batch: through_a_file(batch.consolidate()),
    "deepcopy": copy.deepcopy,
    "apply": lambda batch: batch.apply(torch.clone),
    "named_apply": lambda batch: batch.named_apply(lambda name, leaf: leaf.clone()),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("kind", KINDS)
def test_copies(how, kind):
    graphs = sample(kind)
    assert_holds(COPIES[how](collate(graphs)), graphs)
    assert_same(COPIES[how](collate(graphs)[2]).to_pyg(), graphs[2])
    assert_holds(COPIES[how](collate(graphs)[:0]), [])


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_copies_share_offsets_and_no_memory(how, mode):
    graphs = molecules()
    batch = collate(graphs)
    with mode():
        other = COPIES[how](batch)
        assert type(other) is GraphBatch
        assert_shared_offsets(other)
        assert (other.nodes["x"][..., :3] + other.nodes["pos"]).values().shape == other.pos.shape
        other.x.zero_()
    assert_holds(batch, graphs)


def test_a_pickle_of_the_first_release_opens():
    batch = pickle.loads((Path(__file__).parents[1] / "data" / "batch-1.pickle").read_bytes())
    assert_holds(batch, [A(name="a", parts=[torch.ones(1)]), B(name="b", parts=[torch.ones(4)])])


def test_consolidate_makes_one_block():
    batch = collate(molecules())
    assert batch.consolidate().is_consolidated() and not batch.is_consolidated()


def test_casts_touch_floating_fields_only():
    batch = collate(molecules())
    for other, dtype in (
        (batch.half(), torch.half),
        (batch.to(torch.double), torch.double),
        (batch.float(), torch.float),
    ):
        assert {other.x.dtype, other.pos.dtype, other.y.dtype} == {dtype}
        assert {other.edge_index.dtype, other.edge_attr.dtype, other.ptr.dtype} == {torch.int64}
    with pytest.raises(TypeError, match="floating"):
        batch.to(torch.int32)
    with pytest.raises(TypeError, match="'edge_index' is an index"):
        batch.apply(lambda leaf: leaf.float())


def test_another_device_needs_no_values():
    batch = collate(molecules())
    moved = batch.to("meta")
    assert moved.device.type == moved.x.device.type == moved.batch.device.type == moved.edge_index.device.type == "meta"
    assert batch.device.type == "cpu" and moved[[3, 1]].num_nodes == batch[[3, 1]].num_nodes
    assert moved.to_pyg().edge_index.shape == batch.edge_index.shape


def test_apply():
    batch = collate([A(), B()])
    centred = batch.named_apply(
        lambda path, x: x - x.mean(1, keepdim=True) if path == ("nodes", "x") else x, nested_keys=True
    )
    assert centred.x.flatten().tolist() == [-0.5, 0.5, -10, 0, 10]
    assert batch.apply(lambda a, b: a + b if a.is_floating_point() else a, batch.clone()).x.sum() == 126
    assert batch.named_apply(lambda name, leaf: None if name == "x" else leaf)[1].to_pyg().num_nodes == 3
    assert batch.apply(lambda leaf: None) is None
    with pytest.raises(ValueError, match="'edge_index' of graph 0 holds 2"):
        batch.apply(lambda leaf: leaf * 2)


def test_gradients_flow():
    x = torch.arange(5.0, requires_grad=True)
    batch = GraphBatch.from_packed(torch.tensor([0, 2, 5]), nodes={"x": x})
    with torch.no_grad():
        batch.nodes  # noqa: B018
    joined = torch.cat([batch[[1, 1]], batch[:1], torch.stack([batch[0]])]).clone().consolidate()
    (first,) = torch.autograd.grad(joined.pool(joined.x**3).sum(), x, create_graph=True)
    assert first.tolist() == (6 * x**2).tolist()
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == (12 * x).tolist()
    assert torch.autograd.grad(batch.nodes["x"].values().sum(), x)[0].tolist() == [1] * 5
    assert not batch.detach().x.requires_grad


@pytest.mark.parametrize("made_inside", [False, True])
def test_inference_mode(made_inside):
    graphs = molecules()
    with torch.inference_mode(made_inside):
        batch = collate(graphs)
    with torch.inference_mode():
        assert_holds(torch.cat([batch[:5], batch[list(range(5, 12))]]), graphs)
        assert_shared_offsets(batch)
        assert batch.pool("x").shape == (12, 4) and batch.batch.shape == batch.x.shape[:1]
        edge_index = batch.edge_index
    weight = torch.ones(batch.num_nodes, requires_grad=True)
    weight[edge_index[0]].sum().backward()  # what was cached in inference mode can still be saved for backward


@pytest.mark.parametrize("graphs", [[E()], [E(), A(), E(), L()], [Data(num_nodes=3), Data(num_nodes=0)], []])
def test_degenerate_graphs(graphs):
    batch = collate(graphs)
    for other in (
        batch,
        batch.clone(),
        torch.cat(batch.chunk(2)),
        batch[list(range(len(graphs)))],
        batch.apply(torch.clone),
    ):
        assert_holds(other, graphs)
    assert batch.pool(torch.ones(batch.num_nodes)).tolist() == [data.num_nodes for data in graphs]
    assert batch.to_pyg().num_graphs == len(graphs) and batch.validate() and repr(batch)
    assert batch.to_tensordict().batch_size == (len(graphs),)


def test_a_pyg_model_takes_it():
    batch, conv = collate(molecules()), GCNConv(4, 2)

    def model(data):
        return global_mean_pool(conv(data.x, data.edge_index, data.edge_weight), data.batch, data.num_graphs)

    assert torch.equal(model(batch), model(batch.to_pyg()))
    assert (batch.num_node_features, batch.num_edge_features) == (4, 2)


def test_the_tensorclass_side():
    batch = collate(molecules(), {"pos": Field("node")})
    assert is_tensorclass(batch) and isinstance(batch, TensorClass)
    assert batch.nodes["x"].layout == torch.jagged and batch.nodes["x"].offsets() is batch.ptr
    assert batch.edges["edge_index"].shape[::2] == (12, 2)
    assert batch.graphs["y"] is batch.y and batch.graphs["name"] == batch.name
    assert batch.get(("nodes", "x")) is batch.nodes["x"]


def test_refusals():
    batch = collate([A(), B()])
    for refused in (
        lambda: batch.reshape(1, 2),
        lambda: batch.sum(),
        lambda: batch.int(),
        lambda: GraphBatch.from_h5("f"),
    ):
        with pytest.raises(NotImplementedError, match="not supported for graphs"):
            refused()
    for refused in (lambda: batch + 1, lambda: batch == batch.clone(), lambda: torch.flatten(batch), GraphBatch):
        with pytest.raises(TypeError):
            refused()
    with pytest.raises(TypeError, match="subclassed"):
        type("Mine", (GraphBatch,), {})
    with pytest.raises(AttributeError, match="no field 'z'. Its fields are 'x', 'edge_index'"):
        batch.z  # noqa: B018


@pytest.mark.parametrize("name", ["norm", "type", "data", "size", "split", "names", "values", "to"])
def test_fields_named_like_attributes(name):
    graphs = [A(), B()]
    for data in graphs:
        data[name] = data.x * 2
    batch = collate(graphs)[[0, 1]]
    assert torch.equal(batch[name], batch.x * 2) and torch.equal(batch.nodes[name].values(), batch.x * 2)
    if name in ("norm", "type", "data"):
        assert getattr(batch, name) is batch[name]
    else:
        with pytest.raises(AttributeError, match=f"use batch.'{name}'"):
            setattr(batch, name, batch.x)


def test_repr():
    assert repr(collate([A(y=1, name="a"), B(y=2, name="b")])) == (
        "GraphBatch(2 graphs on cpu\n"
        "  5 nodes: x float32[5, 1]\n"
        "  3 edges: edge_index int64[2, 3]\n"
        "  graphs: y int64[2], name str)"
    )


@pytest.mark.gpu
def test_on_a_gpu():
    graphs = molecules()
    batch = collate(graphs).pin_memory()
    assert batch.x.is_pinned()
    moved = batch.to("cuda", non_blocking=True)
    moved[[0]].to_pyg()
    torch.cuda.set_sync_debug_mode("error")
    try:
        chosen = torch.cat([moved[[5, 2]], moved[7:9]])
        pooled = chosen.pool("x"), chosen.edge_index, chosen.batch, chosen.num_nodes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_holds(chosen.cpu(), [graphs[at] for at in (5, 2, 7, 8)])
    torch.testing.assert_close(pooled[0].cpu(), chosen.cpu().pool("x"))
