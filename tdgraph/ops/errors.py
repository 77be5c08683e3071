"""Errors that name a graph: at once, or later where a check would wait for a GPU."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

import torch
from torch import Tensor

from tdgraph.internals.torch import ordinary_tensors


class BadGraph(ValueError):
    """`text` says "{graph}" where it names the graph, since only the caller knows its number in the data set."""

    def __init__(self, text: str, graph: int = 0) -> None:
        super().__init__(text.replace("{graph}", f"graph {graph}"))
        self.text, self.graph = text, graph


class LateErrors:
    """The faults that a kernel may find. It stores a number at `flags[i]`, which the i-th message then names.

    On the CPU, `collect` raises. From a GPU the flags are copied back without waiting, also within a CUDA graph, and
    a later call raises. What is left when the process ends is printed then.
    """

    def __init__(self, messages: Sequence[str], kind: type[Exception] = BadGraph) -> None:
        self.messages, self.kind = messages, kind
        self._flags: dict[torch.device, tuple[Tensor, Tensor]] = {}  # on the device, and their copy on the host

    def flags(self, device: torch.device) -> Tensor:
        """int64, with -1 for no fault. It first raises for one of an earlier call."""
        if device not in self._flags:
            with ordinary_tensors():
                on_device = torch.full((len(self.messages),), -1, device=device)
                self._flags[device] = on_device, on_device if on_device.is_cpu else on_device.cpu().pin_memory()
            atexit.register(self._raise, device)
        self._raise(device)
        return self._flags[device][0]

    def collect(self, device: torch.device) -> None:
        """Call this after the kernel."""
        on_device, host = self._flags[device]
        if on_device is host:
            self._raise(device)
        else:
            host.copy_(on_device, non_blocking=True)

    def _raise(self, device: torch.device) -> None:
        on_device, host = self._flags[device]
        for message, number in zip(self.messages, host.tolist()):
            if number >= 0:
                host.copy_(on_device.fill_(-1))  # this waits, so no earlier copy can bring the fault back
                when = "" if on_device is host else ", in an earlier call on the GPU"
                text = message.replace("{count}", str(number)) + when
                raise BadGraph(text, number) if self.kind is BadGraph else self.kind(text)
