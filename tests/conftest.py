import compileall
import os
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import localspec
from localspec.models.resolve import obtain
from localspec.reporting import Reporter
from testkit.models.tiny import write_tiny_model
from testkit.pairs import home_at, published
from testkit.surroundings.hub import LoopbackHub

# Started in the background, pytest inherits an ignored SIGINT, and so would the commands it runs.
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.name != "nt":  # The same holds for SIGHUP under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Test processes share the cores, and a thread that spins would hold up the one that it waits for.
os.environ["GOMP_SPINCOUNT"] = "1000"
# No test may fetch a build of llama.cpp from its publishers.
os.environ["LOCALSPEC_WHEEL_INDEX"] = Path(__file__).with_name("no-index").as_uri()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Include tests/gpu, which needs a GPU.")


def pytest_configure(config):
    # The other tests are of the CPU's path. A Mac's build always has Metal, so it gets no device.
    if not config.getoption("gpu"):
        os.environ["GGML_METAL_DEVICES"] = "0"


def pytest_collection_modifyitems(config, items):
    """tests/gpu is collected even where it does not run, so that a broken import shows."""
    if not config.getoption("gpu"):
        config.hook.pytest_deselected(items=[it for it in items if it.path.parent.name == "gpu"])
        items[:] = [it for it in items if it.path.parent.name != "gpu"]


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of commands would compile the source anew."""
    compileall.compile_dir(localspec.__path__[0], quiet=1)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "home"))
    for variable in ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES"):
        monkeypatch.delenv(variable, raising=False)
        os.unsetenv(variable)  # readline sets the last two behind Python's back.
    return tmp_path / "home"


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory, worker_id):
    """smollm2("135M", "F16"): the publisher's weights, converted by the code under test."""
    base = tmp_path_factory.getbasetemp()
    shared_home = (base.parent if worker_id != "master" else base) / "smollm2"

    def convert(size, quant):
        with FileLock(f"{shared_home}.lock"), home_at(shared_home):
            reference = f"HuggingFaceTB/SmolLM2-{size}-Instruct:{quant}"
            return obtain(reference, Reporter(assume_yes=True)).shards[0]

    return convert


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub of the commands that a test starts, with an empty cache."""
    with LoopbackHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for variable in ("HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        yield server


@pytest.fixture(scope="module")
def smollm2_files():
    """Of module scope, so that it runs before `hub` redirects anything."""
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return {name: published(name).read_bytes() for name in names}
