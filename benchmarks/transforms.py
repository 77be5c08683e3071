"""An epoch of a loader whose data set has a transform: PyG's loader with PyG's, and ours with ours."""

import copy
import itertools
from statistics import geometric_mean

import torch
import torch_geometric.transforms as PyG
from torch_geometric import utils
from torch_geometric.loader import DataLoader as PygLoader

import tdgraph.transforms as T
from benchmarks.data import stored
from benchmarks.loading import copying, per_batch
from benchmarks.timing import Table, drain, times
from tdgraph import DataLoader


def drop_edges(data):
    return data.update({"edge_index": utils.dropout_edge(data.edge_index, 0.2)[0]})


def drop_nodes(data):
    return data.subgraph(torch.rand(data.num_nodes) >= 0.2)


def add_random_edges(data):
    return data.update({"edge_index": utils.add_random_edge(data.edge_index, 0.2, num_nodes=data.num_nodes)[0]})


def mask_features(data):
    return data.update({"x": utils.mask_feature(data.x, 0.2)[0]})


def random_orientation(data):
    q, r = torch.linalg.qr(torch.randn(3, 3, dtype=data.pos.dtype))
    q = q * r.diagonal().sign()
    q = q * q.det()
    return data.update({"pos": data.pos @ q, "force": data.force @ q.to(data.force.dtype)})


# By the graphs that they run on: each name with its arguments, and the peer where PyG has no such transform.
CASES = {
    "graphs": [
        *((name, ()) for name in ("Constant", "LocalDegreeProfile", "NormalizeFeatures", "TargetIndegree")),
        ("OneHotDegree", (15,)),
        *((name, ()) for name in ("AddSelfLoops", "AddRemainingSelfLoops", "RemoveSelfLoops", "ToUndirected")),
        *((name, ()) for name in ("RemoveDuplicatedEdges", "RemoveIsolatedNodes", "GCNNorm", "VirtualNode", "TwoHop")),
        ("ToDense", (111,)),
        ("AddRandomWalkPE", (20,)),
        ("AddLaplacianEigenvectorPE", (2, "pe", True)),
        ("DropEdges", (0.2,), drop_edges),
        ("DropNodes", (0.2,), drop_nodes),
        ("AddRandomEdges", (0.2,), add_random_edges),
        ("MaskFeatures", (0.2,), mask_features),
    ],
    "points": [
        *((name, ()) for name in ("Center", "NormalizeScale", "NormalizeRotation")),
        ("FixedPoints", (32,)),
        ("RandomRotate", (180,)),
        ("RandomJitter", (0.01,)),
        ("RandomFlip", (0,)),
        ("RandomScale", ((0.9, 1.1),)),
        ("RandomOrientation", (["force"],), random_orientation),
    ],
    "bonds": [("Distance", ()), ("Cartesian", ())],
    "plane": [("Polar", ())],
    "mesh": [("FaceToEdge", ()), ("SamplePoints", (64,))],
}
EIGENVECTORS = ("AddLaplacianEigenvectorPE", "NormalizeRotation")


def _bonded(graph, width=3):
    near = (torch.cdist(graph.pos, graph.pos) < 2.5).fill_diagonal_(False)
    return graph.update({"edge_index": near.nonzero().T, "pos": graph.pos[:, :width]})


def _meshed(graph):
    corners = torch.arange(graph.num_nodes)
    return type(graph)(
        pos=graph.pos, energy=graph.energy, face=torch.stack([corners, corners.roll(1), corners.roll(2)])
    )


def _inputs(datasets):
    graphs, points = datasets.open("NCI1"), datasets.open("AcAc")
    if not datasets.is_real("NCI1"):  # PyG's TwoHop cannot take repeated edges
        graphs = stored(PyG.RemoveDuplicatedEdges()(each) for each in graphs if 3 < each.num_nodes <= 111)
    return {
        "graphs": graphs,
        "points": points,
        "bonds": stored(map(_bonded, points)),
        "plane": stored(_bonded(each, 2) for each in points),
        "mesh": stored(map(_meshed, points)),
    }


def _loader(kind, dataset, transform):
    dataset = copy.copy(dataset)
    dataset.transform = transform
    return kind(dataset, 128, shuffle=True, generator=torch.Generator().manual_seed(0))


def _check(name, theirs, ours):
    """A random transform, or one with a choice of signs, must at least give the same fields."""
    is_exact = not name.startswith(("Random", "Drop", "Mask", "AddRandomEdges")) and "Points" not in name
    for one, other in itertools.islice(zip(theirs, ours), 2):
        assert set(one.keys()) == set(other.keys()), name
        if is_exact and name not in EIGENVECTORS:
            torch.testing.assert_close(other.to_dict(), one.to_dict(), atol=1e-4, rtol=1e-4)


def run(datasets, settings):
    title = f"Loading with a transform, {datasets.label('NCI1')} and {datasets.label('AcAc')} (ms a batch of 128)"
    table, gains = Table(title), []
    for label, dataset in _inputs(datasets).items():
        for name, arguments, *peer in CASES[label]:
            theirs = _loader(PygLoader, dataset, peer[0] if peer else getattr(PyG, name)(*arguments))
            ours = _loader(DataLoader, dataset, getattr(T, name)(*arguments))
            _check(name, theirs, ours)
            contenders = {"PyG": drain(theirs), "tdgraph": drain(ours), "floor": copying(ours)}
            ms = per_batch(settings.compare(contenders, rounds=5, least=0.1), ours)
            gain = ms["PyG"] / ms["tdgraph"]
            gains += [gain] * (name not in EIGENVECTORS)
            table.add({"transform": name, **ms, "gain": times(gain), "over floor": times(ms["tdgraph"] / ms["floor"])})
    table.gains["with a transform"] = geometric_mean(gains)
    table.note = f"Without the two that need eigenvectors, the geometric mean is {times(geometric_mean(gains))}."
    yield table
