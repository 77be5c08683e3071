"""The numbers in a column of text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

_WORDS = {**dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"), math.nan), "true": 1, "false": 0}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CODE = re.compile(r"0\d.*|\d{16,}|[\d.]+\.\d+\.\d+|.*\s\d+")  # such as 007, or the enzyme 1.101.101


def _plain(cell: str) -> str:
    """Without the marks between thousands, where they can be nothing else."""
    text = cell.casefold().replace("−", "-").replace("．", ".")
    if (grouped := _GROUPED.fullmatch(text)) and not _MAY_BE_THOUSANDS.fullmatch(text):
        text = text.replace(grouped[1], "")
        if _INTEGER.fullmatch(text):  # it still tells which decimal mark its column has
            text += {",": ".", ".": ","}.get(grouped[1], "")
    return text


def numbers(cells: Sequence[str], separator: str, largest: float) -> tuple[np.ndarray, dict[int, str]]:
    """[len(cells)] in float64, with NaN for a missing value; and by position, why a cell is no number.

    A decimal comma is read as one. "1,234" and "1.234" are read only where the rest of the column, or semicolons as
    the separator, tell that they are no thousands.
    """
    spelled = {cell: _plain(cell) for cell in dict.fromkeys(cells)}
    valid = [text for text in spelled.values() if _NUMBER.fullmatch(text)]
    commas = [text for text in valid if "," in text and (separator == ";" or not _MAY_BE_THOUSANDS.fullmatch(text))]
    doubtful = "." * bool(commas) + "," * (not commas or any("." in text for text in spelled.values()))
    values, causes = dict.fromkeys(spelled, math.nan), {}
    for cell, text in spelled.items():
        if text in _WORDS:
            values[cell] = _WORDS[text]
        elif not _NUMBER.fullmatch(text):
            causes[cell] = "is no number"
        elif _MAY_BE_THOUSANDS.fullmatch(text) and text[-4] in doubtful:
            beside = f" beside {commas[0]!r}" if text[-4] == "." else ""
            causes[cell] = f"may be a fraction or thousands{beside}: write the column with decimal points alone"
        elif abs(value := float(text.replace(",", "."))) > largest:
            causes[cell] = "is too large"
        else:
            values[cell] = value
    faults = {at: f"{cell!r} {causes[cell]}" for at, cell in enumerate(cells) if cell in causes}
    return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells)), faults


def typed(cells: Sequence[str], separator: str) -> np.ndarray | list[str]:
    """Integers or floats if all are such, and else the text. A code such as 007 is text."""
    if all(map(_INTEGER.fullmatch, cells)):
        return np.fromiter(map(int, cells), np.int64, len(cells))
    values, faults = numbers(cells, separator, float(np.finfo(np.float64).max))
    return list(cells) if faults or np.isnan(values).all() or any(map(_CODE.fullmatch, cells)) else values
