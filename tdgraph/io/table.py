"""Find the header and the separator of a table of SMILES, and read its cells as text."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tdgraph.io.files import extension, matching, naming_faults, unknown

TITLE_LINES = 30  # the most that may stand above the header
SPARE_CELLS = 16  # a row with up to so many cells too many is one bad row; pandas refuses the file for a longer one
CELLS_AT_ONCE = 1 << 17


class Table:
    """The header is the first line that has the column of SMILES, with whichever separator gives it that column.

    Attributes:
        names: those of the columns, without the unnamed ones at the end.
        smiles: the position of the SMILES.
    """

    def __init__(self, path: Path, smiles: str | None) -> None:
        self.path, wanted = path, smiles or "smiles"

        def alike(names: list[str]) -> list[str]:
            return [] if smiles else [name for name in names if wanted in name.casefold()]

        headers = []
        for header in self._headers():
            if matching(wanted, header[2]):
                break
            headers.append(header)
        else:
            if not headers:
                raise ValueError(f"{path} is empty")
            header = max(headers, key=lambda header: (bool(alike(header[2])), sum(map(bool, header[2]))))
        self.separator, self._above, self.names = header
        self._width = len(self.names)
        while not self.names[-1]:
            self.names.pop()
        found = matching(wanted, self.names) or alike(self.names)
        if len(set(found)) != 1:
            advice = "The table needs a header, and smiles= names its column of SMILES."
            raise ValueError(f"{unknown(path, 'column', wanted, self.names)} {advice}")
        self.smiles = self.position(found[0])

    def _read(self, separator: str, above: int, **options: Any) -> Any:
        import pandas

        # Only the Python engine tells a missing cell from an empty one.
        return pandas.read_csv(
            self.path,
            sep=separator,
            skiprows=above,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
            engine="python",
            **options,
        )

    def _headers(self) -> Iterator[tuple[str, int, list[str]]]:
        """Each separator and number of lines above, with the names that it gives."""
        from pandas.errors import EmptyDataError, ParserError

        separators = ",;\t" + " " * (extension(self.path) == ".smi")
        for above, separator in itertools.product(range(TITLE_LINES + 1), separators):
            try:
                with naming_faults(self.path):
                    first = self._read(separator, above, nrows=1)
            except (EmptyDataError, ParserError, csv.Error):
                continue
            if any(names := [(cell or "").strip() for cell in first.to_numpy().flat]):
                yield separator, above, names

    def position(self, name: str) -> int:
        found = matching(name, filter(None, self.names))
        if not found:
            raise unknown(self.path, "column", name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        return self.names.index(found[0])

    def rows(self) -> Iterator[tuple[int, list[str], str]]:
        """For each row that is not empty: its line, a cell for each of `names`, and what is wrong with it, or ""."""
        from pandas.errors import ParserError

        count, width = len(self.names), self._width + SPARE_CELLS
        options = {"names": range(width), "chunksize": max(CELLS_AT_ONCE // width, 2)}
        line = self._above
        try:
            with naming_faults(self.path), self._read(self.separator, self._above, **options) as chunks:
                for padded in itertools.chain.from_iterable(chunk.to_numpy().tolist() for chunk in chunks):
                    line += 1
                    cells = [cell.strip() for cell in padded if isinstance(cell, str)]
                    if line > self._above + 1 and any(cells):
                        fits = len(cells) >= count and not any(cells[self._width :])
                        fault = "" if fits else f"it has {len(cells)} cells, and the header has {count}"
                        yield line, (cells + [""] * count)[:count], fault
        except (ParserError, csv.Error) as error:
            raise ValueError(f"{self.path} is no regular table: {error}. Check its quotes and separators.") from None
