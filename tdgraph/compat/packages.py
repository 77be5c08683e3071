"""The modules that `import torch_scatter` and `import torch_cluster` find."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from tdgraph import neighbors, scatter
from tdgraph.compat import cluster
from tdgraph.compat.torchscript import make_callable
from tdgraph.ops.indexed import aligned


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` in the shape of `other`. A vector lies along `dim`, and anything else along the first dimensions."""
    return aligned(src, other, dim).expand_as(other)


def _module(name: str, contents: Mapping[str, Any], is_package: bool) -> ModuleType:
    def missing(attribute: str) -> NoReturn:
        # Not a function that fails when it is called: `hasattr` and `except ImportError` must find their fallbacks.
        raise AttributeError(
            f"{name}.{attribute} is not among the stand-ins of tdgraph.compat. "
            f"It needs the real {name.partition('.')[0].replace('_', '-')}."
        )

    spec = ModuleSpec(name, None, origin=__file__, is_package=is_package)
    module = importlib.util.module_from_spec(spec)
    # With `__file__`, a failed `from ... import` shows who serves the module.
    vars(module).update(contents, __all__=list(contents), __getattr__=missing, __file__=__file__)
    return module


def _add(package: str, version: str, modules: Mapping[str, Mapping[str, Any]]) -> None:
    """All at once, since a later import of the submodule `knn` would replace the package's function `knn`.

    Args:
        modules: the contents of each, by its name within the package. A parent comes before its children.
    """
    made: dict[str, ModuleType] = {}
    for path, contents in modules.items():
        name = f"{package}.{path}" if path else package
        made[name] = _module(name, contents, not path or any(other.startswith(f"{path}.") for other in modules))
        if path:
            parent, _, child = name.rpartition(".")
            vars(made[parent]).setdefault(child, made[name])
    vars(made[package])["__version__"] = version
    sys.modules.update(made)
    functions = {function: name for contents in modules.values() for name, function in contents.items()}
    for function, name in functions.items():
        make_callable(function, name)


def _take(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


class _RefuseBackend(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """TDGRAPH_BACKEND=torch_scatter stays an error. On the stand-in, that back end would call itself without end."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "tdgraph.kernels.torch_scatter.reduce" else None

    def exec_module(self, module: ModuleType) -> None:
        raise ImportError("torch_scatter is only the stand-in of tdgraph.compat")


def add_torch_scatter() -> None:
    plain = ("scatter", "scatter_sum", "scatter_add", "scatter_mul", "scatter_mean", "scatter_min", "scatter_max")
    softmax = ("scatter_softmax", "scatter_log_softmax")
    modules = {
        "": _take(scatter, *scatter.__all__),
        "scatter": _take(scatter, *plain) | {"broadcast": broadcast},
        "segment_coo": _take(scatter, *(name for name in scatter.__all__ if name.endswith("_coo"))),
        "segment_csr": _take(scatter, *(name for name in scatter.__all__ if name.endswith("_csr"))),
        "composite": _take(scatter, "scatter_std", "scatter_logsumexp", *softmax),
        "composite.std": _take(scatter, "scatter_std"),
        "composite.logsumexp": _take(scatter, "scatter_logsumexp"),
        "composite.softmax": _take(scatter, *softmax),
        "utils": {"broadcast": broadcast},
    }
    _add("torch_scatter", "2.1.2", modules)
    sys.meta_path.insert(0, _RefuseBackend())


def add_torch_cluster() -> None:
    served = {
        "fps": _take(cluster, "fps"),
        "knn": _take(cluster, "knn", "knn_graph"),
        "nearest": _take(cluster, "nearest"),
        "radius": _take(neighbors, "radius", "radius_graph"),
    }
    functions = {name: function for contents in served.values() for name, function in contents.items()}
    # These are empty, so that the error names the function that was wanted.
    lacking: dict[str, dict[str, Any]] = {name: {} for name in ("graclus", "grid", "rw", "sampler")}
    _add("torch_cluster", "1.6.3", {"": functions, **served, **lacking})
