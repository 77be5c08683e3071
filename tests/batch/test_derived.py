"""What is kept between calls goes stale, and the short ways of editing give what the long ones do."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from tdgraph import GraphBatch, collate
from tdgraph.ops.derived import Derived
from tdgraph.packed.pad import Padding
from tdgraph.packed.select import Selector
from tests.graphs import KINDS, A, B, assert_same, citation, molecules, sample


def test_the_rule():
    cache, source, calls = Derived(), torch.ones(2), []

    def fetch(source):
        return cache.fetch("double", [source], lambda: calls.append(1) or source * 2)

    assert fetch(source) is fetch(source) and len(calls) == 1
    source[:1].add_(1)
    assert fetch(source).tolist() == [4, 2]
    fetch(source).zero_()
    assert fetch(source).tolist() == [4, 2] and len(calls) == 3
    assert fetch(torch.zeros(2)).tolist() == [0, 0]
    with torch.inference_mode():
        source = torch.ones(2)
        fetch(source)
        assert fetch(source.add_(1)).tolist() == [4, 4]


def test_a_write_to_an_index_is_seen_in_inference_mode():
    with torch.inference_mode():
        batch = collate([A(), B()])
        assert batch.edge_index[1].tolist() == [1, 3, 4]
        batch.edges["edge_index"].values()[:, 1] = 0
        held = batch.edge_index
        assert held[1].tolist() == [0, 2, 2] and batch.edge_index is held
        held[0, 0] = 1
        with pytest.raises(RuntimeError, match="changed in place"):
            batch.to_pyg()


@pytest.mark.parametrize("flat", [False, True])
def test_two_batches_through_one_buffer(every_gather, flat):
    graphs, padding = molecules(), Padding(30, 40, 5)
    gather = Selector([collate(graphs)._current()], flat)
    out = gather(np.array([0, 1, 2]), None, padding)
    nodes, cache = out.segments["node", None], Derived()

    def tensors():
        return [*out.tensors().values(), nodes.ptr, *[nodes.index] * flat]

    def derived():
        return [cache.fetch(at, [tensor], tensor.clone) for at, tensor in enumerate(tensors())]

    batch, addresses = GraphBatch._of(out), [tensor.data_ptr() for tensor in tensors()]
    for index in ([5, 3], [7, 8, 9, 11]):
        derived(), batch.batch, flat or (batch.edge_index, batch[[0]])
        assert gather(np.array(index), None, padding, out) is out
        assert [tensor.data_ptr() for tensor in tensors()] == addresses
        assert all(map(torch.equal, derived(), tensors()))
        expected = collate([graphs[at] for at in index]).pad_to(30, 40, 5)
        assert torch.equal(out.columns[None, "edge_index"] if flat else batch.edge_index, expected.edge_index)
        assert all(torch.equal(batch[name], expected[name]) for name in ("x", "batch", "ptr", "node_mask"))
        assert batch.name == expected.name and (flat or torch.equal(batch[[1]].x, graphs[index[1]].x))


def test_a_buffer_that_does_not_fit(every_gather):
    gather = Selector([collate([A(), B()])._current()])
    out = gather(np.array([0]))
    with pytest.raises(ValueError, match="out has 2 nodes, but the result has 3"):
        gather(np.array([1]), out=out)
    out.columns[None, "x"] = torch.zeros(2, 1, dtype=torch.float16)
    with pytest.raises(ValueError, match="'x' of out must be a contiguous torch.float32"):
        gather(np.array([0]), out=out)


@pytest.mark.parametrize("kind", KINDS)
def test_replacing_one_field_equals_set_fields(kind):
    short = collate(sample(kind))
    long = short.clone()
    for key, column in short._current().tensors().items():
        if len(key) == 2:
            name = key[1] if key[0] is None else key
            value = short[name].clone() if column.dtype is torch.int64 else torch.ones_like(column)
            short[name] = value
            long.set_fields({name: value})
    assert short._current().schema == long._current().schema
    assert_same(short.to_pyg(), long.to_pyg())


def test_subgraph_on_kernels_and_in_torch(monkeypatch):
    for graphs in (molecules(40), sample(citation, 20)):
        batch, results = collate(graphs), []
        is_typed = "x" not in batch
        mask = {"paper": torch.rand(batch["paper"].num_nodes) < 0.7} if is_typed else torch.rand(batch.num_nodes) < 0.7
        for backend in ("numba", "torch"):
            monkeypatch.setenv("TDGRAPH_BACKEND", backend)
            results.append(Batch.from_data_list(batch.subgraph(mask).to_data_list()))
        assert_same(*results)
