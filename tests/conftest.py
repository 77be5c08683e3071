import importlib.util
import os
import random

import pytest

# Tests that run side by side get a core each. torch reads this as it is imported, and so does each subprocess.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

# Triton reads this when a kernel is defined, so it is set before anything imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(params=["torch", "numba", "triton", "torch_scatter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Forces each back end in turn, and gives the device for its tensors."""
    if request.param == "cuda":
        return "cuda"
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU here, not in its interpreter")
    monkeypatch.setenv("TDGRAPH_BACKEND", request.param)
    return "cpu"


@pytest.fixture(params=["numba", "torch", "triton"])
def every_gather(request, monkeypatch):
    """Runs a test on each back end's gather, on the CPU."""
    if request.param == "triton" and (torch.cuda.is_available() or not importlib.util.find_spec("triton")):
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setenv("TDGRAPH_BACKEND", request.param)
