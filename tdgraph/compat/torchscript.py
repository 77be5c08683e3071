"""Lets code under `torch.jit.script` call the stand-ins, whose own source TorchScript cannot compile."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from tdgraph.internals.extensions import script_as_operator

_LIBRARY = torch.library.Library("tdgraph_compat", "FRAGMENT")  # the operators last as long as it does
_SCHEMA_TYPES = {
    "Tensor | None": "Tensor?",
    "int | None": "int?",
    "Tensor | float | None": "float?",
    "Tensor | list[int] | None": "Tensor?",
    "Pair": "(Tensor, Tensor)",
}


def _argument(parameter: inspect.Parameter) -> str:
    text = f"{_SCHEMA_TYPES.get(parameter.annotation, parameter.annotation)} {parameter.name}"
    if parameter.default is parameter.empty:
        return text
    return f"{text}={json.dumps(parameter.default) if isinstance(parameter.default, str) else parameter.default}"


def make_callable(function: Callable[..., Any], name: str, schema: str | None = None) -> None:
    """Register an operator `name` that runs `function`. Its `schema` comes from the annotations by default."""
    if schema is None:
        signature = inspect.signature(function)
        result = _SCHEMA_TYPES.get(signature.return_annotation, signature.return_annotation)
        schema = f"({', '.join(map(_argument, signature.parameters.values()))}) -> {result}"
    # Conservative, so that TorchScript neither drops a call that only writes to `out`, nor merges two random ones.
    _LIBRARY.define(name + schema, alias_analysis="CONSERVATIVE")
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    script_as_operator(function, f"{_LIBRARY.ns}::{name}")
