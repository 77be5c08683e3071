"""The benchmarks compare results before they time them, so running them is a test. test_docs.py runs `--quick`."""

import pytest
import torch
from torch_geometric.data import Data

from benchmarks import gpu
from benchmarks.data import Datasets
from benchmarks.plot import plot
from benchmarks.timing import Settings, assert_same


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gpu_section(device, tmp_path):
    tables = list(gpu.run(Datasets(None, quick=True), Settings(True, tmp_path), device))
    assert [len(table.rows) for table in tables] == [32, 8, 2, 1]
    plot(tables, tmp_path / "results.png")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("change", [{"x": torch.tensor([1.0, 2.0001])}, {"name": "b"}, {"y": 1}])
def test_a_wrong_result_is_not_timed(change):
    graph = Data(x=torch.tensor([1.0, 2.0]), name="a")
    assert_same(graph.clone(), graph)
    with pytest.raises(AssertionError):
        assert_same(graph.clone().update(change), graph)
