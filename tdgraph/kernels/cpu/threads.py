"""Run a kernel on torch's own OpenMP threads.

numba's thread pool is never started: it would compete with torch's for the cores, and after a fork it kills a
child that runs parallel numba code. Where torch has no such threads, as on Windows, kernels run on one.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tdgraph.internals.torch import native_library
from tdgraph.kernels import FIRST_PID
from tdgraph.kernels.cpu.tools import kernel

_INT, _WORD, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_BODY = ir.FunctionType(ir.VoidType(), [_BYTES])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_BODY.as_pointer(), _BYTES, _INT, _INT])
_SOFT_PAUSE = 1


@functools.cache
def _gomp_parallel() -> int:
    """The address of the function that runs another on a team of threads, or 0."""
    library = native_library()
    if not (hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all")):
        return 0
    if not hasattr(library, "__kmpc_fork_call"):  # in GNU's OpenMP, a forked child waits for threads that it lacks
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _SOFT_PAUSE))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0


def run_threaded(function: Any, starts: np.ndarray, stop: int, *args: Any) -> bool:
    """Call the kernel `function(*args, low, high)` on runs of items, one for each of torch's threads.

    Item i begins at row `starts[i]` and the last ends at `stop`; the runs have about equally many rows. Returns
    False, with nothing done, if the caller must run serially, as in a forked worker.
    """
    threads = torch.get_num_threads()
    if threads == 1 or os.getpid() != FIRST_PID or not (team := _gomp_parallel()):
        return False
    if _launcher(function)(team, _cuts(starts, stop, threads), *args):
        raise RuntimeError(f"The kernel {function.__name__} failed on one of its threads")
    return True


@kernel
def _cuts(starts: Any, stop: int, threads: int) -> Any:
    """starts: [items], each one's first row -> [threads + 1], the offsets of runs with about equally many rows."""
    cuts = np.full(threads + 1, len(starts), np.int64)
    for thread in range(threads if len(starts) else 0):
        target, low, high = starts[0] + (stop - starts[0]) * thread // threads, 0, len(starts)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if starts[middle] < target else (low, middle)
        cuts[thread] = low
    return cuts


@functools.cache
def _launcher(function: Any) -> Callable[..., int]:
    on_team = _on_team(function.compiled)

    def launch(team: int, cuts: Any, *args: Any) -> int:
        return on_team(team, cuts.ctypes.data, len(cuts) - 1, args)  # type: ignore[no-any-return]

    launch.__qualname__ = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"  # names its cache
    return kernel(launch)  # type: ignore[no-any-return]


def _on_team(dispatcher: Any) -> Any:
    """An intrinsic that calls `dispatcher` once for each run in `cuts`, and returns 1 if any call raised."""

    @intrinsic
    def on_team(typing: Any, team: Any, cuts: Any, runs: Any, args: Any) -> Any:
        call = types.Dispatcher(dispatcher).get_call_type(typing, (*args, types.int64, types.int64), {})
        compiled = dispatcher.overloads[call.args]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # What the threads share: the next run, whether one failed, the cuts, their number, the arguments.
            initial = cgutils.make_anonymous_struct(builder, [_WORD(0), _WORD(0), *values[1:]])
            shared = cgutils.alloca_once_value(builder, initial)
            body = ir.Function(builder.module, _BODY, builder.module.get_unique_name("take_runs"))
            body.linkage = "internal"
            context.add_linking_libs([compiled.library])
            _take_runs(context, body, shared.type, compiled)
            start = builder.inttoptr(values[0], _GOMP_PARALLEL.as_pointer())
            builder.call(start, [body, builder.bitcast(shared, _BYTES), builder.trunc(values[2], _INT), _INT(0)])
            return builder.extract_value(builder.load(shared), 1)

        return types.int64(types.int64, types.uintp, types.int64, args), generate

    return on_team


def _take_runs(context: Any, body: Any, shared_type: Any, compiled: Any) -> None:
    """Write the code of a thread. It takes runs until none is left, since OpenMP may grant fewer threads."""
    entry, take, work, done = (body.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    shared = builder.bitcast(body.args[0], shared_type)
    counter, failed, *given = (cgutils.gep_inbounds(builder, shared, 0, at) for at in range(5))
    cuts, runs, args = map(builder.load, given)
    builder.branch(take)
    builder.position_at_end(take)
    run = builder.atomic_rmw("add", counter, _WORD(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", run, runs), work, done)
    builder.position_at_end(work)
    cut = builder.gep(builder.inttoptr(cuts, _WORD.as_pointer()), [run])
    low, high = builder.load(cut), builder.load(builder.gep(cut, [_WORD(1)]))
    with builder.if_then(builder.icmp_signed("<", low, high)):
        values = [*cgutils.unpack_tuple(builder, args, len(compiled.signature.args) - 2), low, high]
        status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
        builder.atomic_rmw("or", failed, builder.zext(status.is_error, _WORD), "monotonic")
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
