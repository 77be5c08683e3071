"""A field that is given to a `GraphDataset` reaches its graphs, its batches and its files."""

import pytest
import torch
from torch_geometric.data import Data

from tdgraph import DataLoader, Field, GraphDataset


def graphs(first=0, count=6):
    edge_index = torch.tensor([[0], [1]])
    return [
        Data(x=torch.full((2 + at % 3, 1), float(at)), edge_index=edge_index.repeat(1, 2), y=torch.tensor([at]))
        for at in range(first, first + count)
    ]


@pytest.fixture(params=["memory", "shards"])
def whole(request, tmp_path):
    if request.param == "memory":
        return GraphDataset(graphs())
    for name, first in (("a", 0), ("b", 3)):
        GraphDataset(graphs(first, 3)).save(tmp_path / name)
    return GraphDataset.load([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, -1), [4, 0, 5, 1, 3, 2], [5, 1], [1, 1, 4]])
def test_new_fields_follow_the_order_of_the_data_set(whole, chosen, tmp_path):
    dataset = whole[chosen]
    labels, loader = dataset.y.tolist(), DataLoader(dataset, 2)
    list(loader)
    with torch.inference_mode():
        dataset.pred = dataset.y * 10.0
    dataset.set_field("h", dataset.x + 1, "node")
    dataset.score = dataset.y.numpy() + 0.5
    dataset.tag = [f"g{label}" for label in labels]
    dataset.set_field("root", dataset.edge_index[1, ::2], Field("graph", points_to="node"))
    dataset.save(tmp_path / "saved")
    for batches in (loader, DataLoader(GraphDataset.load(tmp_path / "saved"), 2)):
        assert torch.cat([batch.y for batch in batches]).tolist() == labels
        for batch in batches:
            assert torch.equal(batch.pred, batch.y * 10.0) and torch.equal(batch.h, batch.x + 1)
            assert torch.equal(batch.score, batch.y.double() + 0.5) and torch.equal(batch["root"], batch.ptr[:-1] + 1)
            assert batch.tag == [f"g{label}" for label in batch.y.tolist()]
    assert not dataset.pred.is_inference() and "pred" not in whole[0] and whole.y.tolist() == list(range(6))


def test_the_other_fields_are_not_copied(whole):
    shuffled = whole.shuffle()
    shuffled.pred = torch.zeros(6)
    whole.y += 1
    assert sorted(shuffled.y.tolist()) == list(range(1, 7))


def test_replacing_and_deleting(whole):
    values = torch.arange(6.0, requires_grad=True)
    whole.pred = None
    whole.pred = whole.y = values
    whole.put([0], "pred", torch.tensor([9.0]))
    assert (whole[0].pred.item(), whole[0].y.item(), values[0].item()) == (9, 0, 0)
    assert whole.pred[0] == 9 and not whole.pred.requires_grad
    whole.y = None
    assert "y" not in whole[0]


def test_what_is_no_field(whole):
    whole.mean, whole.classes = torch.tensor(0.5), ["a", "b"]
    assert whole.mean == 0.5 and whole.classes == ["a", "b"] and "mean" not in whole[0]
    with pytest.raises(ValueError, match=r"'pred'.*5.*info\['pred'\]"):
        whole.pred = torch.ones(5)
    assert not hasattr(whole, "pred") and len(whole) == 6


def test_persistent_workers_are_started_anew():
    dataset = GraphDataset(graphs(), transform=lambda graph: graph)
    loader = DataLoader(dataset, 6, num_workers=1, persistent_workers=True)
    for value in (1.0, 2.0):
        dataset.pred = torch.full((6,), value)
        assert [batch.pred.tolist() for batch in loader] == [[value] * 6]
