"""What would abort llama.cpp is an exception here."""

import pytest

from localspec.errors import LocalspecError
from testkit.models.tiny import write_tiny_model
from testkit.pairs import load_pair


@pytest.mark.parametrize(("tokens", "outputs"), [(0, 0), (600, 1), (100, 100), (2, 3)])
def test_an_impossible_batch_is_refused(tiny, tokens, outputs):
    with load_pair(tiny) as pair, pytest.raises(ValueError, match="cannot decode"):
        pair.engine.target.decode([5] * tokens, outputs)


@pytest.mark.parametrize("token", [-1, 10**6])
def test_an_id_outside_the_vocabulary_is_refused(tiny, token):
    with load_pair(tiny) as pair, pytest.raises(IndexError):
        pair.vocabulary.piece(token)


def test_a_failed_load_gives_llama_cpps_reason(tmp_path):
    with pytest.raises(LocalspecError, match=r"unknown model architecture.*novel"):
        load_pair(write_tiny_model(tmp_path / "m.gguf", architecture="novel"))


def test_a_failed_context_gives_llama_cpps_reason(tmp_path):
    narrow_heads = write_tiny_model(tmp_path / "m.gguf", metadata={"attention.head_count": 4})
    with pytest.raises(LocalspecError, match=r"block size.*--kv-type"):
        load_pair(narrow_heads, kv_type="q4_0")
