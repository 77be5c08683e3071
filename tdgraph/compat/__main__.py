"""`python -m tdgraph.compat script.py [args]`: run a script after `tdgraph.compat.install()`."""

import os
import sys
from types import ModuleType

from tdgraph.compat import child, script

USAGE = "usage: python -m tdgraph.compat script.py [args]"


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if len(sys.argv) < 2:
        sys.exit(USAGE)
    if not os.path.isfile(sys.argv[1]):
        sys.exit(f"{USAGE}\nThere is no file {sys.argv[1]!r}")
    del sys.argv[0]
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__spec__ = child.__spec__
    script.run(sys.argv[0], vars(module))


if __name__ == "__main__":
    main()
