"""Every use of another library's private names, one module a library.

required.py stops the import when one of them is missing. tests/test_internals.py fails when one changes its meaning.
"""

from tdgraph.internals.required import require_all

require_all()
