"""`DataLoader` and `BudgetSampler`.

A batch is made in two steps. fetch.py packs the graphs that sampling.py chose, in a worker if there is one, either
straight from the data set's storage (sources.py) or from separate samples (collater.py). The main process then opens
that `PackedBatch` on its device and transforms it (finish.py).

To resume, checkpoint.py saves the position of one iterator (progress.py) and the rest of its epoch (sampling.py). A
sampler whose order cannot be read in advance is run again from its recorded random states (sampler_recorder.py).
"""

from tdgraph.loading.budget import BudgetSampler
from tdgraph.loading.dense import DenseDataLoader
from tdgraph.loading.loader import DataLoader

__all__ = ["BudgetSampler", "DataLoader", "DenseDataLoader"]
