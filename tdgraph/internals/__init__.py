"""Every use of another library's private names, one module a library.

tests/test_internals.py fails when one of them changes.
"""
