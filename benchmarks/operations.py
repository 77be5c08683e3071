"""Operations on a batch."""

import itertools

import torch
from tensordict import TensorDict
from torch_geometric.data import Batch

from benchmarks.timing import Table, assert_same, times
from tdgraph import DataLoader, GraphBatch, collate


def indexing(whole):
    """tensordict's indexing of the same jagged fields, and ours. Each call takes other graphs."""
    plain = TensorDict({**whole.nodes, **whole.edges, "y": whole.y}, batch_size=whole.batch_size).contiguous()
    choices = [torch.randperm(len(whole))[:128] for _ in range(300)]
    theirs, ours = plain[choices[0]], whole[choices[0]]
    for name, jagged in {**ours.nodes, **ours.edges}.items():
        assert torch.equal(theirs[name].values(), jagged.values()), name
    first, second = itertools.cycle(choices), itertools.cycle(choices)
    return lambda: plain[next(first)], lambda: whole[next(second)]


def edits(datasets, dataset, settings):
    table, whole = Table(f"Edits of 128 graphs of {datasets.label('hiv')} (µs)"), GraphBatch.from_pyg(dataset)
    choices = itertools.cycle([torch.randperm(len(whole))[:128] for _ in range(300)])
    ours = whole[next(choices)]
    theirs, x, mask = ours.to_pyg(), ours.x.clone(), torch.rand(ours.num_nodes) < 0.8
    assert torch.equal(ours.subgraph(mask).edge_index, theirs.subgraph(mask).edge_index)
    among, alone = DataLoader(dataset[:128], 128), DataLoader(dataset.copy(range(128)), 128)
    cases = [
        ("batch.x = x", "the same in PyG", lambda: setattr(theirs, "x", x), lambda: setattr(ours, "x", x)),
        ("subgraph", "the gather of the batch", lambda: whole[next(choices)], lambda: ours.subgraph(mask)),
        ("iter(loader) on a subset", "a data set of only those graphs", lambda: iter(alone), lambda: iter(among)),
    ]
    for name, beside, other, own in cases:
        us = {key: 1e6 * each for key, each in settings.compare({"tdgraph": own, "that": other}).items()}
        table.add(
            {
                "operation": name,
                "tdgraph": us["tdgraph"],
                "beside": beside,
                **us,
                "ratio": times(us["tdgraph"] / us["that"]),
            }
        )
    return table


def run(datasets, settings):
    dataset = datasets.open("hiv")
    table = Table(f"Operations on {datasets.label('hiv')} (µs)")
    for size in settings.pick((128, 1024), (128,)):
        graphs = list(dataset.shuffle()[:size])
        theirs, ours, half = Batch.from_data_list(graphs), collate(graphs), torch.randperm(size)[: size // 2]

        def rejoin(*batches):
            return Batch.from_data_list([graph for batch in batches for graph in batch.to_data_list()])

        cases = {
            "half the graphs": (lambda: Batch.from_data_list(theirs[half]), lambda: ours[half]),  # noqa: B023
            "half the graphs, as a Batch": (lambda: Batch.from_data_list(theirs[half]), lambda: ours[half].to_pyg()),  # noqa: B023
            "cat of two, as a Batch": (lambda: rejoin(theirs, theirs), lambda: torch.cat([ours, ours]).to_pyg()),  # noqa: B023
            "to_data_list": (theirs.to_data_list, ours.to_data_list),
            "from_pyg of a Batch": (theirs.to_data_list, lambda: GraphBatch.from_pyg(theirs)),  # noqa: B023
            "to_pyg": (lambda: Batch.from_data_list(graphs), ours.to_pyg),  # noqa: B023
        }
        assert_same(ours.to_pyg(), theirs)
        assert_same(GraphBatch.from_pyg(theirs).to_pyg(), theirs)
        assert_same(ours[half].to_pyg(), Batch.from_data_list(theirs[half]))
        assert_same(torch.cat([ours, ours]).to_pyg(), rejoin(theirs, theirs))
        assert_same(rejoin(ours), theirs)
        if size == 128:
            cases = {"index into the data set": indexing(GraphBatch.from_pyg(dataset)), **cases}
        for name, (peer, own) in cases.items():
            us = {key: 1e6 * each for key, each in settings.compare({"peer": peer, "tdgraph": own}).items()}
            table.add({"operation": name, "graphs": size, **us, "gain": times(us["peer"] / us["tdgraph"])})
            if size == 128 and name in ("index into the data set", "half the graphs, as a Batch", "to_data_list"):
                table.gains[name] = us["peer"] / us["tdgraph"]
    table.note = (
        "The peer is tensordict for the index, and PyG otherwise. PyG has no conversions, so `from_pyg` stands "
        "beside its `to_data_list`, and `to_pyg` beside its `from_data_list`."
    )
    yield table
    yield edits(datasets, dataset, settings)
