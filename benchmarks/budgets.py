"""How full the batches of a `BudgetSampler` are, and what planning an epoch costs."""

import itertools

import torch

from benchmarks.data import offsets, sizes
from benchmarks.timing import Table, times
from tdgraph import BudgetSampler, GraphBatch

BUDGET = 2048


def run(datasets, settings):
    table = Table(f"Mean fill of a budget of {BUDGET:,} nodes, without each epoch's last batch")
    for name in ("PROTEINS", "hiv"):
        dataset = datasets.open(name)
        lengths, fills = GraphBatch.from_pyg(dataset).segments().lengths, []
        sampler = BudgetSampler(dataset, max_nodes=BUDGET, shuffle=True)
        for epoch in range(settings.pick(20, 1)):
            sampler.set_epoch(epoch)
            assert sorted(itertools.chain(*sampler)) == list(range(len(dataset)))
            fills.append(torch.stack([lengths[batch].sum() / BUDGET for batch in sampler][:-1]).mean())
        fills = torch.stack(fills)
        table.add(
            {"data set": datasets.label(name), "mean": f"{fills.mean():.1%}", "worst epoch": f"{fills.min():.1%}"}
        )
    yield table

    count = settings.pick(10_000_000, 10_000)
    sampler = BudgetSampler(GraphBatch.from_packed(offsets(sizes(count, 25.5, 0.4))), BUDGET, shuffle=True)
    epochs = itertools.count()

    def plan():
        sampler.set_epoch(next(epochs))
        next(iter(sampler))

    ms = {
        name: 1000 * each
        for name, each in settings.compare({"plan": plan, "randperm": lambda: torch.randperm(count)}, 5).items()
    }
    yield Table(f"Planning an epoch of {count:,} graphs (ms)").add({**ms, "ratio": times(ms["plan"] / ms["randperm"])})
