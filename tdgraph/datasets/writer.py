"""`DatasetWriter`: cut any source of graphs into pieces of bounded size, and save them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torch_geometric.data import Batch, Data, HeteroData
from tqdm.auto import tqdm

from tdgraph.batch.convert import Stored, infos_of, read_any
from tdgraph.batch.core import Core
from tdgraph.datasets.conversion import Piece, converted
from tdgraph.disk.info import encode_info, merged
from tdgraph.disk.manifest import folder_of
from tdgraph.disk.values import decode
from tdgraph.disk.write import Transaction
from tdgraph.internals import pyg
from tdgraph.packed.field import Fields, IfPresent, check_declarations, declarations, with_defaults
from tdgraph.packed.indices import check_indices
from tdgraph.packed.keys import NODE
from tdgraph.packed.model import Packed
from tdgraph.packed.select import narrow
from tdgraph.pyg import read
from tdgraph.pyg.read_graphs import as_graph, read_graphs, refuse_chemistry

PIECE_BYTES, PIECE_GRAPHS = 1 << 25, 1024  # what separate graphs are packed up to before they are written
RUN = 1 << 16  # graphs that are already packed are written in runs of this many
_ONE_PROCESS = "A DatasetWriter works only in the process that made it. Send the graphs to that process instead."


class DatasetWriter:
    """Streams graphs to disk in bounded memory, for `GraphDataset.load` or `GraphBatch.load`.

    The graphs are committed when the `with` block ends, or at `close()`. After an exception, or if the process is
    killed, the directory holds what it held before. Threads may share a writer. `len(writer)` counts the graphs so far.

    Args:
        path: a directory that is new or empty, unless `append` or `overwrite` is given.
        append: add to the data set at `path`, if there is one. Its declared roles hold for the new graphs.
        overwrite: replace the data set at `path`, if there is one.
        fields: a `Field` for each field whose role should not be inferred, by name.
        progress: show a progress bar for a data set, and for any other source that takes over a second.
        info: the `info` of a `GraphDataset`. It is merged with that of each source, and in an append with the saved
            one. Two values for one entry are an error.

    Attributes:
        info: entries that take the place of all others with their names, such as a new mean after an append.
        skipped: `(row number, error)` for each row that `on_error="skip"` left out. Each `add` counts from 0.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import DatasetWriter, GraphBatch
        >>> with DatasetWriter("graphs") as writer:
        ...     writer.add(Data(x=torch.ones(n, 1)) for n in (2, 3))
        >>> GraphBatch.load("graphs").ptr
        tensor([0, 2, 5])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        append: bool = False,
        overwrite: bool = False,
        fields: Fields | None = None,
        progress: bool = True,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        encode_info(info or {})
        self.info: dict[str, Any] = {}
        self.skipped: list[tuple[int, Exception]] = []
        self._fields, self._progress = fields or {}, progress
        self._transaction = Transaction(folder_of(path), append, overwrite)
        self._mismatches: list[Exception] = []  # of the rows that were skipped only for differing from earlier ones
        try:
            self._gathered_info = merged([decode(self._transaction.info) or {}, info or {}])
        except BaseException:
            self._transaction.abort()
            raise
        self._open, self._process, self._committed = True, os.getpid(), 0
        self._lock, self._busy = threading.RLock(), False

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise RuntimeError(_ONE_PROCESS)
        with self._lock:
            if self._busy:
                raise RuntimeError("This DatasetWriter is in the middle of add(), so its source cannot use it")
            self._busy = True
            try:
                yield
            finally:
                self._busy = False

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(_ONE_PROCESS)

    def __len__(self) -> int:
        """The number of graphs so far, with those that it appends to."""
        written = self._transaction.written
        return self._committed if written is None else len(written.manifest)

    def add(
        self,
        source: Any,
        convert: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        """Write anything that `GraphBatch.from_pyg` takes. If it raises, none of `source` has been added.

        Many graphs in one call, as a data set, a list or a generator, are much faster than a call for each.

        Args:
            source: graphs, or the rows for `convert`.
            convert: makes a graph, or a list of them, of each row of `source`, which may then be any iterable.
            num_workers: the processes that convert and pack the rows. Their order is kept.
            on_error: for a row that cannot be converted, or whose graph does not fit the others. "raise" names it,
                and "skip" lists it in `skipped`.
        """
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error is {on_error!r}; it must be 'raise' or 'skip'")
        if operator.index(num_workers) < 0 or not (convert is None or callable(convert)):
            raise ValueError("convert must be a function, and num_workers at least 0")
        refuse_chemistry(source, "The source")
        has_rows = convert is not None or num_workers > 0 or on_error == "skip"
        if has_rows and (
            isinstance(source, (str, bytes, os.PathLike, Mapping, Data, HeteroData)) or hasattr(source, "itertuples")
        ):
            kind = type(source).__name__
            raise TypeError(f"A {kind} is no iterable of rows. Of a table, pass a column, or to_dict('records').")
        with self._exclusive(), self._adding(source, " rows" if has_rows else " graphs") as bar:
            self._gather_info(infos_of(source))
            if has_rows:
                fields = with_defaults(self._declared(), {} if convert else _declarations_of(source)) or {}
                self._add_rows(converted(source, convert or _unchanged, fields, num_workers), on_error, bar)
            for piece in () if has_rows else self._pieces(source):
                self._write(piece)
                bar.update(len(piece))

    @contextlib.contextmanager
    def _adding(self, source: Any, unit: str) -> Iterator[Any]:
        """It gives a progress bar, and undoes the additions after an error."""
        if not self._open:
            raise RuntimeError("This DatasetWriter is closed")
        before, skipped, is_dataset = self._transaction.written, len(self.skipped), isinstance(source, Dataset)
        info, mismatches = self._gathered_info, len(self._mismatches)
        hidden = not self._progress or isinstance(source, (Data, HeteroData, Mapping))
        total = (
            len(source) if isinstance(source, Sized) and not (hidden or isinstance(source, IterableDataset)) else None
        )
        try:
            with tqdm(total=total, unit=unit, delay=0 if is_dataset else 1, disable=hidden) as bar:
                yield bar
        except BaseException:
            self._transaction.roll_back(before)
            del self.skipped[skipped:], self._mismatches[mismatches:]
            self._gathered_info = info
            raise

    def _gather_info(self, infos: Sequence[Mapping[Any, Any]]) -> None:
        if any(infos):
            for info in infos:
                encode_info(info)
            self._gathered_info = merged([self._gathered_info, *infos], self.info)

    def _write(self, piece: Packed) -> None:
        self._gather_info(piece.schema.infos)
        if not piece.schema.heterogeneous and len(piece):
            check_declarations(self._fields, piece.schema.roles)
        self._transaction.add(piece, self._fields)

    def _add_rows(self, pieces: Generator[Piece, None, None], on_error: str, bar: Any) -> None:
        before, mismatches, empty = len(self.skipped), len(self._mismatches), 0
        with contextlib.closing(pieces):
            for piece in self._with_majority_first(pieces) if on_error == "skip" and not len(self) else pieces:
                for number, text, error in self._write_rows(piece):
                    if on_error == "raise":
                        raise ValueError(f"Row {number}, {text}, gave no graph to save: {error!r}") from error
                    error.__cause__ = error.__context__ = None  # their frames may hold much memory
                    self.skipped.append((number, error.with_traceback(None)))
                bar.update(len(piece.rows))
                if isinstance(piece.graphs, Packed) and NODE in piece.graphs.segments:
                    empty += int((piece.graphs.lengths(NODE) == 0).sum())
        self._check_majority_kept(self._mismatches[mismatches:])
        if empty:
            warnings.warn(
                f"{empty} graphs have no nodes, as from_smiles gives them for a bad string. To skip such a row, let "
                "convert return None.",
                stacklevel=3,
            )
        if count := len(self.skipped) - before:
            number, error = self.skipped[before]
            warnings.warn(
                f"{count} rows were skipped; see writer.skipped. The first is row {number}: {error!r}", stacklevel=3
            )

    def _with_majority_first(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The first graph decides which others fit. So rows fail here if they precede the usual form and differ."""
        head, size, votes = [], 0, Counter[Any]()
        for piece in pieces:
            head.append(piece)
            if isinstance(piece.graphs, Packed):
                votes[_form(piece.graphs)] += len(piece.graphs)
                size += sum(map(_weight, piece.graphs.columns.values()))
            if size >= PIECE_BYTES or max(votes.total(), len(head)) >= PIECE_GRAPHS:
                break
        forms = [_form(piece.graphs) if isinstance(piece.graphs, Packed) else None for piece in head]
        if len(votes) > 1 and (lead := forms.index(votes.most_common(1)[0][0])):
            head[:lead] = self._tried_after(head[lead], head[:lead])
        return itertools.chain(head, pieces)

    def _tried_after(self, model: Piece, pieces: list[Piece]) -> list[Piece]:
        """`pieces`, with an error for each row that cannot follow `model`. Nothing stays written."""
        before, tried = self._transaction.written, []
        mismatches = len(self._mismatches)
        list(self._write_rows(model))
        del self._mismatches[mismatches:]  # it will be written again
        for piece in pieces:
            if isinstance(piece.graphs, Exception):
                tried.append(piece)
                continue
            hint = f"Tried after row {model.rows[0][0]} as graph 0, which is like most rows"
            errors = {number: ValueError(f"{hint}: {error}") for number, _, error in self._write_rows(piece)}
            for single in piece.by_row() if errors else [piece]:
                tried.append(single._replace(graphs=errors.get(single.rows[0][0], single.graphs)))
        self._transaction.roll_back(before)
        return tried

    def _check_majority_kept(self, mismatches: list[Exception]) -> None:
        if len(mismatches) > len(self):
            raise ValueError(
                f"{len(mismatches)} rows would be skipped because they differ from the {len(self)} graphs that are "
                f"kept, which may be the wrong ones: {mismatches[0]}. Let convert return None for the rows to leave "
                "out."
            )

    def _write_rows(self, piece: Piece) -> Iterator[tuple[int, str, Exception]]:
        """It yields the rows that fail."""
        rows, graphs = piece
        if isinstance(graphs, Exception):
            yield *rows[0][:2], graphs
            return
        try:
            self._write(graphs)
        except OSError:  # no fault of a row
            raise
        except Exception as error:
            if len(rows) > 1:
                yield from itertools.chain.from_iterable(map(self._write_rows, piece.by_row()))
                return
            if len(self) and not isinstance(error, TypeError):
                self._mismatches.append(error)
            yield *rows[0][:2], error

    def _declared(self) -> Fields:
        written = self._transaction.written
        saved = {} if written is None else declarations(written.manifest.schema)
        return IfPresent(with_defaults(self._fields, saved) or {})

    def _pieces(self, source: Any) -> Iterator[Packed]:
        if isinstance(source, Stored) and source.transform is None and not source._why_not_packed():
            yield from (read.redeclare(run, self._declared()) for run in source._runs(RUN))
            return
        source = source if isinstance(source, Core) else read.as_pyg(source)
        if _is_packed(source):
            packed = read_any(source, self._declared())[0]
            for start in range(0, max(len(packed), 1), RUN):
                yield packed if len(packed) <= RUN else narrow(packed, start, min(start + RUN, len(packed)))
            return
        samples = [source] if read.is_one_graph(source) else read.samples(source)
        for packed_already, run in itertools.groupby(samples, lambda sample: isinstance(sample, (Core, Batch))):
            if packed_already:
                yield from itertools.chain.from_iterable(map(self._pieces, run))
            else:
                yield from self._pack(run, _declarations_of(source))

    def _pack(self, samples: Iterator[Any], stored: Fields) -> Iterator[Packed]:
        while graphs := _take(samples, len(self)):
            numbers = range(len(self), len(self) + len(graphs))
            piece = read_graphs(graphs, with_defaults(self._declared(), stored), (), numbers)
            check_indices(piece, numbers=numbers)
            yield piece

    def close(self) -> None:
        """Make the graphs part of the data set. A `with` block does this as it ends."""
        with self._exclusive():
            if self._open:
                self._commit()

    def _commit(self) -> None:
        try:
            if self.skipped and not len(self):
                raise ValueError(f"Every row was skipped, so nothing is saved. The first: {self.skipped[0][1]!r}")
            self._check_majority_kept(self._mismatches)
            self._transaction.info = encode_info(self._gathered_info | self.info)
            if self._transaction.written is None:
                self._transaction.add(read_graphs([]))
            elif len(self):
                check_declarations(self._fields, self._transaction.written.manifest.schema.roles, are_all=True)
        except BaseException:
            self._abort()
            raise
        self._open, count = False, len(self)
        self._transaction.commit()
        self._committed = count

    def _abort(self) -> None:
        if self._open:
            self._open = False
            self._transaction.abort()

    def __del__(self) -> None:
        if getattr(self, "_open", False) and os.getpid() == self._process:
            warnings.warn(f"The writer of {self._transaction.folder} was never closed, and saved nothing", stacklevel=2)

    def __enter__(self) -> DatasetWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if os.getpid() != self._process:
            return  # a forked child leaves the block, and the write is its parent's
        if kind is None:
            self.close()
        else:
            with self._exclusive():
                self._abort()


def _unchanged(row: Any) -> Any:
    return row


def _declarations_of(source: Any) -> Fields:
    """The declared roles that its rows would lose."""
    if isinstance(source, Subset):
        return _declarations_of(source.dataset)
    if isinstance(source, ConcatDataset):
        return {key: field for part in source.datasets for key, field in _declarations_of(part).items()}
    if isinstance(source, Core):
        return declarations(source._current().schema)
    return source._declarations() if isinstance(source, Stored) else {}


def _form(packed: Packed) -> frozenset[Any]:
    """Its fields, with the type and the shape of their rows. Graphs of one form nearly always fit together."""
    form: list[Any] = []
    for key, role in packed.schema.roles.items():
        column = packed.columns.get(key)
        if isinstance(column, Tensor):
            form.append((key, column.dtype, column.shape[: role.dim], column.shape[role.dim + 1 :]))
        else:
            form.append((key,))
    return frozenset(form)


def _take(samples: Iterator[Any], first: int) -> list[Any]:
    """The graphs of one piece."""
    graphs, size = [], 0
    for number, sample in enumerate(itertools.islice(samples, PIECE_GRAPHS), first):
        graphs.append(as_graph(sample, number))
        if (size := size + _weight(pyg.mappings(graphs[-1]))) >= PIECE_BYTES:
            break
    return graphs


def _weight(value: Any) -> int:
    """About as many bytes as `value` holds. A sparse tensor counts as if it were dense."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_weight, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _is_packed(source: Any) -> bool:
    return isinstance(source, Core) or (read.is_packed(source) and not read.is_one_graph(source))
