site_name: tdgraph
theme: readthedocs
nav:
  - Tour: index.md
  - Moving from PyG and torch-scatter: migration.md
  - Transforms: transforms.md
  - Fused layers: layers.md
  - The whole step: training.md
  - Data sets: datasets.md
  - Neighbour search: neighbors.md
  - Loading at scale: loading.md
  - Saved files: disk.md
  - Which layout to use: layouts.md
  - Common surprises: surprises.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
validation:
  omitted_files: warn
  anchors: warn
