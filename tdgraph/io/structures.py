"""`read_structures`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tdgraph.datasets import GraphDataset
from tdgraph.io.files import Faults, as_names, matching, progress, require, unknown
from tdgraph.io.frames import GIVEN, Frame, frames
from tdgraph.io.packing import Column, as_dataset, check_kept, float_type

Name = str | Literal[False] | None

_USUAL_KEYS = {"energy": ("energy",), "forces": ("forces", "force"), "stress": ("stress",), "virial": ("virial",)}
_ALIKE = {  # such as dft_energy, TotEnergy or forces_pbe, but no setting such as energy_tol
    label: re.compile(f"^(?!.*(tol|cut)).*{word}", re.IGNORECASE)
    for label, word in zip(_USUAL_KEYS, ("energy", "force", "stress", "virial"))
}
_PER_ATOM = ("forces", "stresses", "energies", "charges", "magmoms")  # of a calculator's results
_FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
_FIELDS = {  # the level, and the shape of a row
    "z": ("node", ()),
    "pos": ("node", (3,)),
    "cell": ("graph", (3, 3)),
    "pbc": ("graph", (3,)),
    "energy": ("graph", ()),
    "forces": ("node", (3,)),
    "stress": ("graph", (3, 3)),
    "row": ("graph", ()),
}


def read_structures(
    source: Any,
    *,
    energy: Name = None,
    forces: Name = None,
    stress: Name = None,
    virial: Name = None,
    keep: str | Iterable[str] = (),
    on_error: Literal["raise", "skip"] = "raise",
) -> GraphDataset:
    """Every frame of whatever ASE reads, in the file's own units.

    Each graph has `z` [N], `pos` [N, 3], `cell` [1, 3, 3], `pbc` [1, 3] and `row` [1], its place among all the frames.
    If any frame has them, all get `energy` [1] in float64, `forces` [N, 3] and `stress` [1, 3, 3], with NaN for none.

    Args:
        source: a file, a folder of files, an `Atoms`, or an iterable of those.
        energy, forces, stress, virial: the file's key for each. None tries the usual ones, and False reads none.
            A virial gives the stress `-virial / volume`, which has ASE's sign.
        keep: further keys of frames or of atoms, each as a field of that name. "file" is the name of a frame's file.
        on_error: for a frame that cannot be read. "raise" names it, and "skip" lists it in `info["skipped"]`.

    Example:
        >>> from pathlib import Path
        >>> from tdgraph.io import read_structures
        >>> _ = Path("frames.xyz").write_text("2\\nenergy=-31.5\\nH 0 0 0\\nH 0 0 0.74\\n")
        >>> read_structures("frames.xyz")[0]
        Data(z=[2], pos=[2, 3], cell=[1, 3, 3], pbc=[1, 3], energy=[1], row=[1])
    """
    require("ase")
    keep, faults = as_names(keep), Faults(on_error)
    labels = _Labels({"energy": energy, "forces": forces, "stress": stress, "virial": virial})
    check_kept(keep, _FIELDS)
    real = float_type()
    dtypes = dict.fromkeys(_FIELDS, real) | {"z": np.int64, "pbc": np.bool_, "energy": np.float64, "row": np.int64}
    buffers, kept, sizes = {name: bytearray() for name in _FIELDS}, [_Kept(name) for name in keep], []
    keys: dict[str, None] = {}
    with progress(frames(source), "frames") as bar:
        for row, frame in enumerate(bar):
            try:
                values = _values(frame)
                keys.update(dict.fromkeys(values))
                fields = {**_geometry(frame.atoms), **labels.read(frame.atoms, values), "row": row}
                further = [column.checked(values) for column in kept]
            except ValueError as error:
                faults.add(frame.source, row, frame.line, error)
                continue
            sizes.append(len(frame.atoms))
            for name, value in fields.items():
                buffers[name] += np.asarray(value, dtypes[name]).tobytes()
            for column, value in zip(kept, further):
                column.add(value)
    called = os.fspath(source) if isinstance(source, (str, os.PathLike)) else GIVEN
    info = faults.report(called, len(sizes), "structures")
    for name in (*labels.named, *keep):
        if not matching(name, keys):
            raise unknown(called, "key", name, keys)
    labels.refuse_overlooked(called, keep)
    columns: dict[str, Column] = {
        name: (level, np.frombuffer(buffers[name], dtypes[name]).reshape(-1, *shape))
        for name, (level, shape) in _FIELDS.items()
        if name not in _USUAL_KEYS or name in labels.found
    }
    columns |= {column.name: column.joined(sizes) for column in kept}
    return as_dataset(columns, {"node": np.array(sizes, np.int64)}, info)


def _values(frame: Frame) -> dict[str, Column]:
    """By key. A calculator's results are taken as they are: ASE's getters would calculate, and apply constraints."""
    if frame.fault:
        raise ValueError(frame.fault)
    atoms = frame.atoms
    values: dict[str, Column] = {"file": ("graph", frame.source.name)} if isinstance(frame.source, Path) else {}
    values |= {str(key): ("graph", value) for key, value in atoms.info.items()}
    values |= {key: ("node", value) for key, value in atoms.arrays.items() if key not in ("numbers", "positions")}
    for key, value in (getattr(atoms.calc, "results", None) or {}).items():
        values[key] = "node" if key in _PER_ATOM else "graph", value
    return {key: column for key, column in values.items() if column[1] is not None}


def _geometry(atoms: Any) -> dict[str, np.ndarray]:
    if not len(atoms):
        raise ValueError("the frame has no atoms")
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise ValueError("its positions or its cell are not finite")
    return {"z": atoms.numbers, "pos": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}


def _as_label(label: str, value: Any, atoms: int) -> np.ndarray | None:
    """`value` in the shape of this label, if it is numbers that can be one."""
    value = np.asarray(value)
    if value.dtype.kind not in "iuf" or np.isinf(value).any():
        return None
    if label == "energy":
        return value if value.size == 1 else None
    if label == "forces":
        return value if value.shape == (atoms, 3) else None
    return value[_FROM_VOIGT] if value.shape == (6,) else value if value.shape in ((9,), (3, 3)) else None


class _Labels:
    """Finds each frame's energy, forces and stress.

    Attributes:
        keys: for each argument, those to try.
        found: the fields that some frame had.
        alike: for each argument that was left open, the keys that look as if they were meant.
    """

    def __init__(self, given: dict[str, Name]) -> None:
        if given["stress"] is not None or given["virial"] is not None:  # one speaks for both
            given = given | {label: given[label] or False for label in ("stress", "virial")}
        self.named = [key for key in given.values() if key]
        self.keys = {
            label: _USUAL_KEYS[label] if key is None else (key,) if key else () for label, key in given.items()
        }
        self.found: set[str] = set()
        self.alike: dict[str, dict[str, None]] = {label: {} for label, key in given.items() if key is None}

    def _find(self, label: str, atoms: Any, values: dict[str, Column]) -> np.ndarray | None:
        for key in (key for name in self.keys[label] for key in matching(name, values)):
            value = values[key][1]
            if value is True and label in self.alike:  # a bare word of a free comment, as in "minimum energy path"
                continue
            if (array := _as_label(label, value, len(atoms))) is None:
                needed = {"energy": "one number", "forces": "3 numbers an atom"}.get(label, "6 or 9 numbers")
                raise ValueError(f"{key!r} must be {needed}, and is {np.asarray(value).tolist()!r:.60}")
            self.found.add("stress" if label == "virial" else label)
            return array
        for key, (_, value) in values.items() if label in self.alike else ():
            if _ALIKE[label].search(key) and _as_label(label, value, len(atoms)) is not None:
                self.alike[label][key] = None
        return None

    def read(self, atoms: Any, values: dict[str, Column]) -> dict[str, Any]:
        energy, forces, stress = (self._find(label, atoms, values) for label in ("energy", "forces", "stress"))
        if stress is None and (virial := self._find("virial", atoms, values)) is not None and atoms.cell.volume:
            stress = -virial / atoms.cell.volume
        return {
            "energy": np.nan if energy is None else energy,
            "forces": np.full((len(atoms), 3), np.nan) if forces is None else forces,
            "stress": np.full(9, np.nan) if stress is None else stress,
        }

    def refuse_overlooked(self, source: str, keep: list[str]) -> None:
        overlooked = {
            label: others
            for label, keys in self.alike.items()
            if ("stress" if label == "virial" else label) not in self.found
            and (others := [key for key in keys if not matching(key, [*self.named, *keep])])
        }
        if overlooked:
            listed = ", ".join(repr(key) for keys in overlooked.values() for key in keys)
            arguments = ", ".join(f"{label}={keys[0]!r}" for label, keys in overlooked.items())
            raise ValueError(
                f"{source} has no key {' or '.join(map(repr, overlooked))}, but it has {listed}. "
                f"Pass {arguments}, or False for a label that you do not want."
            )


class _Kept:
    """A further key's value in each frame, or None."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values: list[Any] = []
        self.form: tuple[str, tuple[int, ...]] | None = None  # the level and a row's shape, of those that are numbers

    def checked(self, values: dict[str, Column]) -> Column | None:
        if not (keys := matching(self.name, values)):
            return None
        level, value = values[keys[0]]
        if not isinstance(value, (np.ndarray, np.generic, int, float)):
            return level, value
        value = np.array(value)  # a copy, since a source may reuse its `Atoms`
        if value.dtype.kind not in "biuf":
            return level, value.tolist()
        form = level, value.shape[level == "node" :]
        if self.form not in (None, form):
            raise ValueError(f"{self.name!r} has the level and shape {form}, and {self.form} in earlier frames")
        return level, value

    def add(self, column: Column | None) -> None:
        level, value = column or ("", None)
        self.values.append(value)
        if isinstance(value, np.ndarray):
            self.form = level, value.shape[level == "node" :]

    def joined(self, sizes: list[int]) -> Column:
        """Numbers get NaN where a frame lacks them, and anything else gets ""."""
        if self.form is None or not all(value is None or isinstance(value, np.ndarray) for value in self.values):
            plain = (value.tolist() if isinstance(value, np.ndarray) else value for value in self.values)
            return "graph", ["" if value is None else value for value in plain]
        level, shape = self.form
        rows = [
            np.full((size if level == "node" else 1, *shape), np.nan) if value is None else value.reshape(-1, *shape)
            for value, size in zip(self.values, sizes)
        ]
        joined = np.concatenate(rows)
        if joined.dtype.kind == "f":  # one number of a frame may be an energy, which float32 would spoil
            return level, joined.astype(np.float64 if self.form == ("graph", ()) else float_type())
        return level, joined if joined.dtype.kind == "b" else joined.astype(np.int64)
