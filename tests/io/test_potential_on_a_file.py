"""examples/potential.py on a file of crystals and molecules, in which some labels are missing."""

import runpy
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT

from tests.test_examples import EXAMPLES, figures


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["potential", *command.split()])
        runpy.run_path(str(EXAMPLES / "potential.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def write_frames():
    """Dimers, of which every third is in a box and has a stress. The energies are far from 0, as those of DFT are."""
    images = []
    for at, length in enumerate(np.random.default_rng(0).uniform(1.9, 2.8, 40)):
        atoms = Atoms("Cu2", [(0, 0, 0), (length, 0, 0)], calculator=EMT())
        if at % 3 == 0:
            atoms.cell, atoms.pbc = [12, 12, 12], True
            atoms.info["stress"] = atoms.get_stress(voigt=False)
        atoms.arrays["forces"] = atoms.get_forces()
        if at % 7:
            atoms.info["dft_energy"] = atoms.get_potential_energy() - 1e8
        atoms.calc = None
        images.append(atoms)
    ase.io.write("dimers.xyz", images)
    return images


def test_it_learns_and_writes_predictions(run):
    images = write_frames()
    out = run("dimers.xyz --energy dft_energy --epochs 40 --batch-size 8 --hidden 16 --layers 1")
    for name in ("energy", "force"):
        error, baseline = figures(out, f"held-out {name} MAE")
        assert error < baseline / 2
    written = ase.io.read("dimers-predictions.xyz", ":")
    assert [atoms.info["split"] for atoms in written].count("held_out") == 8
    for row, (atoms, given) in enumerate(zip(written, images, strict=True)):
        assert atoms.info["row"] == row and ("predicted_stress" in atoms.info) == ("stress" in given.info)
        np.testing.assert_allclose(atoms.positions, given.positions, atol=1e-6)
        assert abs(atoms.info["predicted_energy"] + 1e8 - EMT().get_potential_energy(given)) < 0.3
        assert np.abs(atoms.arrays["predicted_forces"] - given.arrays["forces"]).max() < 1


def test_faults_end_the_program_before_it_trains(run):
    write_frames()
    with pytest.raises(SystemExit, match="dft_energy"):
        run("dimers.xyz")
    with pytest.raises(SystemExit, match="--out must name a new file"):
        run("dimers.xyz --energy none --out dimers.xyz")
    assert "with forces, stress" in run("dimers.xyz --energy none --epochs 1")


def test_molecules_with_a_stress_of_zeros_and_a_bad_frame(run, tmp_path):
    frame = '2\nenergy={0} stress="0 0 0 0 0 0"\nH 0 0 0\nH 0 0 {0}\n'
    (path := tmp_path / "h2.v1.xyz").write_text("".join(map(frame.format, ["x", 0.7, 0.8, 0.9, 1.0, 1.1])))
    with pytest.raises(SystemExit, match="row 0.*pass --skip-bad-frames"):
        run("h2.v1.xyz")
    with pytest.warns(UserWarning, match="Skipped 1 of 6"):
        out = run("h2.v1.xyz --skip-bad-frames --epochs 2")
    assert figures(out, "epoch 2/2: loss")[0] < 10
    written = ase.io.read("h2.v1-predictions.xyz", ":")
    assert [(atoms.info["row"], atoms.info["file"]) for atoms in written] == [(row, path.name) for row in range(1, 6)]
    path.write_text(frame.format(1).replace("energy", 'pbc="T T T" energy') * 2)
    with pytest.raises(SystemExit, match="row 0: the frame is periodic, and has no cell"):
        run("h2.v1.xyz")
