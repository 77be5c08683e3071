"""The examples in the docstrings of public names run, and the main names have one."""

import doctest
import inspect

import pytest

import tdgraph

NEED_AN_EXAMPLE = {
    "tdgraph.BudgetSampler",
    "tdgraph.DatasetWriter",
    "tdgraph.DataLoader",
    "tdgraph.transforms.BatchTransform",
    "tdgraph.Field",
    "tdgraph.GraphBatch",
    "tdgraph.Segments",
    "tdgraph.nn.Pool",
    "tdgraph.nn.global_add_pool",
    "tdgraph.ops.segment_broadcast",
    "tdgraph.ops.segment_reduce",
    "tdgraph.ops.segment_softmax",
    "tdgraph.scatter.scatter",
}


def docstrings(owner, name):
    """Its own, and those of its public members. What other libraries wrote is left out."""
    if getattr(owner, "__module__", "tdgraph").startswith("tdgraph"):
        yield name, owner.__doc__ or ""
    if inspect.ismodule(owner):
        for each in owner.__all__:
            yield from docstrings(getattr(owner, each), f"{name}.{each}")
    elif inspect.isclass(owner):
        for each in dir(owner):
            member = inspect.getattr_static(owner, each, None)
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if each[0] != "_" and inspect.isfunction(member) and member.__module__.startswith("tdgraph."):
                yield f"{name}.{each}", member.__doc__ or ""


EXAMPLES = {name: text for name, text in docstrings(tdgraph, "tdgraph") if ">>>" in text}


@pytest.mark.parametrize("name", sorted(NEED_AN_EXAMPLE | EXAMPLES.keys()))
def test_example(name, tmp_path, monkeypatch):
    """Each starts with no names, so that it can be pasted as it is."""
    assert name in EXAMPLES, f"{name} has no example in its docstring"
    monkeypatch.chdir(tmp_path)
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, 0))
    assert result.attempted and not result.failed
