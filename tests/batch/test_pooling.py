import pytest
import torch
from torch_geometric.utils import to_dense_batch

from tdgraph import collate
from tests.graphs import A, B, E, mixed, molecules, sample


def test_an_empty_graph_has_its_row(device):
    results = collate([A(), B(), E()]).to(device).pool("x", ("sum", "mean", "max"))
    assert [result.flatten().tolist() for result in results] == [[3, 60, 0], [1.5, 20, 0], [2, 30, 0]]


def test_any_set():
    graphs = sample(mixed)
    batch = collate(graphs)
    assert batch.pool(torch.ones(batch.num_edges), level="edge").tolist() == [data.num_edges for data in graphs]
    assert batch.pool(torch.ones(batch.face.shape[1]), level="face").tolist() == [data.face.shape[1] for data in graphs]
    torch.testing.assert_close(batch.pool("edge_label"), torch.stack([data.edge_label.sum() for data in graphs]))
    assert torch.equal(batch.broadcast("whole", "edge"), batch.batch[batch.edge_index[0]])


def test_bad_arguments():
    batch = collate([A(name="a"), B(name="b")])
    with pytest.raises(ValueError, match=r"shape \[3\], but the batch has 5 nodes"):
        batch.pool(torch.ones(3))
    with pytest.raises(ValueError, match="'x' belongs to the nodes"):
        batch.pool("x", level="edge")
    with pytest.raises(ValueError, match="2 graphs"):
        batch.broadcast(batch.x)
    for name in ("name", "nope"):
        with pytest.raises(KeyError, match=name):
            batch.pool(name)


def test_segments():
    segments = collate([A(), E(), B()]).segments()
    assert (segments.lengths.tolist(), segments.max_length) == ([2, 0, 3], 3)
    assert (segments.index.tolist(), segments.position.tolist()) == ([0, 0, 2, 2, 2], [0, 1, 0, 1, 2])
    assert segments.cu_seqlens.dtype == torch.int32 and segments.cu_seqlens.tolist() == [0, 2, 2, 5]


def test_to_dense_and_back():
    batch = collate(molecules())
    padded, mask = batch.segments().to_dense(batch.x, -1)
    expected = to_dense_batch(batch.x, batch.batch, -1, batch_size=12)
    assert torch.equal(padded, expected[0]) and torch.equal(mask, expected[1])
    assert torch.equal(batch.segments().from_dense(padded), batch.x)
    with pytest.raises(ValueError, match="more than the padded length 2"):
        batch.segments().to_dense(batch.x, length=2)


@pytest.mark.parametrize("with_leaves", [False, True])
def test_one_graph_under_compile(with_leaves):
    def model(batch):
        h = batch.x.index_add(0, batch.edge_index[1], batch.x[batch.edge_index[0]])
        return batch.pool(h - batch.broadcast(batch.pool(h, "mean")), "max") + batch.pool("x") + batch.batch.sum()

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    for count in (12, 9, 20):
        batch = collate(molecules(count))
        if with_leaves:
            assert batch.nodes["x"].is_nested
        torch.testing.assert_close(compiled(batch), model(batch))
