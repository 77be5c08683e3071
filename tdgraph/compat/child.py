"""Where a child process of `python -m tdgraph.compat script.py` starts.

multiprocessing and Lightning start a process by running the module that `__main__.__spec__` names. The script is given
the spec of this module, so that those processes also install the stand-ins before they run it.
"""

import os

from tdgraph.compat import script

if __name__ in ("__main__", "__mp_main__"):
    script.run(os.environ[script.SCRIPT_VARIABLE], globals())
