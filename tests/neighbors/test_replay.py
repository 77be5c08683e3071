"""Models that search within their forward pass, under `capture`. tests/static has a sample for each rule."""

import math

import pytest
import torch

from tdgraph import neighbors
from tests.neighbors.test_search import batch_of, device  # noqa: F401
from tests.replays import (
    Calling,
    assert_same,
    assert_same_state,
    poisoned_padding,
    recordings,
    replays,
    tape_graphs,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CUTOFF = 2.0


class Potential(torch.nn.Module):
    """A learned pair energy on top of a repulsion, for one system or for several."""

    def __init__(self, cap=None):
        super().__init__()
        self.cap, self.pair = cap, torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.double()

    def forward(self, pos, cell, ptr=None, batch=None):
        index, shifts = neighbors.periodic_graph(pos, CUTOFF, cell, True, ptr, max_num_neighbors=self.cap)
        pos, strain = pos.detach().requires_grad_(), pos.new_zeros(3, 3, requires_grad=True)
        vectors = neighbors.edge_vectors(pos + pos @ strain, index, shifts, cell + cell @ strain, batch)
        lengths = vectors.norm(dim=1, keepdim=True)
        energy = ((self.pair(lengths) + 1 / lengths) * (CUTOFF - lengths).square()).sum()
        gradient, virial = torch.autograd.grad(energy, (pos, strain), create_graph=self.training)
        return energy, -gradient, virial, index.shape[1]


def dynamics(model, steps, side=3):
    """Velocity Verlet from a warm cubic crystal. Yields the positions and the model's results at each step."""
    pos = 1.4 * torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 3)
    velocity = torch.randn(pos.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    cell, step = 1.4 * side * torch.eye(3, dtype=torch.float64), 0.02
    results = model(pos, cell)
    for _ in range(steps):
        velocity = velocity + step / 2 * results[1]
        pos = pos + step * velocity
        results = model(pos, cell)
        velocity = velocity + step / 2 * results[1]
        yield pos, *results


@pytest.mark.parametrize("mode", ["padded", "captured"])
def test_molecular_dynamics_with_frozen_weights(mode):
    with tape_graphs(), poisoned_padding():
        plain, mine = twins(Potential().eval().requires_grad_(False), mode)
        expected, found = list(dynamics(plain, 60)), list(dynamics(mine, 60))
    assert_same(found, expected)
    assert len({state[-1] for state in expected}) > 10
    assert replays(mine) == 59 and recordings(mine) == 1


def crystals(count, side):
    sizes = torch.randint(2, 6, (count,))
    cell = side * (torch.eye(3) + 0.1 * torch.randn(count, 3, 3)).double()
    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    return side * torch.rand(int(ptr[-1]), 3, dtype=torch.float64), cell, ptr, batch_of(sizes.tolist())


@pytest.mark.parametrize("cap", [None, 9])
def test_training_on_forces_and_stress_as_the_edges_outgrow_their_capacity(cap):
    """Neither three systems nor one needs a recording of its own, though `pbc` and `cell` could be misread then."""
    plain, mine = twins(Potential(cap))
    for count, side in [(4, 3.0), (5, 3.0), (3, 3.0), (4, 1.7), (2, 1.3), (4, 3.0)]:
        given = crystals(count, side)
        results = [model(*given) for model in (mine, plain)]
        for energy, forces, virial, _ in results:
            (energy + forces.square().mean() + virial.square().mean()).backward()
        assert_same(*results)
        assert_same_state(mine, plain)
    assert replays(mine) == 4 and recordings(mine) == 1


def chained(_, pos, batch):
    kept = neighbors.fps(pos, batch, 0.7, random_start=False)
    index = neighbors.radius_graph(pos[kept], 1.0, batch[kept])
    return kept, *neighbors.triplets(index, len(kept))


def test_searches_that_overflow_one_after_another(device):  # noqa: F811
    plain, mine = twins(Calling(chained))
    with poisoned_padding():
        for sizes, spread in [([4, 5], 1.5), ([6, 5], 1.5), ([7, 4], 0.1), ([3, 5], 99)]:
            given = spread * torch.rand(sum(sizes), 3, device=device), batch_of(sizes).to(device)
            assert_same(mine(*given), plain(*given))
    assert replays(mine) == 2


@pytest.mark.parametrize(
    ("place", "entry", "value", "message"),
    [
        (0, (3, 1), math.nan, "'pos' of graph . is not finite"),
        (1, (1, 2), 0, "'cell' of graph 1 is singular"),
        (2, -1, 7, "ptr"),
        (2, 0, 1, "ptr must run from 0"),
    ],
)
def test_a_bad_crystal_gives_the_plain_error(place, entry, value, message):
    plain, mine = twins(Potential())
    for count in (4, 5, 4):
        mine(*crystals(count, 3.0))
    given = crystals(4, 3.0)
    assert_same(mine(*given), plain(*given))
    given[place][entry] = value
    with pytest.raises(ValueError, match=message):
        mine(*given)
    assert replays(mine) == 2


@pytest.mark.parametrize("size", [None, 2])
def test_a_bad_cloud_gives_the_plain_error(size):
    _, mine = twins(Calling(lambda _, pos, batch: neighbors.knn_graph(pos, 2, batch, batch_size=size)))
    for sizes in ([4, 5], [6, 5], [5, 5]):
        mine(pos := torch.rand(sum(sizes), 3), batch := batch_of(sizes))
    assert replays(mine) == 1
    cases = [(pos, batch.flip(0), "must be sorted"), (pos, batch - 1, "not negative"), (pos / 0, batch, "not finite")]
    for *given, message in cases + [(pos, batch * 2, "batch_size is 2")] * bool(size):
        with pytest.raises(ValueError, match=message):
            mine(*given)


def test_a_radius_in_a_buffer_is_followed():
    model = Calling(lambda self, pos: neighbors.radius_graph(pos, self.radius))
    model.register_buffer("radius", torch.tensor(0.5))
    plain, mine = twins(model)
    for call, count in enumerate([9, 11, 10, 10, 9]):
        for twin in (plain, mine):
            twin.radius.fill_(0.5 if call < 3 else 0.75)
        assert_same(mine(pos := torch.rand(count, 3)), plain(pos))
    assert replays(mine) == 2


def test_each_replay_draws_a_new_start():
    _, mine = twins(Calling(lambda _, pos: neighbors.fps(pos, ratio=0.25)))
    pos = torch.rand(12, 3)
    samples = [mine(pos) for _ in range(30)]
    assert replays(mine) == 28 and len({int(chosen[0]) for chosen in samples}) > 6
    assert all(chosen[1] == (pos - pos[chosen[0]]).norm(dim=1).argmax() for chosen in samples)
