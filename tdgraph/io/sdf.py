"""Cut an SDF into its records, which RDKit then reads one by one. So a damaged record never takes the next along."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tdgraph.io.files import extension, open_text

END = "$$$$"
# RDKit reads a value up to an empty line. Without one, the value would take in the next field or the end mark.
_UNENDED_VALUE = re.compile(r"\n(?<!\n\n)(?<!M  END\n)(?=>[^\n<]*<.*>|\$\$\$\$)")


def is_sdf(path: Path) -> bool:
    return extension(path) in (".sdf", ".sd", ".mol")


def records(path: Path) -> Iterator[tuple[int, str]]:
    """The first line and the text of each."""
    first = 1
    lines: list[str] = []
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            lines.append(line.rstrip() + "\n")
            if line.startswith(END):
                if any(map(str.strip, lines[:-1])):
                    yield first, "".join(lines)
                first, lines = number + 1, []
    if any(map(str.strip, lines)):
        yield first, "".join(lines) + f"\n{END}\n" * (first == 1)  # a file of one molecule needs no end mark


def _supplied(record: str, sanitize: bool, without_hydrogens: bool) -> Any:
    from rdkit import Chem

    atoms, mark, fields = record.partition("\nM  END")
    supplier = Chem.SDMolSupplier()
    supplier.SetData(atoms + _UNENDED_VALUE.sub("\n\n", mark + fields), sanitize=sanitize, removeHs=without_hydrogens)
    return next(supplier, None)


def molecule(record: str) -> Any:
    """RDKit's molecule. It keeps its hydrogens if it has 3D coordinates."""
    from rdkit import Chem

    if END not in record:
        raise ValueError(f"the file ends before this record's {END}")
    if record.count("\nM  END") > 1:
        raise ValueError(f"it holds several molecules, with no {END} between them")
    mol = _supplied(record, True, False)
    if mol is None:
        if (unchecked := _supplied(record, False, False)) is not None:
            Chem.SanitizeMol(unchecked)  # which raises with the cause
        raise ValueError("RDKit cannot read its atoms and bonds")
    if not mol.GetNumAtoms():
        raise ValueError("it has no atoms")
    if mol.GetConformer().Is3D() or mol.GetNumHeavyAtoms() == mol.GetNumAtoms():
        return mol
    return _supplied(record, True, True) or mol


def properties(mol: Any) -> dict[str, str]:
    """Its data fields as text. Its title is "name", unless a data field is called so."""
    found = {key.strip(): mol.GetProp(key).strip() for key in mol.GetPropNames()}
    return found if "name" in map(str.casefold, found) else {"name": mol.GetProp("_Name").strip(), **found}


def cells(record: str) -> dict[str, str]:
    """The `properties` of any record, as far as RDKit can read them."""
    mol = _supplied(record, False, False)
    return {} if mol is None else properties(mol)
