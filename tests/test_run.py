"""What `./run` installs for each command. Its pip and its Python only print their arguments."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TORCH = "torch==2.11.0"


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    os.utime(tmp_path / "pyproject.toml", (0, 0))
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, status in (("pip", "${PIP_STATUS:-0}"), ("python", "0")):
        (tmp_path / ".venv/bin" / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {status}\n')
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    return tmp_path


def installs(clone, command, **env):
    """The requirements of each call of pip."""
    env = {**os.environ, "TORCH": TORCH, **env}
    result = subprocess.run(["./run", *command.split()], cwd=clone, env=env, capture_output=True, text=True, check=True)
    assert result.stdout == f"python {command}\n"
    calls = [line.replace(str(clone), ".").split()[2:] for line in result.stderr.splitlines() if line[:4] == "pip "]
    return [" ".join(word for word in call if word[0] != "-") for call in calls]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("examples/train.py --epochs 2", [TORCH, ".[molecules]"]),
        ("examples/potential.py frames.xyz", [TORCH, ".[structures]"]),
        ("-u ./examples/replay_buffer.py", [TORCH, ".[rl]"]),
        ("examples/schnet.py", [TORCH, "."]),
        ("-m benchmarks gpu", [TORCH, ".[benchmarks]"]),
        ("-m pytest -m gpu", [TORCH, ".[test]"]),
        ("-mmypy", [TORCH, ". mypy"]),
        ("-m ruff check examples/train.py", ["ruff"]),
        ("-m mkdocs build", ["mkdocs"]),
    ],
)
def test_a_command_gets_what_it_needs_once_for_each_pyproject(clone, command, expected):
    assert installs(clone, command) == expected
    assert installs(clone, command) == []
    (clone / "pyproject.toml").touch()
    assert installs(clone, command) == expected


def test_sets_add_up(clone):
    installs(clone, "examples/train.py")
    assert installs(clone, "examples/schnet.py") == []
    assert installs(clone, "-m pytest") == [".[test]"]
    assert installs(clone, "-m benchmarks") == []


def test_a_failed_install_is_tried_again(clone):
    with pytest.raises(subprocess.CalledProcessError):
        installs(clone, "-m ruff", PIP_STATUS="1")
    assert installs(clone, "-m ruff") == ["ruff"]
