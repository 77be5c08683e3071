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


def prefetch(items: Iterator[tuple[Any, Any]], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """`items`, each with its parcels already sent to the CUDA `device` on a stream of their own."""
    stream = torch.cuda.Stream(device)

    def start() -> Any:
        try:
            item = next(items)
        except Exception as error:  # StopIteration too: it belongs after the batch that is due
            return error
        with torch.cuda.stream(stream):
            return item, send(item[1], device), stream.record_event()

    coming = start()
    while not isinstance(coming, Exception):
        (item, parcels, copied), coming = coming, start()
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        for parcel in parcels:
            if parcel.block is not None:
                parcel.block.record_stream(current)
        yield item
    if not isinstance(coming, StopIteration):
        raise coming
