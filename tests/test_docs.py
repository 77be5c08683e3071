"""The README and the manual: their code runs, and the reference agrees with the package."""

import ast
import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_geometric
from torch_geometric.datasets import FakeDataset

import tdgraph
from docs.make_api import read_package
from tdgraph.batch.inherited import SAFE

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/api.md"  # tests/test_docstrings.py runs its examples, each on its own
GUIDE = "contributing.md"  # its `py` blocks are lines to add to a source file, and cannot run alone
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


COMMANDS = [line for page in PAGES for kind, code in blocks(page) if kind == "sh" for line in code.splitlines()]
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")


def arguments_of(command):
    program, *arguments = shlex.split(command, comments=True)
    assert program in ("./run", "python")
    return tuple(arguments)


# The tests are running already, and pip would change their environment.
RUNS = [run for run in dict.fromkeys(map(arguments_of, COMMANDS)) if run[:2] not in (("-m", "pytest"), ("-m", "pip"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != REFERENCE], ids=lambda page: page.name
)
def test_python_blocks(page, tmp_path, monkeypatch):
    """The blocks of a page run in order, and share their names."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for kind, code in blocks(page):
        assert kind in ("python", "pycon", "sh") or (kind, page.name) in (("diff", "README.md"), ("py", GUIDE))
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        elif kind == "py":
            ast.parse(code)
        elif kind == "pycon":
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False).failed
            names = session.globs


def test_the_two_lines_of_the_readme_keep_the_results():
    (diff,) = (code for kind, code in blocks(PAGES[0]) if kind == "diff")
    dataset, loaders, outputs = FakeDataset(130, avg_num_nodes=5, num_channels=4), [], []
    for side in "-+":
        torch.manual_seed(0)
        names = {"torch_geometric": torch_geometric, "tdgraph": tdgraph, "dataset": dataset, "device": "cpu"}
        names["Model"] = lambda: torch_geometric.nn.GCN(4, 8, num_layers=2)
        exec("\n".join(line[1:] for line in diff.splitlines() if line[0] == side), names)
        loaders.append(type(names["loader"]))
        outputs.append([names["model"](batch.x, batch.edge_index) for batch in names["loader"]])
    assert loaders == [torch_geometric.loader.DataLoader, tdgraph.DataLoader]
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("arguments", RUNS, ids=" ".join)
def test_shell_blocks(arguments, tmp_path):
    """Each runs in a copy, so that it overwrites nobody's results."""
    for folder in ("benchmarks", "docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_plain_commands_suit_every_shell_and_install_what_they_need():
    plain = [command for command in COMMANDS if command.startswith("python ")]
    # cmd has no single quotes and no `#` comments, and zsh expands brackets that are not quoted.
    assert plain and all(re.fullmatch(r'python( [\w./=-]+| "[\w.,\[\]]+")+', command) for command in plain)
    extras = re.findall(r"^(\w+) = \[", PROJECT.split("[project.optional-dependencies]")[1].split("\n[")[0], re.M)
    needs, installed = {("examples/train.py",): "examples", ("-m", "pytest"): "test"}, set()
    for arguments in map(arguments_of, plain):
        if arguments[:2] == ("-m", "pip"):
            clone = re.fullmatch(r"install \.(?:\[(.+)\])?", " ".join(arguments[2:]))
            assert clone, "tdgraph is installed from the clone"
            installed.update(clone[1].split(",") if clone[1] else ())
        else:
            assert needs[arguments] in installed
    assert installed <= set(extras)


@pytest.mark.parametrize(("library", "name"), [("tensordict", "tensordict"), ("torch-geometric", "PyG")])
def test_the_readme_and_the_workflow_have_both_ends_of_each_range(library, name):
    oldest, major, minor = re.search(rf'"{library}>=([\d.]+),<(\d+)\.(\d+)"', PROJECT).groups()
    first, last = oldest.rpartition(".")[0], f"{major}.{int(minor) - 1}"
    workflow = (ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8")
    assert f"{library}=={oldest}" in workflow and f"{library}=={last}." in workflow
    assert re.search(f"{name} {first} (to|or) {last}", PAGES[0].read_text(encoding="utf-8"))


def test_links_of_the_readme():
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[0].read_text(encoding="utf-8"))
    assert all((ROOT / target).exists() for target in targets)
    assert set(PAGES[1:]) <= {ROOT / target for target in targets}


def test_the_reference_is_up_to_date(tmp_path):
    """In a new process, since PyG changes a layer's class when it first builds that layer."""
    subprocess.run([sys.executable, ROOT / "docs/make_api.py", tmp_path / "api.md"], check=True)
    is_current = (tmp_path / "api.md").read_text(encoding="utf-8") == REFERENCE.read_text(encoding="utf-8")
    assert is_current, "docs/api.md differs from the docstrings. Regenerate it: ./run docs/make_api.py"


def public():
    """Each public function, class and method, by its name in the reference."""
    found = {}
    for name in tdgraph.__all__:
        value = getattr(tdgraph, name)
        if inspect.ismodule(value):
            found.update({f"tdgraph.{name}.{member}": getattr(value, member) for member in value.__all__})
            continue
        found[name] = value
        if inspect.isclass(value):
            members = value._own_names - SAFE if value is tdgraph.GraphBatch else vars(value)
            methods = [member for member in members if member[0] != "_"]
            found.update({f"{name}.{member}": inspect.getattr_static(value, member) for member in methods})
    found = {name: getattr(value, "__func__", value) for name, value in found.items()}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, property) or (callable(value) and value.__module__.startswith("tdgraph"))
    }


def test_the_reference_has_every_name_with_its_arguments():
    entries = {entry.name: entry for section in read_package().values() for entry in section.walk()}
    assert not [name for name in public() if name not in entries or not entries[name].docstring]
    assert len({entry.anchor for entry in entries.values()}) == len(entries)
    for name, value in public().items():
        if inspect.isfunction(value):
            assert described(eval(f"lambda {entries[name].arguments[1:-1]}: None")) == described(value), name


def described(function):
    parameters = inspect.signature(function).parameters.values()
    named = [parameter for parameter in parameters if parameter.name not in ("self", "cls")]
    return [(parameter.name, parameter.kind, parameter.default) for parameter in named]


def test_the_page_of_transforms_has_each_one():
    text = (ROOT / "docs/transforms.md").read_text(encoding="utf-8")
    for name in tdgraph.transforms.__all__:
        if (kind := getattr(tdgraph.transforms, name)).__module__.startswith("tdgraph"):
            arguments = re.search(rf"`{name}(?:\((.*?)\))?`", text)[1]
            assert arguments is None or described(eval(f"lambda {arguments}: None")) == described(kind), name
