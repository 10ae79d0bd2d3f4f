import pytest

from localspec.models.generated.tokenizer import TOKENS
from testkit.clients.in_process import InProcess, Recorder
from testkit.models.tiny import write_tiny_model
from testkit.models.upstream import templates
from testkit.pairs import home_at

INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A tiny model with a byte for each token, Qwen3's template, and the tokens for infills."""
    folder = tmp_path_factory.mktemp("served")
    model = write_tiny_model(
        folder / "m.gguf",
        tokens=[*TOKENS, *INFILL],
        template=templates()["Qwen-Qwen3-0.6B"],
        metadata={"context_length": 4096},
    )
    options = {"settings": {"max_tokens": 400}}
    with home_at(folder), InProcess(model, ctx=4096, options=options) as server:
        yield server


@pytest.fixture
def server(running):
    running.reply = "Hello."
    Recorder.__init__(running.seen)
    return running
