"""The padding rules, one file for each family of operators. Importing this fills `padder.RULES`."""

from tdgraph.static.rules import (
    attention,
    factories,
    fused,
    indexing,
    kernels,
    norms,
    ordering,
    pointwise,
    products,
    reductions,
    search,
    selection,
    views,
    windows,
)

__all__ = [
    "attention",
    "factories",
    "fused",
    "indexing",
    "kernels",
    "norms",
    "ordering",
    "pointwise",
    "products",
    "reductions",
    "search",
    "selection",
    "views",
    "windows",
]
