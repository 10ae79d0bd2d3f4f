import pytest

from localspec.runtime.library import devices


@pytest.fixture(scope="session", autouse=True)
def gpu():
    assert devices.gpus(), "llama.cpp sees no GPU. Run `python3 run.py check --gpu`."
    return devices.gpus()[0]
