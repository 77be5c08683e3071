"""What `tdgraph.internals` takes for granted. If one of these fails, another library has changed a private name."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_geometric
from tensordict import TensorClass, TensorDict
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric.data import Batch, Data, HeteroData

from tdgraph.internals import pyg, required, tensordict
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
    assert [flags.index(True) if any(flags) else None for flags in seen] == [None, 0, 0, 1, 1, 2]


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


@pytest.mark.parametrize(
    ("module", "name", "library"),
    [
        ("torch", "_assert_async", "torch"),
        ("torch_geometric.data.collate", "_collate", "torch-geometric"),
        ("tensordict", "TensorDict", "tensordict"),
    ],
)
def test_a_missing_name_is_reported_with_its_library_and_version(module, name, library, monkeypatch):
    version = importlib.import_module(module.partition(".")[0]).__version__
    monkeypatch.delattr(importlib.import_module(module), name)
    with pytest.raises(ImportError, match=f"{module}.{name}.* {library} {re.escape(version)} "):
        required.require_all()


def test_a_missing_module_or_attribute_of_an_instance_is_reported(monkeypatch):
    with pytest.raises(ImportError, match="torch_geometric.gone._name, .* torch-geometric"):
        required.require("torch_geometric.gone", "_name")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        required.require("not_installed", "_name")
    monkeypatch.setattr(HeteroData, "__init__", lambda self: vars(self).update(_global_store={}, _node_store_dict={}))
    with pytest.raises(ImportError, match="HeteroData._edge_store_dict, .* torch-geometric"):
        required.require_all()


def test_the_import_checks_the_names_before_it_uses_them():
    code = "import sys, torch_geometric; del sys.modules['torch_geometric.data.separate']._separate; import tdgraph"
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert f"._separate, which the installed torch-geometric {torch_geometric.__version__} " in result.stderr


def test_the_check_runs_no_tensor_operation():
    class Refuse(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            pytest.fail(f"{func} was called")

    with Refuse():
        required.require_all()
