"""Batches of graphs that behave like tensors, a fast loader for PyG, and pooling kernels."""

from typing import TYPE_CHECKING

from tdgraph import compat, io, neighbors, nn, ops, scatter, transforms
from tdgraph.datasets import DatasetWriter, GraphDataset
from tdgraph.graphed import capture
from tdgraph.loading import BudgetSampler, DataLoader, DenseDataLoader
from tdgraph.ops.segments import Segments
from tdgraph.packed.field import Field
from tdgraph.training import TrainStep

if TYPE_CHECKING:
    from tdgraph.interface import GraphBatch, collate
else:
    from tdgraph.batch import GraphBatch, collate

__version__ = "0.2.0"
__all__ = [
    "BudgetSampler",
    "DataLoader",
    "DatasetWriter",
    "DenseDataLoader",
    "Field",
    "GraphBatch",
    "GraphDataset",
    "Segments",
    "TrainStep",
    "capture",
    "collate",
    "compat",
    "io",
    "neighbors",
    "nn",
    "ops",
    "scatter",
    "transforms",
]
