"""The atoms and bonds of many molecules as flat arrays, with the values of PyG's `from_rdmol`."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch_geometric.utils.smiles import e_map, x_map

from tdgraph.io import sdf

ATOM_FEATURES = {  # PyG's name, and RDKit's method
    "atomic_num": "GetAtomicNum",
    "chirality": "GetChiralTag",
    "degree": "GetTotalDegree",
    "formal_charge": "GetFormalCharge",
    "num_hs": "GetTotalNumHs",
    "num_radical_electrons": "GetNumRadicalElectrons",
    "hybridization": "GetHybridization",
    "is_aromatic": "GetIsAromatic",
    "is_in_ring": "IsInRing",
}
BOND_FEATURES = {"bond_type": "GetBondType", "stereo": "GetStereo", "is_conjugated": "GetIsConjugated"}


class Molecules(NamedTuple):
    """A run of records. Only those without a fault have entries, in types that are small to send and to keep.

    Attributes:
        faults: by position in the run, why a record cannot be read.
        sizes: [B, 2], the atoms and the edges of each.
        x: [N, 9].
        edges: [E, 5]: the source, the destination, and `edge_attr`.
        pos: [N, 3] from an SDF, with NaN for a molecule in 2D.
        smiles, properties: from an SDF.
    """

    faults: dict[int, str]
    sizes: np.ndarray
    x: np.ndarray
    edges: np.ndarray
    pos: np.ndarray
    smiles: list[str]
    properties: list[dict[str, str]]


class _Codes(dict[tuple[Any, ...], bytes]):
    """PyG's codes for RDKit's values. Few kinds of atom and bond occur, so each is looked up once."""

    def __init__(self, names: Iterable[str], categories: dict[str, list[Any]]) -> None:
        self.categories = {name: categories[name] for name in names}

    def __missing__(self, values: tuple[Any, ...]) -> bytes:
        codes = []
        for (name, known), value in zip(self.categories.items(), values):
            value = str(value) if isinstance(known[0], str) else value
            if value not in known:
                raise ValueError(f"PyG's features have no code for the {name} {value}")
            codes.append(known.index(value))
        self[values] = bytes(codes)
        return self[values]


def _from_smiles(smiles: str) -> Any:
    from rdkit import Chem

    if not smiles:
        raise ValueError("it has no SMILES")
    mol = Chem.MolFromSmiles(smiles) if smiles.isascii() else None  # RDKit would drop other letters at the ends
    if mol is None:
        problems = Chem.DetectChemistryProblems(Chem.MolFromSmiles(smiles, sanitize=False) or Chem.Mol())
        raise ValueError(f"{smiles!r} is no valid SMILES" + (f": {problems[0].Message()}" if problems else ""))
    if mol.HasProp("_Name") and mol.GetProp("_Name"):
        raise ValueError(f"the SMILES {smiles!r} has a space, at which RDKit would end the molecule")
    return mol


def _encoded(members: list[Any], getters: Sequence[Any], codes: _Codes) -> bytes:
    """The features of atoms or bonds. `map` and `zip` keep the loops out of Python."""
    return b"".join(map(codes.__getitem__, zip(*[map(getter, members) for getter in getters])))


def featurize(records: Sequence[str], is_sdf: bool) -> Molecules:
    """`records` are SMILES, or the records of an SDF."""
    from rdkit import Chem, rdBase

    atom_codes, bond_codes = _Codes(ATOM_FEATURES, x_map), _Codes(BOND_FEATURES, e_map)
    atom_getters = [getattr(Chem.Atom, method) for method in ATOM_FEATURES.values()]
    bond_getters = [getattr(Chem.Bond, method) for method in BOND_FEATURES.values()]
    x, edge_attr, sources, destinations = bytearray(), bytearray(), array("i"), array("i")
    faults, sizes, pos, smiles, properties = {}, [], [np.empty((0, 3))], [], []
    with rdBase.BlockLogs():
        for at, record in enumerate(records):
            try:
                mol = sdf.molecule(record) if is_sdf else _from_smiles(record)
                atoms = list(map(mol.GetAtomWithIdx, range(mol.GetNumAtoms())))  # `GetAtoms()` is far slower
                bonds = list(map(mol.GetBondWithIdx, range(mol.GetNumBonds())))
                atom_values = _encoded(atoms, atom_getters, atom_codes)
                bond_values = _encoded(bonds, bond_getters, bond_codes)
                text = Chem.MolToSmiles(Chem.RemoveHs(mol)) if is_sdf else record
            except (ValueError, RuntimeError) as error:
                faults[at] = str(error)
                continue
            sizes.append((len(atoms), 2 * len(bonds)))
            x += atom_values
            edge_attr += bond_values
            sources.extend(map(Chem.Bond.GetBeginAtomIdx, bonds))
            destinations.extend(map(Chem.Bond.GetEndAtomIdx, bonds))
            if is_sdf:
                conformer = mol.GetConformer()
                pos.append(conformer.GetPositions() * (1 if conformer.Is3D() else np.nan))
                smiles.append(text)
                properties.append(sdf.properties(mol))
    counts = np.array(sizes, np.int64).reshape(-1, 2)
    edges = np.column_stack([sources, destinations, np.frombuffer(edge_attr, np.uint8).reshape(-1, 3)])
    edges = edges[:, [0, 1, 2, 3, 4, 1, 0, 2, 3, 4]].reshape(-1, 5)  # both ways
    edges = edges[np.lexsort((edges[:, 1], edges[:, 0], np.arange(len(counts)).repeat(counts[:, 1])))]
    features = np.frombuffer(x, np.uint8).reshape(-1, len(ATOM_FEATURES))
    return Molecules(faults, counts, features, edges, np.concatenate(pos), smiles, properties)
