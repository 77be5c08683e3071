"""Batches of graphs that behave like tensors, a fast loader for PyG, and pooling kernels."""

from tdgraph import nn, ops, scatter
from tdgraph.batch import DatasetWriter, GraphBatch, collate
from tdgraph.loading import BudgetSampler, DataLoader
from tdgraph.packed.field import Field

__version__ = "0.1.0"
__all__ = ["BudgetSampler", "DataLoader", "DatasetWriter", "Field", "GraphBatch", "collate", "nn", "ops", "scatter"]
