"""Turn rows into packed graphs: in order, in bounded memory, and perhaps in worker processes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import pickle
import random
import reprlib
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from tdgraph.batch.core import Core
from tdgraph.disk.pickling import dumps, keep_molecules_whole
from tdgraph.packed.field import Fields, declarations
from tdgraph.packed.indices import check_indices
from tdgraph.packed.kinds import OBJECTS
from tdgraph.packed.model import Packed
from tdgraph.pyg import read
from tdgraph.pyg.read_graphs import as_graph, read_graphs
from tdgraph.pyg.write import to_graphs

MOST_ROWS, MOST_BYTES, SECONDS = 1024, 1 << 24, 0.25  # what a task grows to
AHEAD = 4  # tasks for each worker that may be done before an earlier one is

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


class Piece(NamedTuple):
    """Consecutive rows: the number, a short text and the number of graphs of each. One that failed has its error."""

    rows: list[tuple[int, str, int]]
    graphs: Packed | Exception

    def by_row(self) -> Iterator[Piece]:
        """Each is packed anew, since one row's text may have made Python values of the others' tensors."""
        assert isinstance(self.graphs, Packed)
        graphs, fields = to_graphs(self.graphs), declarations(self.graphs.schema)
        for row, stop in zip(self.rows, itertools.accumulate(count for *_, count in self.rows)):
            yield from _packed([(*row[:2], graphs[stop - row[2] : stop])], fields)


class _Done(NamedTuple):
    pieces: list[Piece]
    rows: int
    seconds: float


class _Failed(NamedTuple):
    """Stands for a row that could not be read, or not be sent to a worker."""

    error: Exception


def _attempt(function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return function(value)
    except Exception as error:
        return _Failed(error)


def _text(row: Any) -> str:
    text = row if isinstance(row, _Failed) else _attempt(_SHORT.repr, row)
    return "which cannot be read" if isinstance(text, _Failed) else text


def _graphs_of(result: Any, number: int) -> list[Any]:
    if result is None:
        raise TypeError("convert returned None in place of a graph")
    if hasattr(result, "to_data_list") and (isinstance(result, Core) or not read.is_one_graph(result)):
        result = result.to_data_list()
    several = isinstance(result, (list, tuple))
    return [as_graph(sample, number) for sample in read.samples(iter(result if several else [result]))]


def _packed(rows: list[tuple[int, str, list[Any]]], fields: Fields) -> list[Piece]:
    """One piece if they fit together, and else one for each row."""
    numbers, described = (
        [number for number, _, row_graphs in rows for _ in row_graphs],
        [(*row[:2], len(row[2])) for row in rows],
    )
    try:
        packed = read_graphs([graph for *_, row_graphs in rows for graph in row_graphs], fields, (), numbers)
        check_indices(packed, numbers=numbers)
    except Exception as error:
        return (
            [Piece(described, error)] if len(rows) == 1 else [piece for row in rows for piece in _packed([row], fields)]
        )
    piece = Piece(described, packed)
    return list(piece.by_row()) if len(rows) > 1 and _is_mixed(packed) else [piece]


def _is_mixed(packed: Packed) -> bool:
    """Whether a field is mostly tensors or numbers, and was packed as Python values for the sake of the rest."""
    return any(
        2 * sum(isinstance(value, (torch.Tensor, int, float)) for value in column) >= max(len(column), 1)
        for key, column in packed.columns.items()
        if packed.schema.roles[key].kind is OBJECTS
    )


def _task(convert: Callable[[Any], Any], fields: Fields, rows: Iterable[tuple[int, Any]]) -> _Done:
    pieces: list[Piece] = []
    good: list[tuple[int, str, list[Any]]] = []
    start = time.perf_counter()
    for number, row in rows:
        try:
            if isinstance(row, _Failed):
                raise row.error
            good.append((number, _text(row), _graphs_of(convert(row), number)))
        except Exception as error:
            pieces += [*(_packed(good, fields) if good else ()), Piece([(number, _text(row), 0)], error)]
            good = []
    pieces += _packed(good, fields) if good else ()
    return _Done(pieces, sum(len(piece.rows) for piece in pieces), time.perf_counter() - start)


class _Tasks:
    """Cuts rows into tasks, which start with one row and grow until each takes a while or much memory."""

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, Dataset) and isinstance(rows, Sized) and not isinstance(rows, IterableDataset):
            # Iteration would end at the first row that fails, and in silence if that is by an IndexError.
            rows = map(functools.partial(_attempt, rows.__getitem__), range(len(rows)))
        self.rows, self.size = enumerate(rows), 1

    def take(self) -> Iterator[tuple[int, Any]]:
        """Use each row before you ask for the next, since a source may reuse its buffers."""
        return itertools.islice(self.rows, self.size)

    def learn(self, done: _Done) -> list[Piece]:
        size = sum(
            tensor.nbytes
            for piece in done.pieces
            if isinstance(piece.graphs, Packed)
            for tensor in piece.graphs.tensors().values()
        )
        self.size = max(
            int(min(done.rows * min(SECONDS / (done.seconds + 1e-9), MOST_BYTES / (size + 1), 4), MOST_ROWS)), 1
        )
        return done.pieces


def converted(rows: Any, convert: Callable[[Any], Any], fields: Fields, workers: int) -> Generator[Piece, None, None]:
    """Close it, to stop the workers."""
    tasks, work = _Tasks(rows), functools.partial(_task, convert, fields)
    if workers:
        yield from _in_workers(tasks, work, workers)
    else:
        while (done := work(tasks.take())).rows:
            yield from tasks.learn(done)


class RemoteTraceback(Exception):
    """The cause of an error that came from a worker. Its text is the traceback there."""


def _sendable_error(error: Exception) -> Exception:
    """Not every error comes out of its own pickle."""
    is_lost = isinstance(_attempt(lambda value: pickle.loads(dumps(value)), error), _Failed)
    return RuntimeError(repr(error)) if is_lost else error


def _sendable(piece: Piece) -> list[tuple[bytes, str]]:
    """Pickled pieces, each with the traceback of its error. A graph that cannot be pickled fails alone."""
    if isinstance(error := piece.graphs, Exception):
        return [(dumps(piece._replace(graphs=_sendable_error(error))), "".join(traceback.format_exception(error)))]
    try:
        return [(dumps(piece), "")]
    except Exception as failure:
        if len(piece.rows) == 1:
            return _sendable(piece._replace(graphs=TypeError(f"Its graph cannot be pickled: {failure}")))
    return [sent for single in piece.by_row() for sent in _sendable(single)]


def _serve(pipe: Any, other_end: Any, work: Callable[[Any], _Done], seed: int, dtype: torch.dtype) -> None:
    other_end.close()  # or a forked worker would not notice that the main process is gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    torch.set_default_dtype(dtype)
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            done = work((number, _attempt(pickle.loads, row)) for number, row in pipe.recv())
            pipe.send(([sent for piece in done.pieces for sent in _sendable(piece)], *done[1:]))


def _pickled(number: int, row: Any) -> tuple[int, bytes]:
    try:
        return number, dumps(_Failed(_sendable_error(row.error)) if isinstance(row, _Failed) else row)
    except Exception as error:
        advice = "Pass plain values, such as tuples, or use num_workers=0."
        return number, dumps(_Failed(TypeError(f"It cannot be pickled for a worker: {error}. {advice}")))


def _received(pickled: bytes, trace: str) -> Piece:
    piece = pickle.loads(pickled)
    if trace:
        piece.graphs.__cause__ = RemoteTraceback(f"\n{trace}")
    return piece


def _in_workers(tasks: _Tasks, work: Callable[[Any], _Done], count: int) -> Iterator[Piece]:
    """Each worker has a pipe of its own, so one that dies, even in the middle of a message, holds nobody up."""
    processes: dict[Any, Any] = {}
    busy: dict[Any, tuple[int, int, int]] = {}  # the task's place, and its first and last row
    done: dict[int, list[Piece]] = {}
    sent = delivered = 0
    keep_molecules_whole()  # those that `convert` holds, if the workers are spawned
    try:
        for seed in torch.randint(1 << 31, (count,)).tolist():
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, ours, work, seed, torch.get_default_dtype()
            process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            processes[ours] = process
            theirs.close()
        while True:
            for pipe in processes:
                if (
                    pipe not in busy
                    and sent - delivered < AHEAD * count
                    and (task := [_pickled(*row) for row in tasks.take()])
                ):
                    busy[pipe], sent = (sent, task[0][0], task[-1][0]), sent + 1
                    with contextlib.suppress(ConnectionError):  # its answer will tell
                        pipe.send(task)
            if delivered in done:
                yield from done.pop(delivered)
                delivered += 1
                continue
            if not busy:
                return
            ready: list[Any] = wait(list(busy))
            for pipe in ready:
                place, first, last = busy.pop(pipe)
                try:
                    pieces, *rest = pipe.recv()
                except (EOFError, OSError):
                    processes[pipe].join(5)
                    fault = f"with the exit code {processes[pipe].exitcode}, within rows {first} to {last}"
                    raise RuntimeError(f"A worker died {fault}. It may have crashed or run out of memory.") from None
                done[place] = tasks.learn(_Done([_received(*raw_piece) for raw_piece in pieces], *rest))
    finally:
        for pipe, process in processes.items():
            process.kill()
            process.join()
            pipe.close()
