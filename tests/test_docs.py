"""The README and the manual: their code runs, and the reference agrees with the package."""

import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdgraph
from tdgraph.batch.inherited import SAFE

ROOT = Path(__file__).parents[1]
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
RUNS = [
    each for each in dict.fromkeys(map(arguments_of, COMMANDS)) if each[:2] not in (("-m", "pytest"), ("-m", "pip"))
]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    """The blocks of a page run in order, and share their names."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for kind, code in blocks(page):
        assert kind in ("python", "pycon", "sh")
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        elif kind == "pycon":
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False).failed
            names = session.globs


@pytest.mark.parametrize("arguments", RUNS, ids=" ".join)
def test_shell_blocks(arguments, tmp_path):
    """Each runs in a copy, so that it overwrites nobody's results."""
    for folder in ("benchmarks", "docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_plain_commands_suit_every_shell_and_install_what_they_need():
    plain = [each for each in COMMANDS if each.startswith("python ")]
    # cmd has no single quotes and no `#` comments, and zsh expands brackets that are not quoted.
    assert plain and all(re.fullmatch(r'python( [\w./=-]+| "[\w.,\[\]]+")+', each) for each in plain)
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


def public():
    """Each public function, class and method, by name."""
    found = [
        (name, getattr(module, name))
        for module in (tdgraph, tdgraph.ops, tdgraph.nn, tdgraph.neighbors, tdgraph.scatter)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    ]
    for cls in (
        tdgraph.DataLoader,
        tdgraph.BudgetSampler,
        tdgraph.DatasetWriter,
        tdgraph.Segments,
        tdgraph.GraphDataset,
        tdgraph.TrainStep,
    ):
        found += [(name, getattr(cls, name)) for name in vars(cls) if name[0] != "_"]
    batch = tdgraph.GraphBatch.from_packed([0, 1])
    own = [name for name in tdgraph.GraphBatch._own_names if name[0] != "_" and name not in SAFE]
    return found + [(name, getattr(batch, name)) for name in own]


def test_reference_has_every_name_with_its_arguments():
    quoted = re.findall(
        r"`(?:GraphBatch\.|GraphDataset\.)?(\w+)(\(.*?\))?`", (ROOT / "docs/api.md").read_text(encoding="utf-8")
    )
    objects = {}
    for name, each in public():
        objects.setdefault(name, []).append(each)
    assert not objects.keys() - {name for name, _ in quoted}
    for name, arguments in quoted:
        if arguments and name in objects:
            shown = described(eval(f"lambda {arguments[1:-1]}: None"))
            assert shown in [described(each) for each in objects[name]], name


def described(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def test_the_page_of_transforms_has_each_one():
    text = (ROOT / "docs/transforms.md").read_text(encoding="utf-8")
    for name in tdgraph.transforms.__all__:
        if (kind := getattr(tdgraph.transforms, name)).__module__.startswith("tdgraph"):
            arguments = re.search(rf"`{name}(?:\((.*?)\))?`", text)[1]
            assert arguments is None or described(eval(f"lambda {arguments}: None")) == described(kind), name
