"""`read_molecules` and `read_rows`."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tdgraph.datasets import GraphDataset
from tdgraph.io import sdf
from tdgraph.io.cells import numbers, typed
from tdgraph.io.featurize import Molecules, featurize
from tdgraph.io.files import AnyPath, Faults, as_names, existing, matching, progress, require, unknown
from tdgraph.io.packing import Column, as_dataset, check_kept, float_type
from tdgraph.io.table import Table

RUN = 256  # records in one task
AHEAD = 4  # tasks for each worker that may be under way


def read_molecules(
    path: AnyPath,
    targets: str | Iterable[str] | None = None,
    *,
    smiles: str | None = None,
    keep: str | Iterable[str] = (),
    on_error: Literal["raise", "skip"] = "raise",
    num_workers: int = 0,
) -> GraphDataset:
    """Read a table of SMILES or an SDF into a `GraphDataset`, with a graph for each molecule, in the file's order.

    It needs RDKit, and for a table pandas: both come with the extra `molecules`.

    Args:
        path: a UTF-8 table with a header, separated by commas, semicolons or tabs (a `.smi` also by spaces); or a file
            that ends in `.sdf`, `.sd` or `.mol`. Either may be compressed as `.gz`, `.bz2` or `.xz`, a table as `.zip`.
        targets: the columns for `y`, in any letter case. Those of an SDF are its data fields.
        smiles: the column of SMILES. None takes the one named "smiles", or the only one with that word in its name.
        keep: further columns, each as a field of that name: int64 or float64 [1] if all its cells are numbers, and
            else text. "name" is the title of an SDF's record.
        on_error: for a record that cannot be read. "raise" names it. "skip" leaves it out, lists its row and the
            message in `info["skipped"]`, and warns once.
        num_workers: the number of processes that parse the molecules. With 0, this process does.

    Returns:
        Graphs with `x` [N, 9], `edge_index` [2, E] and `edge_attr` [E, 3] as PyG's `from_smiles` or `from_rdmol` gives
        them, the text `smiles`, and `row` [1], the record's place in the file from 0. With `targets` they have `y`
        [1, len(targets)], with NaN for an empty cell, and `info["targets"]` names its columns. An SDF in 3D adds `pos`
        [N, 3], and keeps its hydrogens.

    Raises:
        ValueError: for a bad record, with the file, the row and the cause; or for an unknown column, with those that
            exist.

    Example:
        >>> from pathlib import Path
        >>> from tdgraph.io import read_molecules
        >>> _ = Path("molecules.csv").write_text("smiles,logP\\nCCO,-0.25\\nc1ccccc1,\\n")
        >>> read_molecules("molecules.csv", ["logP"]).y
        tensor([[-0.2500],
                [    nan]])
    """
    path, targets, keep, faults = existing(path), as_names(targets), as_names(keep), Faults(on_error)
    if operator.index(num_workers) < 0:
        raise ValueError(f"num_workers is {num_workers}; it must be at least 0")
    keep = [name for name in keep if name != "smiles"]
    check_kept(keep, ["y"] * bool(targets))
    records = _Records(path, [*targets, *keep], faults, num_workers)
    if sdf.is_sdf(path):
        records.read_sdf(smiles)
        y = records.labels(targets)
    else:
        texts = records.read_table(smiles)
        y = records.labels(targets)  # a bad cell should not wait for the slow part
        records.parse(texts, len(texts))
    good = np.ones(len(records.lines), bool)
    good[list(faults.by_row)] = False
    info = {"targets": targets, **faults.report(path, int(good.sum()), "molecules")}
    columns, sizes = records.graphs(good)
    columns["smiles"] = "graph", list(itertools.compress(records.smiles, good))
    if targets:
        columns["y"] = "graph", y[good]
    columns["row"] = "graph", np.arange(len(good), dtype=np.int64)[good]
    for name in keep:
        columns[name] = "graph", typed(list(itertools.compress(records.cells[name], good)), records.separator)
    return as_dataset(columns, sizes, info)


def read_rows(path: AnyPath, *, smiles: str | None = None) -> Any:
    """Read the cells of a table of SMILES or of an SDF as text, so that results can be written beside their rows.

    Args:
        path: a file that `read_molecules` reads.
        smiles: the column of SMILES, as for `read_molecules`. The header is found by it.

    Returns:
        A pandas `DataFrame` with a row for every record, also for a bad one. Its index is the `row` of the graphs.

    Example:
        >>> from pathlib import Path
        >>> from tdgraph.io import read_rows
        >>> _ = Path("molecules.csv").write_text("id,smiles\\n007,CCO\\n008,C1CC\\n")
        >>> read_rows("molecules.csv")["id"].tolist()
        ['007', '008']
    """
    path = existing(path)
    require("rdkit", "pandas")
    import pandas
    from rdkit import rdBase

    if sdf.is_sdf(path):
        with rdBase.BlockLogs():
            return pandas.DataFrame([sdf.cells(record) for _, record in sdf.records(path)], dtype=object).fillna("")
    table = Table(path, smiles)
    rows, names = [cells for _, cells, _ in table.rows()], table.names
    names = names + [""] * (table.width - len(names))
    has_content = [bool(name) or any(cells[at] for cells in rows) for at, name in enumerate(names)]
    return pandas.DataFrame(rows, columns=names, dtype=object).loc[:, has_content].copy()


class _Records:
    """What has been read of a file. Each list has an entry for every record, good or bad.

    Attributes:
        cells: the columns `names`, as text.
        parsed: the rows that `runs` have a molecule for.
    """

    def __init__(self, path: Path, names: list[str], faults: Faults, workers: int) -> None:
        self.path, self.faults, self.workers, self.separator = path, faults, workers, ""
        self.cells: dict[str, list[str]] = {name: [] for name in names}
        self.lines: list[int] = []
        self.smiles: list[str] = []
        self.runs: list[Molecules] = []
        self.parsed: list[int] = []
        self.keys: dict[str, None] = {}  # those of an SDF

    def refuse(self, row: int, cause: str) -> None:
        self.faults.add(self.path, row, self.lines[row], cause)

    def read_table(self, smiles: str | None) -> list[str]:
        require("rdkit", "pandas")
        table = Table(self.path, smiles)
        self.separator = table.separator
        wanted = [(self.smiles, table.smiles), *((column, table.position(name)) for name, column in self.cells.items())]
        for row, (line, cells, fault) in enumerate(table.rows()):
            self.lines.append(line)
            if fault:
                self.refuse(row, fault)
            for column, position in wanted:
                column.append("" if fault else cells[position])
        return self.smiles

    def read_sdf(self, smiles: str | None) -> None:
        def texts() -> Iterable[str]:
            for line, record in sdf.records(self.path):
                self.lines.append(line)
                yield record

        require("rdkit")
        if smiles:
            self.cells.setdefault(smiles, [])
        self.parse(texts(), None)
        if not self.parsed:
            return
        for name in self.cells:
            if not matching(name, self.keys):
                raise unknown(self.path, "data field", name, self.keys)
        self.smiles = self.cells[smiles] if smiles else self.smiles
        first_atoms = np.concatenate([run.pos[run.sizes[:, 0].cumsum() - run.sizes[:, 0], 0] for run in self.runs])
        if not (flat := np.isnan(first_atoms)).all():
            solid = self.parsed[flat.argmin()]
            for row in itertools.compress(self.parsed, flat):
                self.refuse(row, f"its coordinates are 2D, and those of row {solid} are 3D")

    def parse(self, texts: Iterable[str], total: int | None) -> None:
        is_sdf, first = sdf.is_sdf(self.path), 0
        runs = _featurized(texts, is_sdf, self.workers)
        with contextlib.closing(runs), progress(None, "molecules", total) as bar:
            for run in runs:
                count = len(run.sizes) + len(run.faults)
                for at, cause in run.faults.items():
                    self.refuse(first + at, cause)
                self.parsed += [first + at for at in range(count) if at not in run.faults]
                if is_sdf:
                    self._take_properties(run, count)
                self.runs.append(run._replace(smiles=[], properties=[]))
                first += count
                bar.update(count)

    def _take_properties(self, run: Molecules, count: int) -> None:
        found = zip(run.smiles, run.properties)
        for at in range(count):
            text, properties = ("", {}) if at in run.faults else next(found)
            self.smiles.append(text)
            self.keys.update(dict.fromkeys(properties))
            for name, column in self.cells.items():
                column.append(next(map(properties.__getitem__, matching(name, properties)), ""))

    def labels(self, targets: list[str]) -> np.ndarray:
        """[records, len(targets)]."""
        y: np.ndarray = np.empty((len(self.lines), len(targets)), float_type())
        causes: dict[int, str] = {}
        for at, name in enumerate(targets):
            y[:, at], faults = numbers(self.cells[name], self.separator, float(np.finfo(y.dtype).max))
            causes = {row: f"in the column {name!r}, {cause}" for row, cause in faults.items()} | causes
        for row in sorted(causes):
            self.refuse(row, causes[row])
        return y

    def graphs(self, good: np.ndarray) -> tuple[dict[str, Column], dict[str, np.ndarray]]:
        """The atoms and bonds of the records that are `good`, and their sizes. It uses up `runs`."""
        chosen = good[self.parsed]
        atoms, edges = np.concatenate([run.sizes for run in self.runs])[chosen].T.copy()
        x, pos, edge_values, first = [], [], [], 0
        self.runs.reverse()
        while self.runs:
            run = self.runs.pop()
            kept = chosen[first : first + len(run.sizes)]
            first += len(kept)
            x.append(run.x[kept.repeat(run.sizes[:, 0])])
            pos.append(run.pos[kept.repeat(run.sizes[:, 0])] if len(run.pos) else run.pos)
            edge_values.append(run.edges[kept.repeat(run.sizes[:, 1])])
        edge_index = np.empty((2, edges.sum()), np.int64)
        np.concatenate([values[:, :2].T for values in edge_values], 1, out=edge_index)
        columns: dict[str, Column] = {
            "x": ("node", np.concatenate(x, dtype=np.int64)),
            "edge_index": ("edge", edge_index),
            "edge_attr": ("edge", np.concatenate([values[:, 2:] for values in edge_values], dtype=np.int64)),
        }
        positions: np.ndarray = np.concatenate(pos, dtype=float_type())
        if not np.isnan(positions).all():
            columns["pos"] = "node", positions
        return columns, {"node": atoms, "edge": edges}


def _featurized(texts: Iterable[str], is_sdf: bool, workers: int) -> Generator[Molecules, None, None]:
    """In order. Close it, to stop the workers."""
    texts = iter(texts)
    tasks = iter(lambda: list(itertools.islice(texts, RUN)), [])
    if not workers:
        yield from (featurize(task, is_sdf) for task in tasks)
        return
    pool = ProcessPoolExecutor(workers)
    started: collections.deque[Future[Molecules]] = collections.deque()
    try:
        for task in tasks:
            started.append(pool.submit(featurize, task, is_sdf))
            if len(started) >= AHEAD * workers:
                yield started.popleft().result()
        yield from (future.result() for future in started)
    finally:
        pool.shutdown(cancel_futures=True)
