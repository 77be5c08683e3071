"""The memory that tensors take on the CPU."""

import os
import weakref
from unittest import mock

from torch.profiler import ProfilerActivity, profile, record_function

from tdgraph.kernels import memory

MARK = "NumPy's block"


def _mark(address, size):
    with record_function(f"{MARK} {address} {size}"):
        pass


def _changes(events):
    """The time, the address and the size of each allocation. A release has a negative size."""
    for event in events:
        if event.name.startswith(MARK):
            yield event.start_time_ns, *map(int, event.name.split()[-2:])
        elif event.name == "[memory]" and event.extra_fields.device.type == "cpu":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from _changes(event.children)


def peak_bytes(function):
    """The most bytes that the tensors made during `function()` hold at one time. Older tensors do not count.

    torch's profiler reports torch's allocations. tdgraph takes its large outputs from NumPy, so those are marked on
    the same timeline. Other arrays, such as a kernel's scratch memory, do not count.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    aligned = memory._aligned

    def marked(raw, *rest):
        tensor = aligned(raw, *rest)
        _mark(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(raw, _mark, tensor.data_ptr(), -tensor.nbytes).atexit = False
        return tensor

    profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
    with mock.patch.object(memory, "_aligned", marked), profiler:
        function()
    live, total, peak = {}, 0, 0
    events = profiler.profiler.kineto_results.experimental_event_tree()
    for _, address, size in sorted(_changes(events), key=lambda change: change[0]):
        total += max(size, 0) - live.get(address, 0)
        live[address], peak = max(size, 0), max(peak, total)
    return peak
