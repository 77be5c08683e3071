"""Pooling, loading and training on a CUDA device. Without `--root` it needs no data files."""

import torch
import torch_geometric
from torch_geometric.loader import DataLoader as PygLoader

import tdgraph
from benchmarks import pooling
from benchmarks.data import offsets, sizes
from benchmarks.loading import per_batch
from benchmarks.timing import Table, assert_same, drain, times
from benchmarks.training import Model, plain_trainer, trainer
from tdgraph import BudgetSampler, DataLoader, GraphBatch, ops


def shapes(settings):
    count = settings.pick(40_000, 50)
    even = sizes(count, 25.5, 0.4)
    return {"even": even, "skewed": torch.cat([even[: count // 8], torch.tensor([25 * count]), even[: count // 8]])}


def bandwidth(settings, device):
    table = Table("Pooling large inputs, forward: bytes moved a second, as a share of a copy's")
    for label, lengths in shapes(settings).items():
        for width in (1, 3, 64, 256):
            ptr = offsets(lengths.repeat(max(settings.pick(128, 1) // width, 1))).to(device)
            x = torch.randn(int(ptr[-1]), width, device=device)
            calls = {name: lambda x=x, ptr=ptr, name=name: ops.segment_reduce(x, ptr, name) for name in ("sum", "max")}
            measured = settings.compare({"copy": x.clone, **calls})
            moved, rate = x.nbytes + ptr.nbytes + 4 * width * len(ptr), 2 * x.nbytes / measured.pop("copy")
            shares = {name: f"{moved / each / rate:.0%}" for name, each in measured.items()}
            table.rows.append({"sizes": label, "width": width, "copy, GB/s": rate / 1e9, **shares})
    return table


def loading(dataset, settings, device):
    theirs = PygLoader(dataset, 1024, shuffle=True)
    pinned = PygLoader(dataset, 1024, shuffle=True, pin_memory=True, num_workers=2, persistent_workers=True)
    ours = {
        "from the host": DataLoader(dataset, 1024, shuffle=True, device=device),
        "from the device": DataLoader(GraphBatch.from_pyg(dataset).to(device), 1024, shuffle=True),
    }
    for loader in ours.values():
        torch.manual_seed(0)
        expected = next(iter(theirs)).to(device)
        torch.manual_seed(0)
        assert_same(next(iter(loader)), expected)
    epochs = {
        "PyG": lambda: drain(batch.to(device) for batch in theirs)(),
        "PyG, pinned, 2 workers": lambda: drain(batch.to(device, non_blocking=True) for batch in pinned)(),
    }
    ms = per_batch(settings.compare(epochs | {name: drain(each) for name, each in ours.items()}, rounds=3), theirs)
    gains = {name: ms["PyG"] / ms[name] for name in ours}
    peers = {name: ms[name] for name in epochs}
    rows = [{"data set": name, **peers, "tdgraph": ms[name], "gain": times(gains[name])} for name in ours]
    return Table("Loading to the device (ms a batch of 1,024 molecules)", rows, gains)


def training(dataset, settings, device, **compile_options):
    graphs, model = GraphBatch.from_pyg(dataset).to(device), Model(dataset.num_features, 128, 4)
    # As many graphs a step as PyG's 128, on average.
    nodes, edges = (int(130 * total / len(graphs)) for total in (graphs.num_nodes, graphs.num_edges))
    sampler = BudgetSampler(graphs, nodes - 1, edges, 191, shuffle=True)
    loader = DataLoader(graphs, batch_sampler=sampler, pad_to={"nodes": nodes, "edges": edges, "graphs": 192})

    def loss(own, batch):
        errors = own.errors(batch, lambda h, *_: ops.segment_reduce(h, batch.ptr, "mean"))
        return (errors * batch.graph_mask).sum() / batch.graph_mask.sum()

    compiled, padded = torch.compile(loss, fullgraph=True, dynamic=False, **compile_options), next(iter(loader))
    real = GraphBatch.from_pyg(padded)[padded.graph_mask].to_pyg()
    expected = model.to(device).errors(real, torch_geometric.nn.global_mean_pool).mean()
    torch.testing.assert_close(compiled(model, padded).detach().clone(), expected, rtol=1e-3, atol=1e-3)
    epochs = {
        "PyG": plain_trainer(torch_geometric, model, dataset, 128, device),
        "tdgraph, eager": plain_trainer(tdgraph, model, dataset, 128, device),
        "tdgraph": trainer(model, loader, compiled, device),
    }
    ms = {name: 1000 * each for name, each in settings.compare(epochs, rounds=3).items()}
    gain = ms["PyG"] / ms["tdgraph"]
    return Table(
        "Training a GIN with CUDA graphs (ms an epoch)", [{**ms, "gain": times(gain)}], {"4 layers of 128": gain}
    )


def run(datasets, settings, device="cuda"):
    """The tests give the CPU as `device`, so that this code runs where no GPU is."""
    cells = {
        f"{label} × {width}": (lengths, width)
        for label, lengths in shapes(settings).items()
        for width in (1, 3, 64, 256)
    }
    yield pooling.tabulate("Pooling on the GPU, forward and backward (µs)", cells, settings, device)
    yield bandwidth(settings, device)
    yield loading(datasets.open("hiv"), settings, device)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    yield training(datasets.open("hiv"), settings, device, **options)
