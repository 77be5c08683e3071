"""Runs a script after `install()`."""

import os
import sys
from pathlib import Path
from typing import Any

from tdgraph.compat import install

SCRIPT_VARIABLE = "TDGRAPH_COMPAT_SCRIPT"


def run(script: str, names: dict[str, Any]) -> None:
    """Run the file `script` with the globals `names`, as Python runs its first argument."""
    os.environ[SCRIPT_VARIABLE] = path = os.path.abspath(script)
    sys.argv[0] = script
    if names["__name__"] == "__main__" and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    install()
    names.update(__file__=path, __doc__=None)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), names)
