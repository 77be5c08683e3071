"""The samples of the rules for neighbour search, as in samples.py."""

SAMPLES = []
