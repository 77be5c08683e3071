"""Converting rows into a data set, writing results back to it, and dense batches."""

import functools
import itertools
import tempfile
from pathlib import Path

import torch
import torch_geometric as pyg
from torch_geometric.utils import from_smiles

import tdgraph
from benchmarks.data import stored
from benchmarks.loading import copying, per_batch
from benchmarks.timing import Table, assert_same, drain, times
from tdgraph import DatasetWriter, GraphBatch, GraphDataset


def conversion(datasets, settings):
    count = settings.pick(2000, 8)
    if datasets.is_real("hiv"):
        rows, label = [each.smiles for each in datasets.open("hiv").shuffle()[:count]], "hiv's SMILES"
    else:
        rows, label = ["c1ccccc1" + "CC(=O)N" * (1 + at % 9) for at in range(count)], "generated SMILES"
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, str(at)) for at in itertools.count())

        def convert(workers):
            with DatasetWriter(path := next(paths), progress=False) as writer:
                writer.add(rows, convert=from_smiles, num_workers=workers)
            return path

        contenders = {"no workers": functools.partial(convert, 0), "2 workers": functools.partial(convert, 2)}
        expected = pyg.data.Batch.from_data_list([from_smiles(row) for row in rows])
        for each in contenders.values():
            assert_same(next(iter(tdgraph.DataLoader(GraphDataset.load(each()), count))), expected)
        ms = {name: 1000 * each for name, each in settings.compare(contenders, rounds=3, warm=True).items()}
    table = Table(f"Converting and saving {count:,} of {label} with `from_smiles` (ms)")
    return table.add({**ms, "gain": times(ms["no workers"] / ms["2 workers"])})


def writing_back(datasets, settings):
    ptr = GraphBatch.from_pyg(datasets.open("hiv")).ptr
    graphs = GraphBatch.from_packed(ptr, nodes={"x": torch.randn(int(ptr[-1]), 64)})
    # So many different batches that their rows do not stay in the cache.
    batches = [(ids, graphs[ids].x + 1) for ids in torch.randperm(len(graphs)).split(128)[:-1]]

    def gather():
        for ids, _ in batches:
            _ = graphs[ids].x

    def put():
        for ids, values in batches:
            graphs.put(ids, "x", values)

    put()
    assert all(graphs[ids].x.equal(values) for ids, values in batches)
    ms = per_batch(settings.compare({"gather": gather, "put": put}), batches)
    table = Table(f"Writing a field of 64 floats a node back to {datasets.label('hiv')} (ms a batch of 128)")
    return table.add({**ms, "over the gather": times(ms["put"] / ms["gather"])})


def dense_loading(datasets, settings):
    table = Table("Loading dense batches (ms a batch)")
    for name, nodes in settings.pick((("PROTEINS", 150), ("NCI1", 50)), (("NCI1", 50),)):
        dense = pyg.transforms.ToDense(nodes)
        dataset = stored(dense(each) for each in datasets.open(name) if each.num_nodes <= nodes)
        for size in settings.pick((32, 128), (32,)):
            theirs, ours = (
                kind(dataset, size, shuffle=True, generator=torch.Generator().manual_seed(0))
                for kind in (pyg.loader.DenseDataLoader, tdgraph.DenseDataLoader)
            )
            assert_same(next(iter(ours)), next(iter(theirs)))
            contenders = {"PyG": drain(theirs), "tdgraph": drain(ours), "floor": copying(ours)}
            ms = per_batch(settings.compare(contenders, rounds=7, least=0.2), ours)
            ratios = {"gain": times(ms["PyG"] / ms["tdgraph"]), "over floor": times(ms["tdgraph"] / ms["floor"])}
            table.add({"data set": datasets.label(name), "nodes": nodes, "batch": size, **ms, **ratios})
    return table


def dense_adjacency(datasets, settings):
    table = Table("`to_dense_adj` (ms a batch of 128)")
    for name, field in (("NCI1", None), ("PROTEINS", None), ("hiv", "edge_attr")):
        batch = next(iter(tdgraph.DataLoader(datasets.open(name), 128, shuffle=True)))
        arguments = batch.edge_index, batch.batch, field and batch[field].float()
        contenders = {
            "PyG": functools.partial(pyg.utils.to_dense_adj, *arguments),
            "tdgraph": functools.partial(tdgraph.nn.to_dense_adj, *arguments),
        }
        assert contenders["tdgraph"]().equal(contenders["PyG"]())
        ms = {kind: 1000 * each for kind, each in settings.compare(contenders).items()}
        label = datasets.label(name) + (f", with `{field}`" if field else "")
        table.add({"data set": label, **ms, "gain": times(ms["PyG"] / ms["tdgraph"])})
    return table


def run(datasets, settings):
    for measure in (conversion, writing_back, dense_loading, dense_adjacency):
        yield measure(datasets, settings)
