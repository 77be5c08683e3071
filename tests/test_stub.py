"""What editors and notebooks offer on a `GraphBatch`: interface.pyi and `dir` agree with the class."""

import ast
import doctest
import inspect
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data

import tdgraph
from tdgraph import GraphBatch, collate
from tdgraph.batch.fields import DERIVED, OPTIONAL, WIDTHS
from tdgraph.batch.inherited import DOCUMENTED
from tests.graphs import citation, sample

ROOT = Path(tdgraph.__file__).parent
STUB = ast.parse((ROOT / "interface.pyi").read_text(encoding="utf-8"))
TOP = {node.name: node for node in STUB.body if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
BODY = TOP["GraphBatch"].body
FUNCTIONS = [node for node in BODY if isinstance(node, ast.FunctionDef)]
NAMES = {node.name for node in FUNCTIONS} | {node.target.id for node in BODY if isinstance(node, ast.AnnAssign)}
BY_TYPE = {"node_types", "edge_types", "x_dict", "edge_index_dict", "batch_dict", "ptr_dict"}
DYNAMIC = {*DERIVED, *OPTIONAL, *WIDTHS, *BY_TYPE}  # `__getattr__` gives these
# Either `object` declares these already, or only other libraries call them.
UNDECLARED = {"__init__", "__eq__", "__ne__", "__hash__", "__repr__", "__reduce_ex__"}
UNDECLARED |= {"__copy__", "__deepcopy__", "__getitems__", "__torch_function__"}


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(node):
    """The stub's function, as one that can be inspected."""
    arguments = ast.parse(ast.unparse(node)).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return eval(f"lambda {ast.unparse(arguments)}: None")


def parameters(function):
    return [
        (parameter.name, parameter.kind, parameter.default)
        for parameter in inspect.signature(function).parameters.values()
    ]


def test_the_stub_has_the_names_of_the_class_and_no_others():
    special = {name for name in GraphBatch._own_names if name.endswith("__") and callable(getattr(GraphBatch, name))}
    assert (special - UNDECLARED) | public(GraphBatch._own_names) | DOCUMENTED | DYNAMIC == NAMES


@pytest.mark.parametrize("node", [node for node in FUNCTIONS if node.name not in DYNAMIC], ids=lambda node: node.name)
def test_signatures(node):
    member = inspect.getattr_static(GraphBatch, node.name)
    decorators = {ast.unparse(decorator) for decorator in node.decorator_list} - {"overload"}
    assert decorators == {kind.__name__ for kind in (property, classmethod) if isinstance(member, kind)}
    if node.name in DOCUMENTED:
        # TensorClass forwards these, and their later arguments differ between versions of tensordict.
        named = [
            parameter
            for parameter in parameters(declared(node))
            if parameter[1] is inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]
        assert named == parameters(getattr(TensorDict, node.name))[: len(named)]
    elif not isinstance(member, property):
        assert parameters(declared(node)) == parameters(getattr(member, "__func__", member))


def test_collate_is_declared_with_the_class():
    assert parameters(declared(TOP["collate"])) == parameters(collate)
    assert ast.unparse(TOP["collate"].returns) == "GraphBatch"


def test_every_declared_name_can_be_read():
    plain, typed = collate([Data(x=torch.ones(2, 1))]), collate(sample(citation, 2))
    for name in NAMES:
        getattr(typed if name in BY_TYPE else plain, name)


def test_every_name_has_a_docstring():
    for node, following in zip(BODY, [*BODY[1:], None]):
        if isinstance(node, ast.AnnAssign):
            assert isinstance(following, ast.Expr), node.target.id
    assert not [node.name for node in [*TOP.values(), *FUNCTIONS] if not ast.get_docstring(node)]


@pytest.mark.parametrize("name", TOP)
def test_examples(name):
    example = doctest.DocTestParser().get_doctest(ast.get_docstring(TOP[name]), {}, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_the_stub_and_the_class_have_the_same_docstrings():
    assert ast.get_docstring(TOP["GraphBatch"]) == inspect.getdoc(GraphBatch)
    assert ast.get_docstring(TOP["collate"]) == inspect.getdoc(collate)
    for node in FUNCTIONS:
        if node.name in public(NAMES) - DYNAMIC - DOCUMENTED - {"lazy_stack", "maybe_dense_stack"}:
            assert ast.get_docstring(node) == inspect.getdoc(getattr(GraphBatch, node.name)), node.name


def test_no_stub_hides_source_from_mypy():
    assert not [stub for stub in ROOT.rglob("*.pyi") if stub.with_suffix(".py").exists()]


def test_dir_lists_the_interface_and_the_fields():
    batch = collate([Data(x=torch.ones(2, 1), norm=torch.ones(2), name="water", nested={"a": 1}, **{"a b": 1})])
    interface = public(NAMES) - OPTIONAL - BY_TYPE
    assert public(dir(batch)) == public(dir(batch[0])) == interface | {"x", "norm", "name", "nested"}
    batch.h = batch.x
    del batch.norm
    assert public(dir(batch)) == interface | {"x", "h", "name", "nested"}


def test_dir_of_a_heterogeneous_batch():
    batch = collate(sample(citation, 2))
    names = public(dir(batch))
    assert names >= BY_TYPE and not names & {"x", "ptr", "batch"}
    assert not [name for name in names if not hasattr(batch, name)]
