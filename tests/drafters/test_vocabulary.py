import pytest

from localspec.drafters.vocabulary import match_vocabularies
from localspec.errors import LocalspecError
from localspec.models.gguf.header import Header
from localspec.models.gguf.model import GgufModel

WORDS = [f"w{n}".encode() for n in range(1000)]


def model(name, tokens, kind="gpt2"):
    metadata = {"tokenizer.ggml.model": kind, "tokenizer.ggml.tokens": tokens}
    return GgufModel(name, name, Header(metadata, (), name), ())


def match(draft_tokens, target_tokens=WORDS, **options):
    return match_vocabularies(model("big", target_tokens), model("small", draft_tokens, **options))


def test_identical_vocabularies_need_no_map():
    assert match(list(WORDS)) is None


def test_a_few_differences_are_mapped_both_ways():
    token_map = match([b"new", *WORDS[:-2]])
    assert token_map.to_draft[[0, 997, 998, 999]].tolist() == [1, 998, -1, -1]
    assert token_map.to_target[[0, 1, 998]].tolist() == [-1, 0, 997]


def test_a_token_that_occurs_twice_keeps_its_id():
    assert match([b"w0", *WORDS, b"x"], [b"w0", *WORDS]).to_draft[:2].tolist() == [0, 1]


def test_another_vocabulary_is_refused_with_the_first_difference():
    with pytest.raises(
        LocalspecError, match="token 700: 'w700' in the target, 'W700' in the draft"
    ):
        match([*WORDS[:700], *(word.upper() for word in WORDS[700:])])


def test_a_much_shorter_vocabulary_is_refused():
    with pytest.raises(LocalspecError, match="token 500: 'w500' in the target, missing in the"):
        match(WORDS[:500])


def test_another_kind_of_tokenizer_is_refused():
    with pytest.raises(LocalspecError, match=r'small cannot draft for big.*"llama".*"gpt2"'):
        match(WORDS, kind="llama")
