import pytest

from localspec.models import generated
from localspec.models.chatml import CHATML
from localspec.models.generated.tokenizer import TOKENS
from testkit.models.tiny import write_tiny_model

INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture
def models(tmp_path):
    """The samples of every release were made with these."""
    coder = {"tokens": [*TOKENS, *INFILL], "metadata": {"context_length": 4096}}
    embedder = generated.target("llama").changed({"pooling_type": 3})
    return {
        "tiny": write_tiny_model(tmp_path / "tiny.gguf"),
        "draft": write_tiny_model(tmp_path / "draft.gguf", metadata={"context_length": 900}),
        "coder": write_tiny_model(tmp_path / "coder.gguf", **coder),
        "thinker": write_tiny_model(tmp_path / "thinker.gguf", template=f"{CHATML}<think>"),
        "llama": generated.target("llama", context=0.2).write(tmp_path / "llama.gguf"),
        "hybrid": generated.target("qwen35moe", mtp_layers=1).write(tmp_path / "hybrid.gguf"),
        "embedder": embedder.write(tmp_path / "embedder.gguf"),
    }
