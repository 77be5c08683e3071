"""torchdata's `StatefulDataLoader` loads a `GraphBatch`, and resumes a `BudgetSampler`."""

import copy

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from tdgraph import BudgetSampler, collate
from tests.graphs import molecules
from tests.loading.test_resume import labels


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_resumes_a_budget_in_its_epoch(workers):
    """Its last line fails if torchdata renames something that tdgraph/integrations/torchdata.py looks for."""
    graphs = collate(molecules(40))

    def make(epoch, state=None):
        sampler = BudgetSampler(graphs, 20, shuffle=True)
        sampler.set_epoch(epoch)
        loader = StatefulDataLoader(graphs, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
        loader.load_state_dict(state or {})
        return loader

    loader = make(2)
    batches = iter(loader)
    next(batches)
    state, rest = copy.deepcopy(loader.state_dict()), labels(batches)
    assert labels(make(0, copy.deepcopy(state))) == rest != []
    assert labels(make(3, loader.state_dict())) == labels(make(3))
    (state["_snapshot"]["_main_snapshot"] if workers else state)["_sampler_iter_state"] = None  # as with version 0.1.0
    assert labels(make(2, state)) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_loads_and_resumes(workers):
    graphs = collate(molecules())
    loader, resumed = (StatefulDataLoader(graphs, 4, True, collate_fn=collate, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert labels(resumed) == labels(batches) != []
