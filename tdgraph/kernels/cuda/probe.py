"""Whether Triton can run on this machine, found without launching anything or touching a stream.

Triton builds Python modules from C: one for its driver and, in some versions, a launcher for each kernel. It
keeps those and the kernels in its cache. A driver that is found there says nothing of the next kernel, so a
new module is built too.
"""

from __future__ import annotations

import contextlib
import subprocess
import sysconfig
import uuid
from pathlib import Path

from triton import knobs
from triton.runtime import build, driver

SOURCE = """
#include <Python.h>
char room[1 << 20] = {1};  // about what a few kernels take in the cache
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "tdgraph_probe", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_tdgraph_probe(void) { return PyModule_Create(&module); }
"""


def check() -> None:
    """Raise an error that says what Triton lacks, if anything."""
    try:
        built = Path(build.compile_module_from_src(f"// {uuid.uuid4()}{SOURCE}", "tdgraph_probe").__file__)
    except subprocess.CalledProcessError as error:
        headers = Path(sysconfig.get_config_var("INCLUDEPY"))
        missing = "" if (headers / "Python.h").exists() else f", and Python's headers are not in {headers}"
        raise RuntimeError(f"the C compiler {error.cmd[0]} failed{missing}") from None
    except OSError as error:
        raise RuntimeError(f"it could not run the C compiler or write its cache {knobs.cache.dir}: {error}") from None
    with contextlib.suppress(OSError):
        built.unlink()
        built.parent.rmdir()
    driver.active.get_current_target()
