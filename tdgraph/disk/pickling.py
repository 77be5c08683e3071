"""Pickles for another process, which hold all of a value and no more."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from tdgraph.internals.torch import is_raw


def _molecule(molecule: Any) -> Any:
    """RDKit's own pickle drops the properties of a molecule, its atoms and bonds, and rounds its coordinates."""
    options = sys.modules["rdkit.Chem"].PropertyPickleOptions
    return type(molecule), (molecule.ToBinary(options.AllProps | options.CoordsAsDouble),), vars(molecule) or None


def _molecule_reducers() -> dict[type, Callable[[Any], Any]]:
    chem = sys.modules.get("rdkit.Chem")
    return {} if chem is None else dict.fromkeys((chem.Mol, chem.RWMol), _molecule)


def keep_molecules_whole() -> None:
    """For all that multiprocessing pickles from now on, in this process."""
    for kind, reducer in _molecule_reducers().items():
        ForkingPickler.register(kind, reducer)


def _tensor(tensor: Tensor) -> Any:
    """torch's own pickle of a view holds all that it is a view of."""
    if is_raw(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
        view, tensor = tensor, tensor.detach().clone().requires_grad_(tensor.requires_grad)
        vars(tensor).update(vars(view))
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def dumps(value: Any) -> bytes:
    """By value. multiprocessing's pickler would take a file descriptor for each tensor."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_molecule_reducers(), Tensor: _tensor}
    pickler.dump(value)
    return file.getvalue()
