"""All of `capture` that only a GPU can run."""

from __future__ import annotations

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tdgraph.internals.dispatch import own_cublas_workspace
from tdgraph.ops.derived import one_capture


class CudaGraphs:
    """Captures the CUDA graphs of one model into one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self._pool: Any = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def warm_up(self, function: Callable[[], Any]) -> None:
        """Lets libraries set themselves up. It raises if `function` waits, which would spoil a capture."""
        with self._on_side_stream(), warnings.catch_warnings():
            function()
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays `function`, and its result, which each replay fills. Nothing has run yet."""
        alive, graph = list(self._graphs), torch.cuda.CUDAGraph()
        self._pool = self._pool if alive else torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._on_side_stream())
            stack.enter_context(own_cublas_workspace())
            if gc.isenabled():  # freeing another graph during a capture is an error
                stack.callback(gc.enable)
                gc.disable()
            # The last argument lets a loader's thread pin memory meanwhile.
            with torch.cuda.graph(graph, self._pool, self.stream, "thread_local"), one_capture():
                result = function()
        self._graphs.add(graph)
        return graph.replay, result
