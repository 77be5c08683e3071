"""An epoch of shuffled batches that nothing is done with."""

import itertools

import torch
from torch_geometric.loader import DataLoader as PygLoader
from torch_geometric.transforms import AddSelfLoops

from benchmarks.timing import Table, assert_same, drain, seconds, times
from tdgraph import DataLoader
from tdgraph.kernels.memory import empty


def loaders(dataset, size, **options):
    """PyG's loader and ours, after the first batches of two epochs were compared."""
    pair = [
        kind(dataset, size, shuffle=True, generator=torch.Generator().manual_seed(0), **options)
        for kind in (PygLoader, DataLoader)
    ]
    for _ in range(2):
        for theirs, ours in itertools.islice(zip(*pair), 3):
            assert_same(ours, theirs)
    return pair


def copying(loader):
    """A function that copies as many bytes as an epoch has, in one piece a batch, out of a buffer of that size."""
    sizes = [
        sum(value.nbytes for store in batch.stores for value in store.values() if isinstance(value, torch.Tensor))
        for batch in loader
    ]
    pieces = torch.randint(255, (sum(sizes),), dtype=torch.uint8).split(sizes)
    return lambda: [empty(piece.shape, piece.dtype).copy_(piece).numel() for piece in pieces]


def per_batch(measured, loader):
    return {name: 1000 * each / len(loader) for name, each in measured.items()}


def later_epochs(datasets, settings):
    table = Table("Loading, later epochs (ms a batch)")
    for name in ("hiv", "NCI1", "REDDIT-BINARY", "DBLP_v1"):
        dataset = datasets.open(name)
        for size in settings.pick((32, 128, 1024), (128,)):
            theirs, ours = loaders(dataset, size)
            contenders = {"PyG": drain(theirs), "tdgraph": drain(ours), "floor": copying(ours)}
            ms = per_batch(settings.compare(contenders, rounds=3 if len(dataset) > 10_000 else 7, least=0.3), ours)
            gain, label = ms["PyG"] / ms["tdgraph"], datasets.label(name)
            ratios = {"gain": times(gain), "over floor": times(ms["tdgraph"] / ms["floor"])}
            table.add({"data set": label, "batch": size, **ms, **ratios})
            if size == 128:
                table.gains[label] = gain
    return table


def first_epochs(datasets, settings):
    table = Table("Loading, the first epoch with the building of the loader (ms a batch of 128)")
    for name in ("hiv", "NCI1", "REDDIT-BINARY", "DBLP_v1"):
        measured = {}
        for label, kind in (("PyG", PygLoader), ("tdgraph", DataLoader)):
            dataset = datasets.open(name)
            measured[label] = seconds(lambda: drain(kind(dataset, 128, shuffle=True))())  # noqa: B023
        ms = per_batch(measured, DataLoader(dataset, 128))
        table.add({"data set": datasets.label(name), **ms, "gain": times(ms["PyG"] / ms["tdgraph"])})
    return table


def other_paths(datasets, settings):
    table, hiv = Table(f"Loading {datasets.label('hiv')} in other ways (ms a batch of 128)"), datasets.open("hiv")
    transformed = datasets.open("hiv")[:8192]
    transformed.transform = AddSelfLoops("edge_attr", fill_value=0)
    cases = {
        "a Python list": (list(hiv), {}),
        "a transform on each graph": (transformed, {}),
        "2 persistent workers": (hiv, {"num_workers": 2, "persistent_workers": True}),
    }
    for label, (dataset, options) in cases.items():
        theirs, ours = loaders(dataset, 128, **options)
        ms = per_batch(settings.compare({"PyG": drain(theirs), "tdgraph": drain(ours)}, rounds=3), ours)
        table.add({"source": label, **ms, "gain": times(ms["PyG"] / ms["tdgraph"])})
        table.gains[label] = ms["PyG"] / ms["tdgraph"]
    return table


def run(datasets, settings):
    for measure in (later_epochs, first_epochs, other_paths):
        yield measure(datasets, settings)
