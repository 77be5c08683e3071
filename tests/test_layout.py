"""Imports point one way, and other libraries' private names stay in `internals`."""

import ast
from pathlib import Path

import tdgraph

ROOT = Path(tdgraph.__file__).parent
LAYERS = [
    {"internals"},
    {"kernels"},
    {"ops"},
    {"neighbors", "nn", "scatter"},
    {"packed", "static"},
    {"pyg", "disk"},
    {"batch"},
    {"transforms"},
    {"datasets", "graphed"},
    {"loading", "compat", "training", "io"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
FILES = {path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down():
    for path, tree in FILES.items():
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, *rest in imports(tree):
            if package == "tdgraph":
                assert rest[0] == own or DEPTH[rest[0]] < DEPTH[own], f"{path} imports {'.'.join(rest)}"


def test_private_names_of_other_libraries():
    for path, tree in FILES.items():
        if path.parent.name != "internals":
            names = [
                *imports(tree),
                *(ast.unparse(n).split(".") for n in ast.walk(tree) if isinstance(n, ast.Attribute)),
            ]
            for package, *rest in names:
                if package in ("torch", "tensordict", "torch_geometric"):
                    assert not [step for step in rest if step[0] == "_" and step[1] != "_"], path
