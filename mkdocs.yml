site_name: tdgraph
theme: readthedocs
nav:
  - Tour: index.md
  - Moving from PyG and torch-scatter: migration.md
  - Fused layers: layers.md
  - The whole step: training.md
  - Transforms: transforms.md
  - Neighbour search: neighbors.md
  - Data sets: datasets.md
  - Which layout to use: layouts.md
  - Loading at scale: loading.md
  - Data sets on disk: disk.md
  - Common surprises: surprises.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
validation:
  omitted_files: warn
  anchors: warn
