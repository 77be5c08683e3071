"""tdgraph beside its peers: `python -m benchmarks --help`. docs/benchmarks.md has the method and the figures."""
