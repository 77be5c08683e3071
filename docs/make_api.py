"""Write docs/api.md from the docstrings of the public names: `./run docs/make_api.py [OUTPUT]`.

The page must be the same on every Python, torch and PyG. So it shows no annotations, and no signature or docstring
that another library wrote.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tdgraph

INTRODUCTION = """\
<!-- Generated from the docstrings. To change this page, edit those and run ./run docs/make_api.py -->

# API reference

The names on this page are public. Every other module and name may change. In shapes, `B` counts graphs, `N` nodes or
rows, and `E` edges. A layer or a transform that is shown with `...` or `*args` takes the arguments of PyG's class of
that name."""

# The page starts with these, in this order, and links each to its part of the manual. Any other public name follows.
GUIDES = {
    "DataLoader": "[Moving from PyG](migration.md), [Loading at scale](loading.md)",
    "capture": "[Training with CUDA graphs](training.md)",
    "TrainStep": "[Training with CUDA graphs](training.md#trainstep)",
    "DenseDataLoader": "[Get the fast path](migration.md#get-the-fast-path)",
    "BudgetSampler": "[Size budgets](loading.md#size-budgets)",
    "GraphDataset": "[Data sets](datasets.md)",
    "DatasetWriter": "[Convert rows into graphs](datasets.md#convert-rows-into-graphs), [Saved files](disk.md)",
    "GraphBatch": "[Tour](index.md), [Which layout to use](layouts.md), [Common surprises](surprises.md)",
    "collate": "[Inside a TensorDict](layouts.md#inside-a-tensordict)",
    "Field": "[Declare a field](index.md#declare-what-a-field-is), [ties](surprises.md#a-field-may-fit-two-sets)",
    "Segments": "[Which layout to use](layouts.md#packed)",
    "io": "[Your own files](files.md)",
    "transforms": "[Transforms](transforms.md)",
    "nn": "[Fused layers](layers.md), [Padding in your own loop](padding.md)",
    "neighbors": "[Neighbour search](neighbors.md)",
    "ops": "[Compile, trace and export](migration.md#compile-trace-and-export)",
    "scatter": "[Differences from torch-scatter](migration.md#where-the-results-differ-from-torch-scatters)",
    "compat": "[Code that needs the compiled extensions](neighbors.md#code-that-needs-the-compiled-extensions)",
}
NO_CONSTRUCTOR = (tdgraph.Segments, tdgraph.transforms.BatchTransform)
TABLES = {"Args": "argument", "Attributes": "attribute", "Raises": "error"}


@dataclass
class Entry:
    """A public module, class, function, method or attribute."""

    name: str  # as in its heading: "capture", "GraphBatch.pool" or "tdgraph.ops.aggregate"
    arguments: str  # such as "(x, size=None)", or "" for what is not called
    docstring: str
    members: list[Entry] = field(default_factory=list)
    is_classmethod: bool = False

    @property
    def anchor(self) -> str:
        """What both GitHub and mkdocs make of the heading."""
        return self.name.replace(".", "").lower()

    @property
    def call(self) -> str:
        return (self.name if self.is_classmethod else self.name.rpartition(".")[2]) + self.arguments

    def walk(self) -> Iterator[Entry]:
        yield self
        for member in self.members:
            yield from member.walk()


def is_ours(value: Any) -> bool:
    return value.__module__.partition(".")[0] == "tdgraph"


def docstring_of(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "")  # `inspect.getdoc` would inherit torch's and PyG's


def arguments_of(function: Callable[..., Any]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def read_class(name: str, cls: type) -> Entry:
    constructor = next(base for base in cls.__mro__ if "__init__" in vars(base))
    arguments = arguments_of(vars(constructor)["__init__"]) if is_ours(constructor) else "(...)"
    entry = Entry(name, "" if cls in NO_CONSTRUCTOR else arguments, docstring_of(cls))
    for member_name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        is_public = member_name == "__call__" or not member_name.startswith("_")
        # An override without a docstring, such as a layer's `forward`, does what the base class says.
        if is_public and inspect.isfunction(function) and is_ours(function) and function.__doc__:
            arguments = "" if isinstance(member, property) else arguments_of(function)
            is_classmethod = isinstance(member, classmethod)
            entry.members.append(Entry(f"{name}.{member_name}", arguments, docstring_of(function), [], is_classmethod))
    return entry


def read_graph_batch() -> Entry:
    """From the stub, which also lists what the class gets from `__getattr__` and from TensorClass."""
    stub = ast.parse((Path(tdgraph.__file__).parent / "interface.pyi").read_text(encoding="utf-8"))
    cls = next(node for node in stub.body if isinstance(node, ast.ClassDef) and node.name == "GraphBatch")
    members = {}  # by name, since overloads repeat it
    for node, following in zip(cls.body, [*cls.body[1:], None]):
        if isinstance(node, ast.AnnAssign):
            members[node.target.id] = Entry(f"GraphBatch.{node.target.id}", "", inspect.cleandoc(following.value.value))
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
            arguments = "" if "property" in decorators else arguments_of(eval(f"lambda {ast.unparse(node.args)}: None"))
            name, is_classmethod = f"GraphBatch.{node.name}", "classmethod" in decorators
            members[node.name] = Entry(name, arguments, ast.get_docstring(node), [], is_classmethod)
    return Entry("GraphBatch", "", ast.get_docstring(cls), list(members.values()))


def read(name: str, value: Any) -> Entry:
    if value is tdgraph.GraphBatch:
        return read_graph_batch()
    if inspect.ismodule(value):
        public = {f"{value.__name__}.{member}": getattr(value, member) for member in value.__all__}
        members = [read(member_name, member) for member_name, member in public.items() if is_ours(member)]
        return Entry(value.__name__, "", docstring_of(value), members)
    if inspect.isclass(value):
        return read_class(name, value)
    is_alias = name.rpartition(".")[2] != value.__name__
    return Entry(name, arguments_of(value), f"The same as `{value.__name__}`." if is_alias else docstring_of(value))


def read_package() -> dict[str, Entry]:
    return {name: read(name, getattr(tdgraph, name)) for name in dict.fromkeys([*GUIDES, *tdgraph.__all__])}


def prose(text: str) -> str:
    """Shapes such as [N, 3] become code, so that Markdown takes none for a link."""
    return re.sub(r"`[^`]*`|(\[[^\[\]`]*\])", lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def table(heading: str, rows: list[tuple[str, str]]) -> str:
    cells = [(name, prose(" ".join(text.split())).replace("|", "\\|")) for name, text in rows]
    return "\n".join([f"| {heading} | meaning |", "| --- | --- |", *(f"| {name} | {text} |" for name, text in cells)])


def blocks_of(docstring: str) -> Iterator[str]:
    """The Markdown for a docstring in Google's style."""
    # A blank line within a section is followed by an indented line, and so does not end the section.
    for block in re.split(r"\n\n+(?=\S)", docstring):
        title, _, body = block.partition(":\n")
        body = textwrap.dedent(body)
        if title in TABLES:
            rows = [row.partition(":") for row in re.split(r"\n(?=\S)", body)]
            yield table(TABLES[title], [(f"`{name}`", text) for name, _, text in rows])
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {prose(body)}"
        elif title == "Example" or block.startswith(">>>"):
            yield f"```pycon\n{body if title == 'Example' else block}\n```"
        else:
            yield re.sub(r"^\*\*(.+?)\.\*\* ", r"### \1\n\n", prose(block))  # a bold lead-in is a topic to link to


def render(entry: Entry, depth: int, guide: str = "") -> Iterator[str]:
    """Members with one paragraph of text share a table, and each of the others gets a heading."""
    yield f"{'#' * depth} {entry.name}"
    if entry.arguments:
        yield f"`{entry.call}`"
    if guide:
        yield f"In the manual: {guide}."
    yield from blocks_of(entry.docstring)
    short = [member for member in entry.members if "\n\n" not in member.docstring and not member.members]
    if short:
        yield table("name", [(f'<a id="{member.anchor}"></a>`{member.call}`', member.docstring) for member in short])
    for member in entry.members:
        if member not in short:
            yield from render(member, depth + 1)


def page() -> str:
    entries = read_package()
    contents = " · ".join(f"[{entry.name}](#{entry.anchor})" for entry in entries.values())
    sections = [block for name, entry in entries.items() for block in render(entry, 2, GUIDES.get(name, ""))]
    return "\n\n".join([INTRODUCTION, contents, *sections]) + "\n"


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("api.md")
    output.write_text(page(), encoding="utf-8", newline="\n")
