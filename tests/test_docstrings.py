"""The examples in the docstrings of public names run, and the main names have one."""

import doctest
import inspect

import pytest

import tdgraph
from docs.make_api import read_package


def names_in(module):
    return {f"{module.__name__}.{name}" for name in module.__all__}


NEED_AN_EXAMPLE = {
    *(f"tdgraph.{name}" for name in tdgraph.__all__ if not inspect.ismodule(getattr(tdgraph, name))),
    *names_in(tdgraph.io),
    *names_in(tdgraph.neighbors),
    *names_in(tdgraph.nn),
    *names_in(tdgraph.ops),
    "tdgraph.scatter.scatter",
    "tdgraph.scatter.segment_coo",
    "tdgraph.scatter.segment_csr",
    "tdgraph.transforms.BatchTransform",
    "tdgraph.transforms.Compose",
}


def docstrings(owner, name):
    """Its own, and those of its public members. What other libraries wrote is left out."""
    if getattr(owner, "__module__", "tdgraph").startswith("tdgraph"):
        yield name, owner.__doc__ or ""
    if inspect.ismodule(owner):
        for member_name in owner.__all__:
            yield from docstrings(getattr(owner, member_name), f"{name}.{member_name}")
    elif inspect.isclass(owner):
        for member_name in dir(owner):
            member = inspect.getattr_static(owner, member_name, None)
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if member_name[0] != "_" and inspect.isfunction(member) and member.__module__.startswith("tdgraph."):
                yield f"{name}.{member_name}", member.__doc__ or ""


EXAMPLES = {name: inspect.cleandoc(text) for name, text in docstrings(tdgraph, "tdgraph") if ">>>" in text}
# The reference takes `GraphBatch` from its stub, whose examples may differ from the class's.
EXAMPLES |= {
    f"interface.pyi:{entry.name}": entry.docstring
    for entry in read_package()["GraphBatch"].walk()
    if ">>>" in entry.docstring and entry.docstring != EXAMPLES.get(f"tdgraph.{entry.name}")
}


@pytest.mark.parametrize("name", sorted(NEED_AN_EXAMPLE | EXAMPLES.keys()))
def test_example(name, tmp_path, monkeypatch):
    """Each starts with no names, so that it can be pasted as it is."""
    assert name in EXAMPLES, f"{name} has no example in its docstring"
    monkeypatch.chdir(tmp_path)
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, 0))
    assert result.attempted and not result.failed
