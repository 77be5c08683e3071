"""`DatasetWriter.add` with `convert`."""

import multiprocessing
import os
import pickle
import signal
import time

import pytest
import torch
from torch_geometric.data import Data

from tdgraph import DataLoader, DatasetWriter, Field, GraphBatch, GraphDataset
from tdgraph.datasets import conversion
from tdgraph.disk.pickling import dumps

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Odd(Exception):
    def __init__(self, one, other):  # so that it cannot be unpickled
        super().__init__(f"{one} and {other}")


def parse(row):
    number = int(row)
    if number == 17:
        raise Odd(1, 2)
    graph = Data(x=torch.full((1 + number % 3, 3 if number == 30 else 2), float(number)), y=number)
    graph.edge_index = torch.tensor([[0], [9 if number == 41 else 0]])
    return {23: None, 50: [], 51: [graph, graph]}.get(number, graph)


ROWS = [*map(str, range(60)), "sixty"]


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_rows(workers, tmp_path):
    with DatasetWriter(tmp_path) as writer, pytest.warns(UserWarning, match="5 rows were skipped.*row 17"):
        writer.add(iter(ROWS), convert=parse, num_workers=workers, on_error="skip")
    assert [number for number, _ in writer.skipped] == [17, 23, 30, 41, 60]
    for (_, error), text in zip(writer.skipped, ["1 and 2", "None", "'x'", "'edge_index'", "sixty"]):
        assert text in str(error)
    kept, graphs = sorted([51, *(at for at in range(60) if at not in (17, 23, 30, 41, 50))]), GraphBatch.load(tmp_path)
    assert graphs.y.tolist() == kept == graphs.pool("x", "mean")[:, 0].tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_row_and_adds_nothing(workers, tmp_path):
    with DatasetWriter(tmp_path) as writer:
        writer.add(ROWS[:5], parse, workers)
        for rows, message in ((ROWS[52:], "Row 8, 'sixty'.*invalid literal"), (ROWS[24:], "Row 6, '30'.*'x'")):
            with pytest.raises(ValueError, match=message):
                writer.add(rows, parse, workers)
        for arguments in (("file.csv", parse), (ROWS, parse, -1), (ROWS, parse, 0, "ignore")):
            with pytest.raises((TypeError, ValueError), match="rows|num_workers|on_error"):
                writer.add(*arguments)
    assert GraphBatch.load(tmp_path).y.tolist() == [0, 1, 2, 3, 4]


def crash(row):
    if row == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return parse(row)


def test_a_worker_that_dies(tmp_path):
    GraphBatch.from_pyg([parse(0)]).save(tmp_path)
    files, others = {path: path.read_bytes() for path in tmp_path.iterdir()}, multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="exit code -9"), DatasetWriter(tmp_path, append=True) as writer:
        writer.add(range(16), crash, num_workers=2, on_error="skip")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert set(multiprocessing.active_children()) <= set(others)


def slow_at_first(row):
    time.sleep(0.5 * (row == 0))
    return Data(x=torch.rand(1, 1), y=row)


def test_rows_are_read_only_a_little_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "MOST_ROWS", 4)
    with DatasetWriter(tmp_path) as writer:
        ahead = []
        writer.add((ahead.append(at - len(writer)) or at for at in range(100)), slow_at_first, num_workers=2)
    graphs = GraphBatch.load(tmp_path)
    assert max(ahead) <= 2 * 4 * conversion.AHEAD and graphs.y.tolist() == list(range(100))
    assert len(graphs.x.unique()) == 100  # each worker has a seed of its own


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_that_reuses_its_buffer(workers, tmp_path):
    x = torch.zeros(1, 1)
    with DatasetWriter(tmp_path) as writer:
        writer.add((Data(x=x.fill_(at)) for at in range(9)), num_workers=workers, on_error="skip")
    assert GraphBatch.load(tmp_path).x[:, 0].tolist() == list(range(9))


def test_no_good_row_replaces_nothing(tmp_path):
    with DatasetWriter(tmp_path) as writer, pytest.warns(UserWarning, match="1 graphs have no nodes"):
        writer.add([0, 2], lambda row: Data(x=torch.ones(row, 1)))
    with (
        pytest.raises(ValueError, match="Every row was skipped"),
        DatasetWriter(tmp_path, overwrite=True) as writer,
        pytest.warns(UserWarning, match="2 rows"),
    ):
        writer.add(["a", "b"], parse, on_error="skip")
    assert len(GraphBatch.load(tmp_path)) == 2


ODD = {
    "lacks y": {"y": None},
    "has more": {"z": torch.ones(2)},
    "is wider": {"x": torch.ones(2, 3)},
    "has text": {"y": "none"},
    "cannot be promoted": {"y": torch.tensor([2**24 + 1])},
    "cannot be saved or pickled": {"y": lambda: 0},
}


def usual(row, **changes):
    return Data(**{"x": torch.ones(2, 1), "y": torch.tensor([float(row)]), **changes})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [[0], [0, 1, 2, 9], [3]])
@pytest.mark.parametrize("fault", ODD)
def test_odd_rows_do_not_decide_what_fits(fault, bad, workers, tmp_path):
    with DatasetWriter(tmp_path) as writer, pytest.warns(UserWarning, match=f"{len(bad)} rows were skipped"):
        writer.add(range(30), lambda row: usual(row, **(ODD[fault] if row in bad else {})), workers, "skip")
    assert [number for number, _ in writer.skipped] == bad
    assert GraphBatch.load(tmp_path).y.tolist() == [row for row in range(30) if row not in bad]


def test_a_few_graphs_cannot_outvote_the_rest(tmp_path):
    with DatasetWriter(tmp_path / "a") as writer:
        writer.add(usual(0, y=None))
        with pytest.raises(ValueError, match="9 rows would be skipped.*the 1 graphs.*'y'"):
            writer.add(range(9), usual, on_error="skip")
    assert len(writer) == 1 and not writer.skipped
    writer = DatasetWriter(tmp_path / "a", append=True)
    for row in range(3):
        with pytest.warns(UserWarning, match="1 rows were skipped"):
            writer.add([row], usual, on_error="skip")
    with pytest.raises(ValueError, match="3 rows would be skipped"):
        writer.close()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_that_cannot_be_read(workers, tmp_path):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return [][0] if at == 1 else usual(at)

    with DatasetWriter(tmp_path) as writer, pytest.warns(UserWarning, match="row 1: IndexError"):
        writer.add(Rows(), num_workers=workers, on_error="skip")
    assert GraphBatch.load(tmp_path).y.tolist() == [0, 2, 3]


def test_a_row_that_cannot_be_sent(tmp_path):
    with DatasetWriter(tmp_path) as writer, pytest.warns(UserWarning, match="2 rows.*cannot be pickled"):
        writer.add([0, lambda: 0, 2, Odd(1, 2), 4], usual, 1, "skip")
    assert GraphBatch.load(tmp_path).y.tolist() == [0, 2, 4]


@pytest.mark.parametrize("wrap", [lambda graphs: graphs, GraphDataset])
def test_declared_roles_reach_the_workers(wrap, tmp_path):
    graphs = GraphBatch.from_pyg([usual(0, class_index=torch.tensor([1]))] * 3, {"class_index": Field("graph")})
    with DatasetWriter(tmp_path) as writer:
        writer.add(wrap(graphs), num_workers=1)
    assert GraphBatch.load(tmp_path).class_index.tolist() == [1, 1, 1]


def test_a_molecule_reaches_a_worker_whole(tmp_path):
    chem = pytest.importorskip("rdkit.Chem")
    molecule, conformer = chem.MolFromSmiles("CO"), chem.Conformer(2)
    conformer.SetAtomPosition(0, (0.1, 0, 0))
    molecule.AddConformer(conformer)
    (
        molecule.SetDoubleProp("gap", 0.3),
        molecule.SetProp("_Name", "methanol"),
        molecule.GetAtomWithIdx(1).SetIntProp("q", 7),
    )

    def values(mol):
        place = mol.GetConformer().GetAtomPosition(0).x
        return [mol.GetDoubleProp("gap"), mol.GetProp("_Name"), mol.GetAtomWithIdx(1).GetIntProp("q"), place]

    with DatasetWriter(tmp_path) as writer:
        writer.add([{"mol": molecule}, {"mol": chem.RWMol(molecule)}], lambda row: usual(0, v=values(row["mol"])), 1)
    assert GraphBatch.load(tmp_path).v == [[0.3, "methanol", 7, 0.1]] * 2
    (batch,) = DataLoader([usual(0, mol=molecule)], num_workers=1)
    assert values(batch.mol[0]) == [0.3, "methanol", 7, 0.1]


def test_a_view_is_sent_without_its_table():
    table = torch.rand(200, 250)
    for row in (table[3], table[:, 3], {"graph": Data(x=table[3])}):
        assert len(dumps(row)) < table.nbytes / 50
    assert pickle.loads(dumps(table[:, 3])).equal(table[:, 3])
