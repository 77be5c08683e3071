"""`read_structures`."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tdgraph.datasets import GraphDataset
from tdgraph.io.files import Faults, as_names, matching, progress, require, unknown
from tdgraph.io.frames import FROM_VOIGT, GIVEN, Frame, frames
from tdgraph.io.packing import Column, as_dataset, check_kept, float_type

Name = str | Literal[False] | None

_USUAL_KEYS = {"energy": ("energy",), "forces": ("forces", "force"), "stress": ("stress",), "virial": ("virial",)}
_ALIKE = {  # such as dft_energy, TotEnergy or forces_pbe, but no setting such as energy_tol
    label: re.compile(f"^(?!.*(tol|cut)).*{word}", re.IGNORECASE)
    for label, word in zip(_USUAL_KEYS, ("energy", "force", "stress", "virial"))
}
_PER_ATOM = ("forces", "stresses", "energies", "charges", "magmoms")  # of a calculator's results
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
    """Read whatever ASE reads into a `GraphDataset`, with a graph for every frame, in the file's own units.

    It needs ASE, which comes with the extra `structures`. The graphs have no edges yet: `PeriodicGraph` adds them.

    Args:
        source: a file, a folder of files, an `Atoms`, or an iterable of those. A folder is read in the order of its
            names. Of an `Atoms`, the results that its calculator already holds are read.
        energy: the key of the energy. None tries "energy", and False reads none.
        forces: the key of the forces. None tries "forces" and "force", and False reads none.
        stress: the key of the stress, which has 9 values, or 6 in Voigt order, with ASE's sign. None tries "stress" and
            then the virial. False reads none, and tries no virial either.
        virial: the key of a virial, which gives the stress `-virial / volume`. None tries "virial" unless `stress` is
            given, and False reads none.
        keep: further keys of frames or of atoms, each as a field of that name. A frame that lacks one gets NaN, or ""
            for text. "file" is the name of a frame's file.
        on_error: for a frame that cannot be read. "raise" names it. "skip" leaves it out, lists its row and the message
            in `info["skipped"]`, and warns once.

    Returns:
        Graphs with `z` [N], `pos` [N, 3], `cell` [1, 3, 3], `pbc` [1, 3] and `row` [1], the place among all the frames
        from 0. Of `energy` [1] in float64, `forces` [N, 3] and `stress` [1, 3, 3], they have those that any frame has,
        with NaN for the other frames. If some frames have partly occupied sites, `info["disordered"]` lists their rows.

    Raises:
        ValueError: for a bad frame, with the file, the row and the cause; for an unknown key, with those that exist;
            or if a key such as "dft_energy" stands in place of the usual one, and the argument is None.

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
    disordered: dict[int, Path | str] = {}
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
            if _is_disordered(frame.atoms):
                disordered[row] = frame.source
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
    if disordered:
        info["disordered"] = rows = list(disordered)
        warnings.warn(
            f"{len(rows)} of {len(sizes)} frames have partly occupied sites, each of which ASE fills with one whole "
            f"atom; see info['disordered']. The first: {disordered[rows[0]]}, row {rows[0]}.",
            stacklevel=2,
        )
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


def _is_disordered(atoms: Any) -> bool:
    """Of a CIF, ASE notes the share of each element in each site."""
    sites = atoms.info.get("occupancy")
    shares = [share for site in sites.values() for share in site.values()] if isinstance(sites, dict) else []
    return any(isinstance(share, (int, float)) and share < 0.99 for share in shares)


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
    return value[FROM_VOIGT] if value.shape == (6,) else value if value.shape in ((9,), (3, 3)) else None


class _Labels:
    """Finds each frame's energy, forces and stress.

    Attributes:
        keys: for each argument, those to try.
        found: the fields that some frame had.
        alike: for each argument that was left open, the keys that look as if they were meant.
        beside: for each argument, the keys of the frames in which it was found.
    """

    def __init__(self, given: dict[str, Name]) -> None:
        for label, other in (("stress", "virial"), ("virial", "stress")):
            if (key := given[label]) and other in key.casefold() and label not in key.casefold():
                raise ValueError(
                    f"{label}={key!r} names a {other}, which has another sign and unit: pass {other}={key!r}"
                )
        if given["stress"] is not None or given["virial"]:  # one speaks for both
            given = given | {label: given[label] or False for label in ("stress", "virial")}
        self.named = [key for key in given.values() if key]
        self.keys = {
            label: _USUAL_KEYS[label] if key is None else (key,) if key else () for label, key in given.items()
        }
        self.found: set[str] = set()
        self.beside: dict[str, set[str]] = {label: set() for label in given}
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
            self.beside[label].update(values)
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
        """A key that never stands beside the usual one is the label under another name, as in joined files."""
        beside = self.beside | dict.fromkeys(("stress", "virial"), self.beside["stress"] | self.beside["virial"])
        overlooked = {
            label: others
            for label, keys in self.alike.items()
            if (others := [key for key in keys if key not in beside[label] and not matching(key, [*self.named, *keep])])
        }
        if overlooked:
            listed = ", ".join(repr(key) for keys in overlooked.values() for key in keys)
            arguments = ", ".join(f"{label}={keys[0]!r}" for label, keys in overlooked.items())
            is_mixed = any(beside[label] for label in overlooked)
            raise ValueError(
                f"{source} has frames with no key {' or '.join(map(repr, overlooked))}, but with {listed}. "
                f"Pass {arguments}, or False for a label that you do not want."
                + " Its other frames have the usual key: to read both, give the label one name."
                * is_mixed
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
