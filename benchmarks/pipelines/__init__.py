"""Five whole pipelines, each written once for stock PyG and once with tdgraph.

A pipeline is a module. `prepare` returns its graphs and their description. `with_pyg` and `with_tdgraph` take those
graphs and whether to augment them, build a model, and return a loader and a function that trains on one of its batches.
"""

from benchmarks.pipelines import classification, clouds, contrastive, forces, transformer
from benchmarks.pipelines.measuring import STEPS, measure
from benchmarks.timing import Table

PIPELINES = (classification, contrastive, forces, transformer, clouds)


def run(datasets, settings):
    table = Table("Whole pipelines (ms an epoch)")
    for pipeline in PIPELINES:
        row, table.gains[pipeline.NAME] = measure(pipeline, datasets, settings)
        table.add(row)
    table.note = (
        f"The losses' difference is the largest relative one in {STEPS} steps from the same weights and batches, with "
        "no random augmentation. MiB is the peak of the tensors that loading and training make in 2 steps. "
        "Loading includes transforms and their kernels. Neither side has workers."
    )
    yield table
