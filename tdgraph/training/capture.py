"""All of `TrainStep` that only a GPU can run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tdgraph.internals.training import capturing_older_nodes
from tdgraph.ops.derived import one_capture


class Recorder:
    """Captures CUDA graphs into one pool of memory. So a graph's result lasts only until another is replayed.

    The exception is a pair that was captured in turn and is replayed in turn, as a forward and a backward pass are.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        # None is freed before the others, which share its pool and its stream's workspace of cuBLAS.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Libraries and autograd set themselves up for a stream, so this is the one that will be captured."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays `function`, and its result, which each replay fills. Nothing has run yet."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # The mode lets a loader's thread pin memory meanwhile. The outer block restores the stream after a failure.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(graph, self.pool, self.stream, "thread_local"),
            one_capture(),
            capturing_older_nodes(),
        ):
            result = function()
        return graph.replay, result
