"""examples/train.py, on its own molecules, on named data sets and on a user's file."""

import csv
import runpy
import sys

import pytest
import torch
from rdkit import Chem

from tests.test_examples import EXAMPLES, figures, write_tu

RINGS = [f"C1{'C' * size}{atom}1" for size in range(1, 6) for atom in "CS"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **flags):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        monkeypatch.setattr(sys, "argv", ["train", *arguments, *flags])
        runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def write_molecule_net(root, name, file, row):
    """60 chains that end in oxygen or nitrogen, with the columns `row(number, smiles)`."""
    rows = [row(at, "C" * (1 + at % 7) + "ON"[at % 2]) for at in range(60)]
    (root / name / "raw").mkdir(parents=True)
    (root / name / "raw" / file).write_text("header\n" + "".join(",".join(map(str, cells)) + "\n" for cells in rows))


def test_train(run):
    out = run(graphs=400, epochs=15, batch_size=32)
    error, baseline = figures(out, "held-out RMSE")
    assert error < 0.9 * baseline
    assert "\ngather" in out and "epoch 15/15" in out
    assert min(*figures(out, "loading an epoch")[:2], *figures(out, "training an epoch")[:2]) > 0


@pytest.mark.parametrize("node_labels", [True, False])
def test_train_on_a_tu_dataset(run, tmp_path, node_labels):
    write_tu(tmp_path, "SHAPES", node_labels)
    out = run(dataset="SHAPES", root=tmp_path, epochs=10, batch_size=16)
    error, baseline = figures(out, "held-out error rate")
    assert error == 0 < baseline < 0.6 and "majority class" in out


def test_train_on_classes_with_missing_labels(run, tmp_path):
    def row(at, smiles):
        return smiles, int("O" in smiles) if at % 5 else "", int("N" in smiles) if at % 3 else ""

    write_molecule_net(tmp_path, "clintox", "clintox.csv", row)
    out = run(dataset="ClinTox", root=tmp_path, epochs=10, batch_size=16)
    error, baseline = figures(out, "held-out error rate")
    assert error == 0 < baseline and "nan" not in out


def test_train_on_values_with_missing_labels(run, tmp_path):
    write_molecule_net(
        tmp_path, "esol", "delaney-processed.csv", lambda at, smiles: (at % 2 * 3 if at % 5 else "", smiles)
    )
    out = run(dataset="ESOL", root=tmp_path, epochs=10, batch_size=16)
    error, baseline = figures(out, "held-out RMSE")
    assert error < 0.5 * baseline and "nan" not in out


def write_table(path):
    """A class and a quantity, with empty cells, a bad SMILES, and names that a spreadsheet would run."""
    rows = [["=name", "SMILES", "acid", "mass"], ["bad", "C1CC", "1", "5"], ["new", "OCC1CC1", "", ""]]
    for at in range(80):
        smiles, acid = "NO"[at // 10 % 2] + "C" * (1 + at // 20) + RINGS[at % 10], at // 10 % 2
        name = ["=1+1", "@SUM(A1)", "-x", "007"][at % 4]
        rows.append([name, smiles, str(acid) if at % 7 else "", str(-5000 - 1000 * acid) if at % 9 else "NA"])
    path.write_text("".join(";".join(row) + "\n" for row in rows))
    return rows


def read_table(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def test_train_on_a_file(run, tmp_path):
    given = write_table(tmp_path / "assay.csv")
    out = run("assay.csv", "--targets", "acid", "mass", epochs=20, batch_size=16)
    error, baseline = figures(out, "held-out mass: RMSE")
    assert figures(out, "held-out acid: ROC-AUC")[0] == 1 and error < 0.5 * baseline and "row 0 (line 2)" in out

    header, bad, new, *rows = read_table(tmp_path / "assay-predictions.csv")
    assert header == ["'=name", *given[0][1:], "split", "predicted acid", "predicted mass"]
    assert bad == [*given[1], "skipped", "", ""] and new[:5] == [*given[2], "unused"] and float(new[5]) > 0.5
    assert [row[0] for row in rows[:4]] == ["'=1+1", "'@SUM(A1)", "'-x", "007"]
    assert [row[1:4] for row in rows] == [row[1:] for row in given[3:]]
    for _, smiles, _, _, _, acid, mass in rows:
        assert (float(acid) > 0.5) == (float(mass) < -5500) == smiles.startswith("O")
    train, held_out = ({at % 10 for at, row in enumerate(rows) if row[4] == part} for part in ("train", "held out"))
    assert held_out and train.isdisjoint(held_out)


def test_no_file_is_overwritten(run, tmp_path):
    write_table(path := tmp_path / "assay.csv")
    before = path.read_bytes()
    (tmp_path / "assay-predictions.csv").write_text("mine")
    with pytest.raises(SystemExit, match="--out must name a new file"):
        run("assay.csv", targets="acid", out=path)
    run("assay.csv", targets="acid", epochs=1)
    assert path.read_bytes() == before and (tmp_path / "assay-predictions.csv").read_text() == "mine"
    assert len(read_table(tmp_path / "assay-predictions-2.csv")) == 83


def test_faults_end_the_program_before_it_trains(run, tmp_path):
    write_table(path := tmp_path / "assay.csv")
    with pytest.raises(SystemExit, match="--targets.*acid, mass"):
        run("assay.csv")
    with pytest.raises(SystemExit, match="no column 'logP'"):
        run("assay.csv", targets="logP")
    path.write_text(path.read_text() + "weak;CCO;0;>100\n")
    with pytest.raises(SystemExit, match="'>100' is no number.*--skip-bad-labels"):
        run("assay.csv", targets="mass")
    assert "Skipped" in run("assay.csv", "--skip-bad-labels", targets="mass", epochs=1)
    assert read_table(tmp_path / "assay-predictions.csv")[-1][-2:] == ["skipped", ""]


def test_an_sdf_with_one_scaffold(run, tmp_path):
    with Chem.SDWriter(str(tmp_path / "chains.sdf")) as writer:
        for size in range(1, 11):
            mol = Chem.MolFromSmiles("C" * size)
            mol.SetIntProp("size", size)
            writer.write(mol)
    assert "8 graphs to train on and 2 held out" in run("chains.sdf", targets="size", epochs=1, batch_size=7)
    header, *rows = read_table(tmp_path / "chains-predictions.csv")
    assert header == ["name", "size", "split", "predicted size"] and [int(row[1]) for row in rows] == [*range(1, 11)]


def test_roc_auc(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    roc_auc = runpy.run_path(str(EXAMPLES / "train.py"))["roc_auc"]
    assert roc_auc(torch.tensor([3.0, 1.0]), torch.tensor([2.0, 1.0])) == (1 + 1 + 0 + 0.5) / 4
