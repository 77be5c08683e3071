"""Every frame of some files, as ASE's `Atoms`, or as the cause for which it cannot be read."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tdgraph.io.files import existing, open_text

GIVEN = "The source"  # what messages call `Atoms` that came from no file
FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
_QUOTES = re.compile(r"""(\\.|"(?:\\.|[^"\\])*"|(?<==)\s*'[^']*')|'""")
_GEOMETRY_KEY = re.compile(r'(?<!\S)(lattice(?=\s*=\s*"?\s*(?:[-+.\de]+[\s,"]+){9})|properties(?=\s*=\s*"?\w+:))', re.I)
_TENSOR = re.compile(r"""(?<!\S)(stress|virial)\s*=\s*("[^"]*"|'[^']*'|\{[^}]*\}|\[[^=]*\])""")


class Frame(NamedTuple):
    """`atoms` is None if there is a `fault`."""

    source: Path | str
    line: int | None
    atoms: Any
    fault: str = ""


def frames(source: Any) -> Iterator[Frame]:
    """`source` is a file, a folder, an `Atoms`, or an iterable of those."""
    from ase import Atoms

    for item in [source] if isinstance(source, (str, os.PathLike, Atoms)) else source:
        if isinstance(item, Atoms):
            yield _given(item)
        elif isinstance(item, (str, os.PathLike)):
            for path in _files(existing(item)):
                yield from _of_file(path)
        else:
            raise TypeError(f"The source must be paths or ASE's Atoms, and holds a {type(item).__name__}")


def _given(atoms: Any) -> Frame:
    if getattr(atoms.calc, "results", None) and (changes := atoms.calc.check_state(atoms)):
        fault = f"its calculator's results are for other {' and '.join(changes)}. Calculate anew, or set calc to None"
        return Frame(GIVEN, None, None, fault)
    return Frame(GIVEN, None, atoms)


def _files(path: Path) -> list[Path]:
    """Of a folder, the files whose names ASE knows."""
    from ase.io.bundletrajectory import BundleTrajectory
    from ase.io.formats import UnknownFileTypeError, filetype, ioformats

    def is_known(file: Path) -> bool:
        try:
            return filetype(str(file), read=False) in ioformats
        except UnknownFileTypeError:
            return False

    if not path.is_dir() or BundleTrajectory.is_bundle(str(path)):
        return [path]
    files = [file for file in sorted(path.iterdir()) if not file.name.lower().startswith((".", "readme"))]
    return [file for file in files if file.is_file() and is_known(file)]


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _of_file(path: Path) -> Iterator[Frame]:
    from ase.io import iread
    from ase.io.formats import filetype

    count, kind = 0, "a structure"
    found: Iterator[Frame]
    try:
        kind = filetype(str(path))
        if kind == "extxyz":
            found = (_xyz_frame(path, line, lines) for line, lines in _xyz_records(path))
        elif kind in ("db", "json"):
            found = _database_frames(path, kind)
        else:
            as_frame = _lammps_frame if kind.startswith("lammps") else Frame
            found = (as_frame(path, None, atoms) for atoms in iread(str(path), ":", kind, False, True))
        for frame in found:
            count += 1
            yield frame
    except Exception as error:  # ASE's parsers raise errors of every kind
        part = "the rest of the file" if count else "the file"
        yield Frame(path, None, None, f"ASE cannot read {part} as {kind} ({_cause(error)})")
        return
    if not count:
        yield Frame(path, None, None, f"ASE finds no structure in the file, which it reads as {kind}")


def _database_frames(path: Path, kind: str) -> Iterator[Frame]:
    """ASE's `iread` leaves out a row's keys and data, which is where a database has its labels."""
    from ase.db import connect
    from ase.io.formats import open_with_compression

    with open_with_compression(str(path)) if kind == "json" else contextlib.nullcontext(str(path)) as source:
        for row in connect(source, kind, serial=True).select():
            atoms = row.toatoms()
            atoms.info |= {**row.data, **row.key_value_pairs}
            yield Frame(path, None, atoms)


def _lammps_frame(path: Path, line: int | None, atoms: Any) -> Frame:
    """ASE makes up what a LAMMPS file lacks: an energy of 0, and for the types 1, 2, ... hydrogen, helium and so on."""
    if "type" in atoms.arrays and (atoms.arrays["type"] == atoms.numbers).all():
        fault = (
            "its atoms have types, which ASE would take for atomic numbers. Write the elements or the masses into the "
            "file, or give the elements to ase.io.iread and pass its frames, with energy=False"
        )
        return Frame(path, line, None, fault)
    if atoms.calc is not None and atoms.calc.results.get("energy") == 0:
        del atoms.calc.results["energy"]
    return Frame(path, line, atoms)


def _xyz_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The first line and the lines of each frame, which runs up to the next count of atoms.

    ASE itself stops in silence at an empty line, and cannot find the frames that follow a truncated one.
    """
    first = 0
    lines: list[str] = []
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            text, is_comment = line.strip(), len(lines) == 1 and lines[0].isdecimal()
            if lines and text.isdecimal() and not is_comment:
                yield first, lines
                lines = []
            if text or is_comment:
                first = first if lines else number
                lines.append(text)
    if lines:
        yield first, lines


def _nine_values(tensor: re.Match[str]) -> str:
    values = re.findall(r"""[^\s,"'{}\[\]]+""", tensor[2])
    return f'{tensor[1]}="{" ".join([values[at] for at in FROM_VOIGT] if len(values) == 6 else values)}"'


def _for_ase(comment: str) -> str:
    """A frame's second line, as other programs write it, in the spelling that ASE needs."""
    comment = _QUOTES.sub(lambda quote: quote[1] or r"\'", comment)  # that of 2'-deoxy would hide the keys after it
    comment = _GEOMETRY_KEY.sub(lambda key: key[0].capitalize(), comment)  # or ASE drops the cell and the forces
    return _TENSOR.sub(_nine_values, comment)


def _xyz_frame(path: Path, line: int, lines: list[str]) -> Frame:
    from ase.io import read

    if not lines[0].isdecimal():
        return Frame(path, line, None, f"a frame begins with its number of atoms, not with {lines[0]!r:.60}")
    count = sum(not text.startswith("VEC") for text in lines[2:])
    if count != int(lines[0]) or len(lines) < 2:
        return Frame(path, line, None, f"the frame should have {lines[0]} atoms, and has {count}")
    if count and len(lines[count + 1].split()) < len(lines[2].split()):
        return Frame(path, line, None, f"the frame's last line is cut short: {lines[count + 1]!r}")
    lines[1] = _for_ase(lines[1])
    try:
        return Frame(path, line, read(io.StringIO("\n".join(lines) + "\n"), 0, "extxyz", parallel=False))
    except Exception as error:
        return Frame(path, line, None, f"ASE cannot read the frame ({_cause(error)})")
