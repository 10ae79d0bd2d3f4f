import pytest

from localspec.plan.hardware.probe import search_path_with
from testkit.models.tiny import write_tiny_model


@pytest.fixture
def endless(tmp_path):
    """A model whose context is too long to end a reply within a test."""
    return write_tiny_model(tmp_path / "m.gguf", metadata={"context_length": 10**6})


@pytest.fixture
def aborting(tmp_path):
    """Its header passes our checks, and fails one of llama.cpp's assertions."""
    return write_tiny_model(tmp_path / "aborting.gguf", metadata={"expert_count": 3})


@pytest.fixture
def sitecustomize(tmp_path, monkeypatch):
    """Every Python that the test starts first runs what the test writes to this file."""
    monkeypatch.setenv("PYTHONPATH", search_path_with(tmp_path))
    return tmp_path / "sitecustomize.py"
