"""The switches and module globals through which PyG reaches its compiled extensions."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch_geometric.typing

from tdgraph.internals.required import require

# PyG 2.6 and 2.7 bind these when they are imported.
_TORCH_CLUSTER_USERS = {"edge_conv": "knn", "gravnet_conv": "knn", "x_conv": "knn_graph"}


def _module_with(module: str, name: str) -> ModuleType:
    require(f"torch_geometric.{module}", name)
    return importlib.import_module(f"torch_geometric.{module}")


def _set(module: str, name: str, value: Any) -> None:
    setattr(_module_with(module, name), name, value)


def searches_with_pyg_lib() -> bool:
    """True from PyG 2.8, which ignores torch-cluster."""
    return hasattr(torch_geometric.typing, "WITH_KNN")


def enable_search_operators(offsets: Callable[..., Any]) -> None:
    """PyG reads these at each call. `WITH_PYG_LIB` stays off, since it also chooses samplers and matrix products."""
    for name in ("WITH_FPS", "WITH_KNN", "WITH_NEAREST", "WITH_RADIUS"):
        _set("typing", name, True)
    _set("nn.pool", "_batch_to_ptr", offsets)


def give_torch_cluster(package: ModuleType) -> None:
    """`WITH_TORCH_CLUSTER` stays off, so that what needs random walks keeps PyG's own error."""
    _set("typing", "WITH_TORCH_CLUSTER_BATCH_SIZE", True)
    for module in ("typing", "nn.pool"):
        _set(module, "torch_cluster", package)
    for module, name in _TORCH_CLUSTER_USERS.items():
        _set(f"nn.conv.{module}", name, getattr(package, name))


def replace_triplets(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns PyG's function. Only its code is replaced, so that this also reaches whoever has imported it by name."""
    triplets = _module_with("nn.models.dimenet", "triplets").triplets
    triplets.__code__ = function.__code__
    return triplets


def script_as_operator(function: Callable[..., Any], operator: str) -> None:
    """Where TorchScript meets a call of `function`, it calls `operator`, and does not read the function's source."""
    require("torch.jit._builtins", "_register_builtin")
    torch.jit._builtins._register_builtin(function, operator)


def repair_dimenet_basis() -> None:
    """PyG 2.6 calls `np.math.factorial`, which NumPy 2 lacks. That one function gets an `np` that has it."""
    module = importlib.import_module("torch_geometric.nn.models.dimenet_utils")
    function = getattr(module, "sph_harm_prefactor", None)
    if function and "math" in function.__code__.co_names and "math" not in vars(module) | vars(np):
        names = vars(module) | {"np": SimpleNamespace(math=math, pi=math.pi)}
        vars(module)["sph_harm_prefactor"] = FunctionType(function.__code__, names)
