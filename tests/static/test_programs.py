"""Seeded random programs, in which rules, passes and writes through views meet, against their plain run."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.static.test_rules import check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spread(t, a, b):
    """[N, 4] from [M, 4]."""
    return t.x.new_zeros(len(t.x), 4).index_add(0, t.index, a)


def write(t, a, b):
    a = a * 1
    view = a[1:, ::2]
    a[-1] = b[0]
    view.mul_(2)
    return a


def dense(t, a, b):
    weights = (a @ t.y.t()).view(-1).tanh().view(len(a), -1)
    return weights.softmax(1) @ t.y


# Each step takes two tensors of one set, and names the set of its result: "n", "m", or "" for the same.
STEPS = [
    ("", "", lambda t, a, b: a + b * t.v),
    ("", "", lambda t, a, b: a * b - 1),
    ("", "", lambda t, a, b: a / (b.abs() + 1)),
    ("", "", lambda t, a, b: F.linear(a, t.w, t.v)),
    ("", "", lambda t, a, b: F.silu(a @ t.w.t())),
    ("", "", lambda t, a, b: a.relu() + b.sigmoid()),
    ("", "", lambda t, a, b: a.tanh() * b[:, :1]),
    ("", "", lambda t, a, b: F.batch_norm(a + t.v, None, None, t.v, t.w[0], True, eps=0.1).relu()),
    ("", "", lambda t, a, b: F.layer_norm(a, (4,), t.v, eps=0.1)),
    ("", "", lambda t, a, b: a - b.mean(0) + a.logsumexp(0) / len(a)),
    ("", "", lambda t, a, b: a @ (a.t() @ b).tanh()),
    ("", "", lambda t, a, b: torch.cat([a[:, :1], b[:, 1:]], 1)),
    ("", "", lambda t, a, b: torch.cat([a[2:], b[:2]])),
    ("", "", lambda t, a, b: torch.stack([a, b]).cumsum(1).sum(0) / 4),
    ("", "", lambda t, a, b: a.flip(0).t().reshape(-1, 4)),
    ("", "", lambda t, a, b: a + b[b[:, 0] > 0.123].sum(0)),
    ("", "", lambda t, a, b: a.masked_fill(b > 0.321, 0.5)),
    ("", "", write),
    ("", "", dense),
    ("n", "m", lambda t, a, b: a[t.other]),
    ("n", "m", lambda t, a, b: a.index_select(0, t.index) * b[t.other][:, :1]),
    ("m", "n", spread),
    ("n", "n", lambda t, a, b: spread(t, a[t.other] * t.y[:, 1:2], None)),
    ("n", "n", lambda t, a, b: a.new_zeros(int(t.batch.max()) + 1, 4).index_add(0, t.batch, a)[t.batch]),
]


def program(seed):
    rng, sets, steps = random.Random(seed), ["n", "m"], []
    while len(steps) < 10:
        needs, gives, step = rng.choice(STEPS)
        kind = needs or rng.choice("nm")
        places = [at for at, other in enumerate(sets) if other == kind]
        steps.append((step, places[-1], rng.choice(places)))
        sets.append(gives or kind)
    outputs = [-1, *rng.sample(range(2, 11), 2)]

    def run(t):
        values = [t.x, t.y]
        for step, first, second in steps:
            values.append(step(t, values[first], values[second]))
        return [values[at] for at in outputs]

    return run


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(seed):
    assert check(program(seed))
