"""Read the user's own files into a `GraphDataset`. RDKit, ASE and pandas do the parsing, and are imported on use."""

from tdgraph.io.molecules import read_molecules, read_rows
from tdgraph.io.structures import read_structures

__all__ = ["read_molecules", "read_rows", "read_structures"]
