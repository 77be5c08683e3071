"""examples/potential.py on few crystals."""

import re

from tests.test_examples import figures, run  # noqa: F401


def test_it_learns_and_relaxes_by_replays(run):  # noqa: F811
    out = run("potential", mode="padded", graphs=60, epochs=25, batch_size=8, steps=20)
    for name in ("energy", "force", "stress"):
        error, baseline = figures(out, f"held-out {name} MAE")
        assert error < baseline / 2
    after, before = figures(out, "relaxed, EMT's mean force")
    assert after < before / 4 and re.search(r"energy of an atom changes by -\d", out)
    for label in ("Training", "Evaluation"):
        calls, replayed, _ = figures(out, label)
        assert replayed >= calls - 3 > 10
