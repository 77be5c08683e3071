"""PyG's transforms, for whole batches. Each gives what PyG's gives on each graph.

Any other name of `torch_geometric.transforms` is PyG's own, and runs on single graphs.
"""

from typing import Any

from torch_geometric import transforms as _pyg

from tdgraph.transforms.augmentation import AddRandomEdges, DropEdges, DropNodes, MaskFeatures
from tdgraph.transforms.base import BatchTransform, Compose
from tdgraph.transforms.encodings import AddLaplacianEigenvectorPE, AddRandomWalkPE
from tdgraph.transforms.features import Constant, LocalDegreeProfile, NormalizeFeatures, OneHotDegree, TargetIndegree
from tdgraph.transforms.geometry import (
    Cartesian,
    Center,
    Distance,
    LinearTransformation,
    NormalizeRotation,
    NormalizeScale,
    Polar,
    RandomFlip,
    RandomJitter,
    RandomRotate,
    RandomScale,
    RandomShear,
)
from tdgraph.transforms.neighbors import KNNGraph, PeriodicGraph, RadiusGraph
from tdgraph.transforms.orientation import RandomOrientation
from tdgraph.transforms.sampling import FixedPoints, SamplePoints
from tdgraph.transforms.structure import (
    AddRemainingSelfLoops,
    AddSelfLoops,
    FaceToEdge,
    GCNNorm,
    RemoveDuplicatedEdges,
    RemoveIsolatedNodes,
    RemoveSelfLoops,
    ToDense,
    ToUndirected,
    TwoHop,
    VirtualNode,
)

__all__ = [
    "AddLaplacianEigenvectorPE",
    "AddRandomEdges",
    "AddRandomWalkPE",
    "AddRemainingSelfLoops",
    "AddSelfLoops",
    "BatchTransform",
    "Cartesian",
    "Center",
    "Compose",
    "Constant",
    "Distance",
    "DropEdges",
    "DropNodes",
    "FaceToEdge",
    "FixedPoints",
    "GCNNorm",
    "KNNGraph",
    "LinearTransformation",
    "LocalDegreeProfile",
    "MaskFeatures",
    "NormalizeFeatures",
    "NormalizeRotation",
    "NormalizeScale",
    "OneHotDegree",
    "PeriodicGraph",
    "Polar",
    "RadiusGraph",
    "RandomFlip",
    "RandomJitter",
    "RandomOrientation",
    "RandomRotate",
    "RandomScale",
    "RandomShear",
    "RemoveDuplicatedEdges",
    "RemoveIsolatedNodes",
    "RemoveSelfLoops",
    "SamplePoints",
    "TargetIndegree",
    "ToDense",
    "ToUndirected",
    "TwoHop",
    "VirtualNode",
]
__all__ += [name for name in _pyg.__all__ if name not in __all__]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(_pyg, name):
        raise AttributeError(f"Neither tdgraph.transforms nor torch_geometric.transforms has {name!r}")
    return getattr(_pyg, name)
