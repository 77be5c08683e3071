"""`install()` changes its process for good, so this file runs itself as a script, and the tests read its report."""

import copy
import importlib
import importlib.util
import inspect
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch_geometric
from torch_geometric import nn
from torch_geometric import transforms as T
from torch_geometric.data import Data
from torch_geometric.nn import fps, knn, knn_graph, knn_interpolate, nearest, radius
from torch_geometric.nn.models.dimenet import triplets

import tdgraph

EXTENSIONS = ("torch_scatter", "torch_cluster", "pyg_lib", "torch_sparse")
SIZES = [9, 14, 8]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def python(*arguments, cwd, path=()):
    folders = [*path, Path(tdgraph.__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def clouds():
    return 2 * torch.rand(sum(SIZES), 3), torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))


def same_by_graph(function):
    """`function(x, pos, batch)` gives on a batch what it gives on each graph, and has a gradient."""
    pos, batch = clouds()
    x = torch.randn(len(pos), 4)
    whole = function(x, pos.requires_grad_(), batch)
    parts = [function(*graph, None) for graph in zip(x.split(SIZES), pos.split(SIZES))]
    torch.testing.assert_close(whole.flatten(), torch.cat([part.flatten() for part in parts]), rtol=1e-3, atol=1e-4)
    assert whole.std() > 0
    assert torch.autograd.grad(whole.square().sum(), pos)[0].abs().sum() > 0


def molecular(model):
    for name, parameter in model.named_parameters():
        if name.startswith("output_blocks") and name.endswith("lin.weight"):
            torch.nn.init.normal_(parameter, std=0.01)  # it starts at 0, which would hide everything
    same_by_graph(lambda x, pos, batch: model(1 + (x[:, 0] > 0).long(), pos, batch))


def by_distance(x, y, k, batch_x, batch_y, cosine=False):
    x, y = (torch.nn.functional.normalize(points.double()) if cosine else points.double() for points in (x, y))
    distances, columns = torch.cdist(y, x).masked_fill(batch_y[:, None] != batch_x, torch.inf).sort(stable=True)
    real = distances[:, :k].isfinite()
    return torch.stack([real.nonzero()[:, 0], columns[:, :k][real]])


@check
def a_strided_or_unsorted_batch():
    pos, batch = clouds()
    strided = torch.stack([batch, batch * 0], 1)[:, 0]
    assert torch.equal(nn.radius_graph(pos, 9.0, strided), nn.radius_graph(pos, 9.0, batch))
    with pytest.raises(ValueError, match="must be sorted"):
        nn.radius_graph(pos, 9.0, batch.flip(0))


@check
def schnet():
    molecular(nn.SchNet(8, 8, 2, 8, cutoff=1.5))


@check
def dimenet():
    molecular(nn.DimeNet(8, 1, 1, num_bilinear=2, num_spherical=2, num_radial=2, cutoff=1.5))


@check
def dimenet_plus_plus():
    molecular(nn.DimeNetPlusPlus(8, 1, 1, 4, 4, 8, num_spherical=2, num_radial=2, cutoff=1.5))


@check
def dynamic_edge_conv():
    conv = nn.DynamicEdgeConv(torch.nn.Linear(6, 5), 4)
    same_by_graph(lambda x, pos, batch: conv(pos, batch))


@check
def grav_net_conv():
    conv = nn.GravNetConv(3, 5, 2, 4, k=4)
    same_by_graph(lambda x, pos, batch: conv(pos, batch))


@check
def x_conv():
    conv = nn.XConv(4, 5, 3, kernel_size=3, hidden_channels=2, dilation=2).eval()
    same_by_graph(conv)
    x, pos, order = torch.randn(20, 4), torch.rand(20, 3), torch.randperm(20)
    torch.testing.assert_close(conv(x, pos)[order], conv(x[order], pos[order]))  # only if the nearest come first


@check
def point_net_and_interpolation():
    conv = nn.PointNetConv(torch.nn.Linear(7, 5), add_self_loops=False)

    def down_and_up(x, pos, batch):
        chosen = fps(pos, batch, 0.5, random_start=False)
        fewer = None if batch is None else batch[chosen]
        x = conv((x, None), (pos, pos[chosen]), radius(pos, pos[chosen], 1.0, batch, fewer).flip(0))
        return knn_interpolate(x, pos[chosen], pos, fewer, batch)

    same_by_graph(down_and_up)


@check
def a_compiled_model():
    conv, (pos, batch) = nn.DynamicEdgeConv(torch.nn.Linear(6, 5), 4), clouds()
    torch.testing.assert_close(torch.compile(conv, backend="eager")(pos, batch), conv(pos, batch))


@check
def pyg_s_functions_under_torchscript():
    (pos, batch), (other, _) = clouds(), clouds()
    for function, arguments in [
        (nn.radius_graph, (pos, 1.0)),
        (nn.radius_graph, (pos, 1.0, batch)),
        (radius, (pos, other, 1.0, batch, batch)),
        (knn_graph, (pos, 3, batch)),
        (knn, (pos, other, 3, batch, batch)),
        (fps, (pos, batch, 0.5, False)),
        (nearest, (pos, other, batch, batch)),
    ]:
        assert torch.equal(torch.jit.script(function)(*arguments), function(*arguments))
    arguments = other, pos, other, batch, batch
    torch.testing.assert_close(torch.jit.script(knn_interpolate)(*arguments), knn_interpolate(*arguments))


@check
def the_stand_ins_in_scripted_code():
    import torch_cluster
    import torch_scatter

    def model(pos: torch.Tensor, batch: torch.Tensor):
        edges, out = torch_cluster.radius_graph(pos, 1.0, batch, flow="target_to_source"), torch.zeros(3, 3)
        torch_scatter.scatter_add(pos, batch, 0, out=out)
        top, _ = torch_scatter.scatter_max(pos, batch, dim=0)
        loss = (out + top + torch_scatter.scatter(pos, batch, dim=0, reduce="mean")).square().sum()
        return loss, triplets(edges, pos.size(0)), torch_cluster.fps(pos, batch, 0.3, random_start=False)

    pos, batch = clouds()
    scripted = torch.jit.script(model)
    for _ in range(3):  # TorchScript optimizes after the first calls
        results = [function(pos.requires_grad_(), batch) for function in (scripted, model)]
        torch.testing.assert_close(*((result, torch.autograd.grad(result[0], pos)) for result in results))


@check
def transforms_and_triplets():
    pos = clouds()[0]
    edges = T.RadiusGraph(1.0)(Data(pos=pos)).edge_index
    assert torch.equal(edges, tdgraph.neighbors.radius_graph(pos, 1.0))
    assert all(map(torch.equal, triplets(edges, len(pos)), tdgraph.neighbors.triplets(edges, len(pos))))
    edges = T.KNNGraph(3)(Data(pos=pos)).edge_index
    assert torch.equal(edges[0].view(-1, 3), torch.cdist(pos, pos).argsort()[:, 1:4])


@check
def the_nearest_come_first():
    import torch_cluster

    (x, batch), (y, _) = clouds(), clouds()
    for k in (1, 5, 10):  # at 10, some graphs have too few points
        for cosine in (False, True):
            for function in (knn, torch_cluster.knn):
                assert torch.equal(function(x, y, k, batch, batch, cosine), by_distance(x, y, k, batch, batch, cosine))
        expected = by_distance(x, x, k + 1, batch, batch)
        for function in (knn_graph, torch_cluster.knn_graph):
            assert torch.equal(function(x, k, batch).flip(0), expected[:, expected[0] != expected[1]])
    for function in (nearest, torch_cluster.nearest):
        assert torch.equal(function(x, y, batch, batch), by_distance(y, x, 1, batch, batch)[1])
        with pytest.raises(ValueError, match="Row 23 of x has no nearest"):
            function(x, y[:23], batch, batch[:23])
    for function in (knn, torch_cluster.knn):
        assert function(x[:0], y, 2, batch[:0], batch).shape == function(x, y[:0], 2).shape == (2, 0)
        with pytest.raises(ValueError, match="give both"):
            function(x, y, 2, batch)


@check
def equal_points_get_k_edges():
    pos, batch = clouds()
    pos = (pos > 1.7).float()
    got, expected = knn_graph(pos, 3, batch), tdgraph.neighbors.knn_graph(pos, 3, batch)
    assert torch.equal(got[1], expected[1]) and torch.equal(got[0].view(-1, 3).sort()[0].flatten(), expected[0])


@check
def offsets_are_checked():
    import torch_cluster

    pos, batch = clouds()
    expected = torch_cluster.fps(src=pos, batch=batch, random_start=False)
    for ptr in ([0, 9, 23, 31], torch.tensor([0, 9, 23, 31], dtype=torch.int32)):
        assert torch.equal(torch_cluster.fps(pos, ratio=torch.tensor(0.5), random_start=False, ptr=ptr), expected)
    for ptr in ([0, 40], [0, 20, 10, 31], [-1, 31], [0, 9], [], [[0, 31]], [0.0, 31.0]):
        with pytest.raises(ValueError, match="'ptr' must"):
            torch_cluster.fps(pos, ptr=ptr)
    for call in (lambda: fps(pos[:20], batch), lambda: knn_graph(pos[:20], 2, batch)):
        with pytest.raises(ValueError, match="20"):
            call()


@check
def submodules():
    import torch_cluster.knn
    import torch_scatter.composite.softmax
    import torch_scatter.scatter
    from torch_cluster.radius import radius_graph
    from torch_scatter.segment_csr import gather_csr
    from torch_scatter.utils import broadcast

    assert inspect.isfunction(torch_cluster.knn) and radius_graph is torch_cluster.radius_graph
    assert torch_scatter.scatter is tdgraph.scatter.scatter and gather_csr is tdgraph.scatter.gather_csr
    assert torch_scatter.composite.softmax.scatter_softmax is torch_scatter.composite.scatter_softmax
    index, other = torch.arange(3), torch.empty(3, 3, 3)
    assert torch.equal(broadcast(index, other, -2), index.view(1, 3, 1).expand(3, 3, 3))
    assert torch.equal(broadcast(index[:, None], other, 2), index.view(3, 1, 1).expand(3, 3, 3))
    for name in ("torch_scatter", "torch_scatter.composite.std", "torch_cluster", "torch_cluster.fps"):
        assert importlib.util.find_spec(name).name == name
        exec(f"from {name} import *", {})
    assert not any(map(importlib.util.find_spec, ("torch_scatter.other", "pyg_lib", "torch_sparse")))


@check
def what_is_lacking_is_named():
    import torch_cluster

    assert not hasattr(torch_cluster, "random_walk")
    with pytest.raises(AttributeError, match="torch_cluster.graclus_cluster .* real torch-cluster"):
        torch_cluster.graclus_cluster()
    for module in ("torch_cluster", "torch_cluster.rw"):
        with pytest.raises(ImportError, match="random_walk.*compat"):
            exec(f"from {module} import random_walk", {})
    with pytest.raises(ImportError, match="voxel_grid"):
        nn.voxel_grid(torch.rand(4, 3), 0.5)


@check
def nothing_takes_the_stand_in_for_the_real_package():
    assert not torch_geometric.typing.WITH_TORCH_SCATTER and not torch_geometric.typing.WITH_PYG_LIB
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="cannot run .*stand-in"):
        patch.setenv("TDGRAPH_BACKEND", "torch_scatter")
        tdgraph.ops.segment_reduce(torch.ones(2, 2), torch.tensor([0, 2]))


@check
def a_second_call_does_nothing():
    before = sys.modules["torch_scatter"], list(sys.meta_path)
    tdgraph.compat.install()
    assert before == (sys.modules["torch_scatter"], sys.meta_path)


def replayed(model):
    """`model(z, pos, batch)` under `capture` gives the plain results and gradients."""
    plain, mine = model.double(), tdgraph.capture(copy.deepcopy(model).double(), "padded")
    for sizes in (SIZES, [11, 7, 9, 6], [8, 12, 10], [7, 9, 8, 10]):
        pos, batch = 2 * torch.rand(sum(sizes), 3).double(), torch.repeat_interleave(torch.tensor(sizes))
        z, outcomes = torch.randint(1, 4, batch.shape), []
        for twin in (mine, plain):
            results = twin(z, pos.clone(), batch)
            sum(result.square().mean() for result in results).backward()
            outcomes.append((results, [parameter.grad for parameter in twin.parameters()]))
        torch.testing.assert_close(*outcomes, rtol=1e-6, atol=1e-6)
    assert "4 calls, 2 of them replays" in tdgraph.nn.explain(mine), tdgraph.nn.explain(mine)


class WithForces(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, z, pos, batch):
        energy = self.model(z, pos.requires_grad_(), batch)
        return energy, torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


class PointLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.edges, self.x_conv = nn.DynamicEdgeConv(nn.MLP([6, 4]), 3), nn.XConv(4, 4, 3, 3, hidden_channels=2)

    def forward(self, z, pos, batch):
        x = self.x_conv(self.edges(pos, batch), pos, batch)
        kept = fps(pos, batch, 0.5, random_start=False)
        sets = pos[kept], pos, batch[kept], batch
        return knn_interpolate(x[kept], *sets), x[kept][nearest(pos, pos[kept], batch, batch[kept])]


@check
def replayed_schnet():
    replayed(WithForces(nn.SchNet(8, 8, 1, 8, cutoff=1.5)))


@check
def replayed_dimenet():
    sizes = {"num_spherical": 2, "num_radial": 2, "num_after_skip": 1, "num_output_layers": 1}
    replayed(
        WithForces(nn.DimeNetPlusPlus(8, 1, 1, 4, 4, 8, cutoff=1.5, output_initializer="glorot_orthogonal", **sizes))
    )


@check
def replayed_visnet():
    torch.set_default_dtype(torch.float64)  # it makes tensors of the default type
    try:
        replayed(nn.ViSNet(num_heads=2, num_layers=1, hidden_channels=8, num_rbf=4, cutoff=2.5, derivative=True))
    finally:
        torch.set_default_dtype(torch.float32)


@check
def replayed_point_layers():
    replayed(PointLayers())


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if any(map(importlib.util.find_spec, EXTENSIONS)):
        pytest.skip("a real extension is installed")
    result = python(__file__, cwd=tmp_path_factory.mktemp("compat"))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CHECKS)
def test_after_install(report, name):
    assert not report[name], report[name]


SCRIPT = """
import sys

import torch
import torch_cluster
import torch_scatter
from sibling import POINTS
from torch_geometric import nn, typing


class Edges(torch.utils.data.Dataset):
    def __getitem__(self, k):
        return torch_cluster.knn_graph(torch.tensor(POINTS), k)[0].tolist()


if __name__ == "__main__":
    assert torch_scatter.IS_REAL and not hasattr(torch_scatter, "scatter")
    assert not getattr(typing, "WITH_KNN", False) and not hasattr(torch.ops.pyg, "knn")
    assert "torch_geometric" in nn.models.dimenet.triplets.__code__.co_filename
    loader = torch.utils.data.DataLoader(Edges(), None, sampler=[1], num_workers=1, multiprocessing_context="spawn")
    print(sys.argv, *loader)
    sys.exit(3)
"""


def test_a_script_with_spawned_workers_beside_installed_packages(tmp_path):
    if any(map(importlib.util.find_spec, EXTENSIONS)):
        pytest.skip("a real extension is installed")
    files = {"code/train.py": SCRIPT, "code/sibling.py": "POINTS = [0.0, 1.0, 3.0]"}
    files |= {"site/torch_scatter.py": "IS_REAL = True", "site/torch_sparse.py": "", "site/pyg_lib.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    result = python("-m", "tdgraph.compat", "code/train.py", "--help", "-m", cwd=tmp_path, path=[tmp_path / "site"])
    assert result.returncode == 3, result.stderr
    assert result.stdout == "['code/train.py', '--help', '-m'] [1, 0, 1]\n"


@pytest.mark.parametrize(("arguments", "message"), [([], "usage"), (["absent.py"], "no file 'absent.py'")])
def test_a_wrong_command_line(monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "argv", ["compat", *arguments])
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("tdgraph.compat.__main__").main()


def failure(function):
    torch.manual_seed(0)
    try:
        function()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return ""


if __name__ == "__main__":
    assert not {"torch_scatter", "torch_cluster", "tdgraph.compat.packages"} & sys.modules.keys()
    tdgraph.compat.install()
    print(json.dumps({name: failure(function) for name, function in CHECKS.items()}))
