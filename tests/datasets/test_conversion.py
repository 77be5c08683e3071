"""`DatasetWriter.add` with `convert`."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch_geometric.data import Data

from tdgraph import DatasetWriter, GraphBatch
from tdgraph.datasets import conversion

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
    files, others = {each: each.read_bytes() for each in tmp_path.iterdir()}, multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="exit code -9"), DatasetWriter(tmp_path, append=True) as writer:
        writer.add(range(16), crash, num_workers=2, on_error="skip")
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == files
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
