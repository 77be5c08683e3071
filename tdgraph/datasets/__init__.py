"""Whole data sets: `GraphDataset` serves one to PyG scripts, and `DatasetWriter` saves one."""

from tdgraph.datasets.graph_dataset import GraphDataset
from tdgraph.datasets.writer import DatasetWriter

__all__ = ["DatasetWriter", "GraphDataset"]
