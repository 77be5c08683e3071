"""Stand-ins for PyG's compiled extensions, for code that cannot be changed to import tdgraph's functions.

Call `install()`, or run `python -m tdgraph.compat script.py [args]`, which calls it and then runs the script.
"""

from __future__ import annotations

import importlib.util
import sys

from torch import Tensor

__all__ = ["install"]

_is_installed = False


def _is_missing(package: str) -> bool:
    if package in sys.modules:
        return False
    spec = importlib.util.find_spec(package)
    return spec is None or spec.origin is None  # a bare folder of that name is no installation


def _triplets(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, ...]:
    from tdgraph.neighbors import triplets  # here, since this code runs among PyG's globals

    return triplets(edge_index, num_nodes)


def install() -> None:
    """Serve `torch_scatter`, `torch_cluster`, and PyG's neighbour search and triplets, for the rest of this process.

    A package that is really installed is left alone, and so is PyG's use of it. A second call does nothing.

    Example:
        >>> import tdgraph.compat
        >>> tdgraph.compat.install()  # doctest: +SKIP
        >>> from torch_cluster import radius_graph  # doctest: +SKIP
    """
    global _is_installed
    if _is_installed:
        return
    from tdgraph.compat import operators, packages, torchscript
    from tdgraph.internals import extensions

    # PyG is imported by now, and has found no torch-scatter. So its own scatters keep their results and speed.
    if _is_missing("torch_scatter"):
        packages.add_torch_scatter()
    if _is_missing("torch_cluster"):
        packages.add_torch_cluster()
        if not extensions.searches_with_pyg_lib():
            extensions.give_torch_cluster(sys.modules["torch_cluster"])
    if _is_missing("pyg_lib") and extensions.searches_with_pyg_lib():
        operators.register()
        extensions.enable_search_operators(operators.offsets)
        torchscript.make_callable(operators.offsets, "batch_to_ptr")
    if _is_missing("torch_sparse"):
        schema = f"(Tensor edge_index, int num_nodes) -> ({', '.join(['Tensor'] * 7)})"
        torchscript.make_callable(extensions.replace_triplets(_triplets), "triplets", schema)
        extensions.repair_dimenet_basis()
    _is_installed = True
