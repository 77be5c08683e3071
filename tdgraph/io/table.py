"""Find the header and the separator of a table of SMILES, and read its cells as text."""

from __future__ import annotations

import csv
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tdgraph.io.files import extension, matching, naming_faults, unknown

TITLE_LINES = 30  # the most that may stand above the header
SPARE_CELLS = 16  # a row with up to so many cells too many is one bad row; pandas refuses the file for a longer one
CELLS_AT_ONCE = 1 << 17
FIRST_ROWS = 100  # which tell whether it is the habit of a file to end its rows with a separator


class Table:
    """The header is the first line that has the column of SMILES, with whichever separator gives it that column.

    Attributes:
        names: those of the columns, without the unnamed ones at the end.
        width: the number of columns, with those.
        smiles: the position of the SMILES.
    """

    def __init__(self, path: Path, smiles: str | None) -> None:
        self.path, wanted = path, smiles or "smiles"
        self._errors: dict[str, tuple[int, Exception]] = {}  # by separator: lines above the first error, and that error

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
        self.width = len(self.names)
        while not self.names[-1]:
            self.names.pop()
        found = matching(wanted, self.names) or alike(self.names)
        above, error = self._errors.get(self.separator, (self._above, None))
        if not found and above < self._above:  # pandas reads ahead, so a fault in the first row hides the header
            raise self._irregular(error)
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
            except EmptyDataError:
                continue
            except (ParserError, csv.Error) as error:
                self._errors.setdefault(separator, (above, error))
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
        """For each row that is not empty: its line, its first `width` cells, and what is wrong with it, or ""."""
        records, count = self._records(), len(self.names)
        first = list(itertools.islice(records, FIRST_ROWS))
        most = max(self.width, statistics.median_low([len(cells) for _, cells in first] or [0]))
        for line, cells in itertools.chain(first, records):
            fits = count <= len(cells) <= most and not any(cells[self.width :])
            fault = "" if fits else f"it has {len(cells)} cells, and the header has {count}"
            yield line, (cells + [""] * self.width)[: self.width], fault

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The first line and the cells of each row below the header that is not empty."""
        from pandas.errors import ParserError

        width = self.width + SPARE_CELLS
        options = {"names": range(width), "chunksize": max(CELLS_AT_ONCE // width, 2)}
        line = header = self._above + 1
        try:
            with naming_faults(self.path), self._read(self.separator, self._above, **options) as chunks:
                for padded in itertools.chain.from_iterable(chunk.to_numpy().tolist() for chunk in chunks):
                    cells = [cell for cell in padded if isinstance(cell, str)]
                    lines = self.separator.join(cells).split("\n")
                    if len(lines) > 1 and {text.count(self.separator) for text in lines} == {self.width - 1}:
                        raise csv.Error(f"a quote in line {line} joins {len(lines)} whole rows into one")
                    if line > header and any(stripped := [cell.strip() for cell in cells]):
                        yield line, stripped
                    line += len(lines)
        except (ParserError, csv.Error) as error:
            raise self._irregular(error) from None

    def _irregular(self, error: Exception | None) -> ValueError:
        return ValueError(f"{self.path} is no regular table: {error}. Check its quotes and separators.")
