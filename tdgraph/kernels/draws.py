"""Dropout with no stored mask: each back end and the formula compute the same draw from a seed and a position."""

from __future__ import annotations

from typing import Any

RANGE = 1 << 31


def mixed(state: Any, number: Any) -> Any:
    """A hash of two integers below RANGE, itself below RANGE. Tensors, numba and Triton all take this in int64."""
    state = (state ^ number) * 0x2C1B3C6D & 0x7FFFFFFF
    state = (state ^ state >> 15) * 0x297A2D39 & 0x7FFFFFFF
    state = (state ^ state >> 13) * 0x5BD1E995 & 0x7FFFFFFF
    return state ^ state >> 16


def threshold(dropout: float) -> int:
    """A weight is kept if its draw is at least this."""
    return round(dropout * RANGE)


def gain(dropout: float) -> float:
    """The factor on the weights that are kept."""
    return 1 / (1 - dropout) if dropout < 1 else 0.0
