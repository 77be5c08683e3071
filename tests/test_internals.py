"""What `tdgraph.internals` takes for granted. If one of these fails, another library has changed a private name."""

import inspect

import pytest
import torch
from tensordict import TensorClass, TensorDict
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric.data import Batch, Data

from tdgraph.internals import pyg, tensordict
from tdgraph.internals import torch as torch_names
from tests.graphs import CITES, WRITES, A, B, InMemory, assert_same, assert_same_value, citation, sample


def test_torch_tells_of_transforms_and_tracers():
    seen = []

    def look(x):
        seen.append((torch_names.is_transformed(), torch_names.is_traced(x), torch_names.is_batched(x)))
        return x + 1

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    with forward_ad.dual_level():
        look(torch.ones(2))
    make_fx(look)(torch.ones(2))
    with FakeTensorMode():
        look(torch.ones(2))
    x = torch.ones(2, requires_grad=True)
    x.register_hook(look)
    torch.autograd.grad(x * 2, x, torch.eye(2), is_grads_batched=True)
    assert [each.index(True) if any(each) else None for each in seen] == [None, 0, 0, 1, 1, 2]


def test_torch_counts_writes_through_views():
    tensor = torch.zeros(3)
    assert torch_names.version(tensor) == 0
    tensor[1:].add_(1)
    assert torch_names.version(tensor) == 1


def test_torch_odds_and_ends():
    assert torch_names.parse_to("cpu", torch.half, True) == (torch.device("cpu"), torch.half, True)
    assert torch_names.shared_bytes(9).is_shared() and torch_names.shared_bytes(9).shape == (9,)
    with pytest.raises(RuntimeError, match="the message"):
        torch_names.assert_on_device(torch.tensor(False), "the message")


def test_the_data_set_that_a_worker_shows():
    loader = torch.utils.data.DataLoader(
        [7],
        num_workers=1,
        worker_init_fn=lambda _: torch_names.set_worker_dataset("other"),
        collate_fn=lambda items: (items, torch.utils.data.get_worker_info().dataset),
    )
    assert list(loader) == [([7], "other")]


def test_tensordict_still_has_the_hooks():
    hooks = {name for name in vars(tensordict.Hooks) if name[0] == "_" and name[1] != "_"}

    class Plain(TensorClass):
        x: torch.Tensor

    plain = Plain(torch.ones(2), batch_size=[2])
    assert {name for name in hooks if not hasattr(plain, name)} == {"_root", "_adopt", "_derived"}
    assert {"prefix", "inplace", "like", "existsok"} <= set(inspect.signature(TensorDict._memmap_).parameters)
    made = tensordict.unchecked(torch.Size([2]), torch.device("cpu"))
    tensordict.entries(made)["x"] = plain.x
    assert made["x"] is plain.x and made.batch_size == (2,)


def private_state(data):
    return [set(vars(data)), *(set(vars(store)) for store in data.stores)]


@pytest.mark.parametrize("graphs", [[A(), B()], sample(citation, 2)])
def test_pyg_objects_are_built_whole(graphs):
    kind, real = type(graphs[0]), Batch.from_data_list(graphs)
    graph = pyg.build(kind, pyg.template(kind), pyg.mappings(graphs[0]))
    assert_same(graph, graphs[0])
    assert private_state(graph) == private_state(graphs[0])
    count, slices, incs = pyg.bookkeeping(real)
    stores = pyg.stores(real)
    books = [
        {
            store: {k: v for k, v in book.items() if k not in stores} if store is None else book[store]
            for store in stores
        }
        for book in (slices, incs)
    ]
    counts = {key: pyg.node_counts(store) for key, store in stores.items() if pyg.node_counts(store)}
    built = pyg.build_batch(kind, pyg.mappings(real), count, *books, counts)
    assert private_state(built) == private_state(real) and pyg.graph_class(built) is kind
    assert_same_value(built.to_data_list(), graphs)


def test_pyg_storages_and_collation():
    assert list(pyg.stores(citation())) == [None, "paper", "author", CITES, WRITES]
    assert pyg.only_mappings([Data(a=1)]) == [{"a": 1}]
    assert pyg.storage(InMemory([A(), B()])).x.shape == (5, 1)
    assert pyg.stand_in_storage(CITES).is_bipartite() is False
    value, slices, incs = pyg.collate_values("any", [torch.tensor([0]), torch.tensor([1, 2])], 0, [5, 9])
    assert (value.tolist(), slices.tolist(), incs.tolist()) == ([0, 6, 7], [0, 1, 3], [0, 5])
    assert pyg.separate_value("any", value, 1, slices, incs, Batch.from_data_list([A(), B()]), None).tolist() == [1, 2]
