import tracemalloc

import pytest

from testkit.surroundings.other_programs import empty_user_folder


@pytest.fixture
def user(tmp_path, monkeypatch, hub):
    return empty_user_folder(tmp_path / "user", monkeypatch)


@pytest.fixture
def peak_bytes():
    """A function that returns the most that Python has held at once during the test."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
