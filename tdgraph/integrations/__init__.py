"""All that tdgraph knows of Lightning, Accelerate and torchdata, in one file for each. None of them is imported.

Where a framework calls a protocol, such as `state_dict` or `set_epoch`, the loader and the samplers implement it. For
the rest it offers no hook, and these files find the caller on the stack. tests/integrations fails if a function that
they look for is renamed.

This package imports no other part of tdgraph, so every layer can use it.
"""
