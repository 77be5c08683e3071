"""`DataLoader` and `BudgetSampler`.

A batch is made in two steps. fetch.py packs the chosen graphs, in a worker if there is one, either straight
from the data set's storage (sources.py) or from separate samples (collater.py). The main process then opens
that parcel (parcel.py) on its device and transforms it (finish.py), and progress.py notes that it was delivered.
"""

from tdgraph.loading.budget import BudgetSampler
from tdgraph.loading.loader import DataLoader

__all__ = ["BudgetSampler", "DataLoader"]
