"""Imports point one way and form no circle, and other libraries' private names stay in `internals`."""

import ast
import graphlib
from pathlib import Path

import pytest

import tdgraph

ROOT = Path(tdgraph.__file__).parent
LAYERS = [
    {"internals", "integrations"},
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


def walk_at_run_time(node):
    """As `ast.walk`, less what stands under `if TYPE_CHECKING`."""
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from walk_at_run_time(child)


def imports(tree, walk=ast.walk):
    for node in walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down():
    for path, tree in FILES.items():
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, *rest in imports(tree):
            if package == "tdgraph":
                assert rest[0] == layer or DEPTH[rest[0]] < DEPTH[layer], f"{path} imports {'.'.join(rest)}"


def circle(modules):
    """A circle of imports among `modules`, which are syntax trees by dotted name; or None."""

    def module_of(steps):
        return next(filter(modules.__contains__, (".".join(steps[:end]) for end in range(len(steps), 0, -1))), None)

    graph = {name: set(map(module_of, imports(tree, walk_at_run_time))) - {name} for name, tree in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_circle_of_imports():
    names = {path: ".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in FILES}
    assert circle({names[path].removesuffix(".__init__"): tree for path, tree in FILES.items()}) is None


@pytest.mark.parametrize(
    ("source", "is_circle"),
    [
        ("from p.a import name", True),
        ("import p.a", True),
        ("from p import name", True),
        ("def late():\n    from p import a", True),
        ("if TYPE_CHECKING:\n    from p import a", False),
        ("from p import c", False),
    ],
)
def test_which_imports_close_a_circle(source, is_circle):
    sources = {"p": "from p.a import name", "p.a": "from p import b", "p.b": source, "p.c": ""}
    assert bool(circle({name: ast.parse(text) for name, text in sources.items()})) == is_circle


def test_other_frameworks_and_their_call_stacks_stay_in_integrations():
    frameworks = {"lightning", "pytorch_lightning", "accelerate", "torchdata"}
    for path, tree in FILES.items():
        assert not frameworks & {steps[0] for steps in imports(tree)}, path
        if path.parent.name in ("loading", "batch", "datasets", "training"):
            assert "_getframe" not in {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}, path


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
