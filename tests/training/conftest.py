import pytest

from tests.training.models import TapeRecorder


@pytest.fixture
def taped(monkeypatch):
    monkeypatch.setattr("tdgraph.training.step.Recorder", TapeRecorder)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """The device of a captured step."""
    if request.param == "cpu":
        request.getfixturevalue("taped")
    return request.param
