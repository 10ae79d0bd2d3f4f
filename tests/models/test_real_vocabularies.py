"""The vocabularies that llama.cpp tests itself with. llama.cpp's own reading is the reference."""

import llama_cpp
import pytest

from localspec.errors import LocalspecError
from localspec.models.gguf.header import parse_header, read_header
from localspec.models.gguf.local import open_model
from localspec.runtime.vocabulary import LONGEST_RUN
from testkit.models.upstream import vocabulary, vocabulary_files

FILES = vocabulary_files()
GAP = "\n__ggml_vocab_test__\n"


def test_all_are_found():
    assert len(FILES) == 19


@pytest.mark.parametrize("name", FILES)
def test_its_tokens_are_read_and_its_own_examples_are_tokenised(name):
    path = FILES[name]
    ours = read_header(path).metadata["tokenizer.ggml.tokens"]
    with vocabulary(name) as theirs:
        assert len(ours) == theirs.size
        for token in [*range(0, len(ours), 7), len(ours) - 1]:
            spelling = llama_cpp.llama_vocab_get_text(theirs._handle, token)
            assert ours[token].partition(b"\0")[0] == spelling
        if (examples := path.with_suffix(".gguf.inp")).exists():
            texts = examples.read_bytes().decode().removesuffix(GAP).split(GAP)
            lines = path.with_suffix(".gguf.out").read_text().splitlines()
            for text, line in zip(texts, lines, strict=True):
                assert theirs.tokenize(text, parse_control=False) == [*map(int, line.split())]


def test_a_header_that_arrives_in_pieces_reads_the_same():
    content = (path := FILES["llama-spm"]).read_bytes()
    remote = parse_header("m", len(content), lambda length: content[: length + 5000])
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.eos_token_id"):
        assert remote.metadata[key] == read_header(path).metadata[key]


@pytest.mark.parametrize(
    ("name", "kind"), [("bert-bge", "an embedding model"), ("falcon", "a vocabulary without")]
)
def test_none_is_taken_for_a_chat_model(name, kind):
    with pytest.raises(LocalspecError, match=kind):
        open_model(FILES[name])


@pytest.mark.parametrize(("name", "character"), [("deepseek-coder", "a"), ("falcon", "-")])
def test_a_very_long_word_does_not_overflow_the_stack(name, character):
    with vocabulary(name) as tokenizer:
        tokens = tokenizer.tokenize(character * LONGEST_RUN, parse_control=True)
        assert b"".join(map(tokenizer.piece, tokens)).decode() == character * LONGEST_RUN
        with pytest.raises(LocalspecError, match="word or a gap of over 500,000"):
            tokenizer.tokenize(f"x {character * (LONGEST_RUN + 1)}", parse_control=True)
