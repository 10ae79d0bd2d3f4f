"""Drafts whose vocabulary is not the target's."""

import numpy as np
import pytest

from localspec.drafters.translation import Spellings, TranslatingDrafter, Translation
from localspec.drafters.vocabulary import kinship
from localspec.engine.sampling.sampler import Sampler
from localspec.engine.spec_decode.asks import answer_alone
from localspec.models.gguf.header import Header
from localspec.models.gguf.model import GgufModel
from testkit.scripted import GREEDY, ScriptedModel, model_drafter

WORDS = [f"w{n}".encode() for n in range(1000)]
TARGET = Spellings([b"<s>", b"a", b"b", b"ab", b"abba", b".", b"\n", b".\n", b"\xc3\xa9"], bos=0)
DRAFT = Spellings([b"[BOS]", b"\n", b".", b"b", b"a", b"ab", b"ba", b"\xc3", b"\xa9"], bos=0)


def model(name, tokens, kind="gpt2"):
    metadata = {"tokenizer.ggml.model": kind, "tokenizer.ggml.tokens": tokens}
    return GgufModel(name, name, Header(metadata, (), name), ())


@pytest.mark.parametrize(
    ("tokens", "kind", "expected"),
    [
        (WORDS, "gpt2", "same"),
        ([b"new", *WORDS[:-2]], "gpt2", "near"),
        (WORDS[:500], "gpt2", "other"),
        ([*WORDS[:700], *(word.upper() for word in WORDS[700:])], "gpt2", "other"),
        (WORDS, "llama", "other"),
    ],
)
def test_kinship(tokens, kind, expected):
    assert kinship(model("big", WORDS), model("small", list(tokens), kind)) == expected


def drafting(says):
    """The draft goes on with these of its own tokens, whatever it has read."""
    start = []

    def script(context):
        start.append(len(context)) if not start else None
        logits = np.zeros(len(DRAFT.pieces))
        logits[says[len(context) - start[0]]] = 20
        return logits

    decoder = ScriptedModel(script)
    return decoder, TranslatingDrafter(model_drafter(decoder), Translation(TARGET, DRAFT))


def test_the_draft_reads_the_same_text_in_its_own_tokens():
    (decoder, drafter), tokens = drafting([3]), [0, 4, 8, 7]
    drafter.start(tokens, Sampler(GREEDY))
    answer_alone(drafter.propose(tokens, [3]))
    read = [DRAFT.pieces[token] for token in decoder.tokens]
    assert read == [b"[BOS]", b"ab", b"ba", b"\xc3", b"\xa9", b".", b"\n", b"ab"]


@pytest.mark.parametrize(
    ("says", "expected"), [([5], b"ab"), ([6], b"b"), ([2, 1], b".\n"), ([2, 4], b".")]
)
def test_its_token_becomes_the_one_that_the_target_would_write(says, expected):
    drafter = drafting(says)[1]
    drafter.start([0, 1], Sampler(GREEDY))
    assert TARGET.pieces[answer_alone(drafter.propose([0, 1], [])).token] == expected


def test_a_text_that_outgrows_the_draft_in_its_own_tokens_is_left_alone():
    (decoder, drafter), tokens = drafting([3]), [8] * 40
    decoder.capacity = 64
    drafter.start(tokens, Sampler(GREEDY))
    assert not drafter.reaches(len(tokens))
    assert answer_alone(drafter.propose(tokens, [])) is None
    assert list(drafter.prefill(tokens)) == decoder.batches == []
