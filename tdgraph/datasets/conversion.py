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
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch

from tdgraph.packed.field import Fields
from tdgraph.packed.indices import check_indices
from tdgraph.packed.model import Packed
from tdgraph.pyg import read
from tdgraph.pyg.read_graphs import as_graph, read_graphs

MOST_ROWS, MOST_BYTES, SECONDS = 1024, 1 << 24, 0.25  # what a task grows to
AHEAD = 4  # tasks for each worker that may be done before an earlier one is

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


class Piece(NamedTuple):
    """Consecutive rows: the number, a short text and the number of graphs of each. One that failed has its error."""

    rows: list[tuple[int, str, int]]
    graphs: Packed | Exception


class _Done(NamedTuple):
    pieces: list[Piece]
    rows: int
    seconds: float


def _graphs_of(result: Any, number: int) -> list[Any]:
    if result is None:
        raise TypeError("convert returned None in place of a graph")
    if not read.is_one_graph(result) and hasattr(result, "to_data_list"):
        result = result.to_data_list()
    several = isinstance(result, (list, tuple))
    return [as_graph(each, number) for each in read.samples(iter(result if several else [result]))]


def _packed(rows: list[tuple[int, str, list[Any]]], fields: Fields) -> list[Piece]:
    """One piece if they fit together, and else one for each row."""
    numbers, described = [number for number, _, own in rows for _ in own], [(*row[:2], len(row[2])) for row in rows]
    try:
        packed = read_graphs([each for *_, own in rows for each in own], fields, (), numbers)
        check_indices(packed, None, set(), numbers)
    except (ValueError, TypeError, IndexError) as error:
        return (
            [Piece(described, error)] if len(rows) == 1 else [each for row in rows for each in _packed([row], fields)]
        )
    return [Piece(described, packed)]


def _task(convert: Callable[[Any], Any], fields: Fields, rows: Iterable[tuple[int, Any]]) -> _Done:
    pieces: list[Piece] = []
    good: list[tuple[int, str, list[Any]]] = []
    start = time.perf_counter()
    for number, row in rows:
        try:
            good.append((number, _SHORT.repr(row), _graphs_of(convert(row), number)))
        except Exception as error:
            pieces += [*(_packed(good, fields) if good else ()), Piece([(number, _SHORT.repr(row), 0)], error)]
            good = []
    pieces += _packed(good, fields) if good else ()
    return _Done(pieces, sum(len(each.rows) for each in pieces), time.perf_counter() - start)


class _Tasks:
    """Cuts rows into tasks, which start with one row and grow until each takes a while or much memory."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.size = enumerate(rows), 1

    def take(self) -> Iterator[tuple[int, Any]]:
        """Use each row before you ask for the next, since a source may reuse its buffers."""
        return itertools.islice(self.rows, self.size)

    def learn(self, done: _Done) -> list[Piece]:
        size = sum(
            each.nbytes
            for piece in done.pieces
            if isinstance(piece.graphs, Packed)
            for each in piece.graphs.tensors().values()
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


def _sendable(piece: Piece) -> tuple[bytes, str]:
    """By plain pickle, since torch's would take a file descriptor for each tensor."""
    error = piece.graphs
    try:
        pickled = pickle.dumps(piece)
        if isinstance(error, Packed):
            return pickled, ""
        pickle.loads(pickled)
    except Exception as failure:
        if isinstance(error, Packed):
            raise TypeError(
                f"A graph of rows {piece.rows[0][0]} to {piece.rows[-1][0]} cannot be pickled: {failure}"
            ) from None
        pickled = pickle.dumps(piece._replace(graphs=RuntimeError(repr(error))))
    return pickled, "".join(traceback.format_exception(error))


def _serve(pipe: Any, other_end: Any, work: Callable[[Any], _Done], seed: int) -> None:
    other_end.close()  # or a forked worker would not notice that the main process is gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            done = work((number, pickle.loads(row)) for number, row in pipe.recv())
            pipe.send(([_sendable(each) for each in done.pieces], *done[1:]))


def _pickled(number: int, row: Any) -> tuple[int, bytes]:
    try:
        return number, pickle.dumps(row)
    except Exception as error:
        raise TypeError(
            f"Row {number} cannot be pickled for a worker: {error}. Pass plain values, such as tuples."
        ) from None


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
    try:
        for seed in torch.randint(1 << 31, (count,)).tolist():
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=_serve, args=(theirs, ours, work, seed), daemon=True)
            process.start()
            processes[ours] = process
            theirs.close()
        while True:
            for pipe in processes:
                if (
                    pipe not in busy
                    and sent - delivered < AHEAD * count
                    and (task := [_pickled(*each) for each in tasks.take()])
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
                done[place] = tasks.learn(_Done([_received(*each) for each in pieces], *rest))
    finally:
        for pipe, process in processes.items():
            process.kill()
            process.join()
            pipe.close()
