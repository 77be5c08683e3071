site_name: tdgraph
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
nav:
  - Tour: index.md
  - Moving from PyG and torch-scatter: migration.md
  - Training with CUDA graphs: training.md
  - Transforms: transforms.md
  - Fused layers: layers.md
  - Your own files: files.md
  - Data sets: datasets.md
  - Neighbour search: neighbors.md
  - Loading at scale: loading.md
  - Padding in your own loop: padding.md
  - Saved files: disk.md
  - Which layout to use: layouts.md
  - Common surprises: surprises.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - Adding a rule, a transform or a kernel: contributing.md
validation:
  omitted_files: warn
  anchors: warn
