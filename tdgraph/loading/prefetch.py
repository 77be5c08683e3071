"""Copy the next batch to a GPU while the model works on this one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tdgraph.loading.collater import leaves
from tdgraph.loading.parcel import Parcel


def send(fetched: Any, device: torch.device) -> list[Parcel]:
    """Start the copy of each parcel within `fetched`, and return them."""
    return [value.send(device) for value in leaves(fetched) if isinstance(value, Parcel)]


class Prefetch:
    """`items`, each with its parcels already sent to the CUDA `device` on a stream of their own.

    It is no generator, since an epoch goes on after an error in one batch.
    """

    def __init__(self, items: Iterator[tuple[Any, Any]], device: torch.device) -> None:
        self.items, self.device, self.stream = items, device, torch.cuda.Stream(device)
        self.coming: Any = None

    def _start(self) -> Any:
        try:
            item = next(self.items)
            with torch.cuda.stream(self.stream):
                return item, send(item[1], self.device), self.stream.record_event()
        except Exception as error:  # StopIteration too: it belongs after the batch that is due
            return error

    def __iter__(self) -> Prefetch:
        return self

    def __next__(self) -> tuple[Any, Any]:
        due = self.coming or self._start()
        if isinstance(due, Exception):
            self.coming = None
            raise due
        (item, parcels, copied), self.coming = due, self._start()
        current = torch.cuda.current_stream(self.device)
        current.wait_event(copied)
        for parcel in parcels:
            if parcel.block is not None:
                parcel.block.record_stream(current)
        return item  # type: ignore[no-any-return]
