"""Each sampler, held to llama.cpp's own."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace

import llama_cpp as cpp
import numpy as np
import pytest

from localspec.engine.request import Request
from localspec.engine.sampling.chain import Chain
from localspec.engine.sampling.noise import Noise
from localspec.engine.sampling.penalties import Dry, Text
from localspec.engine.sampling.sampler import Sampler
from localspec.runtime.batches.image_tokens import image_tokens
from localspec.runtime.batches.scores import Shortlist, whole_row
from localspec.sampling import Sampling, checked
from testkit.pairs import chat_prompt, home_at, load_pair, switch
from testkit.scripted import Outcome

OPEN = {"top_k": 0, "top_p": 1, "min_p": 0}
DRY = {"dry_multiplier": 0.8, "dry_penalty_last_n": 500}
ROW = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
TEXT = (
    "The tide comes in and the tide goes out and the tide comes in and the gulls cry.\n"
    'Ann said: "the tide comes in and the tide goes out", and so on and so on and so on and so'
)


@pytest.fixture(scope="module")
def pair(smollm2, tmp_path_factory):
    with (
        home_at(tmp_path_factory.mktemp("home")),
        load_pair(smollm2("135M", "Q4_0"), threads=1) as loaded,
    ):
        yield loaded


@pytest.fixture(scope="module")
def rows(pair):
    """Pair each beginning of the text with the model's logits after it."""
    tokens, slot = pair.vocabulary.tokenize(TEXT, parse_control=False), pair.slots[0]
    slot.rewind(0)
    return [(tokens[: at + 1], slot.decode([it], 1)[0].copy()) for at, it in enumerate(tokens)]


@contextmanager
def their_chain(vocabulary, it, text=()):
    """Build it as llama-server does, but with no sampler that draws a token by default."""
    breakers = [each.encode() for each in it.dry_sequence_breakers]
    dry = it.dry_multiplier, it.dry_base, it.dry_allowed_length, it.dry_penalty_last_n
    arguments = {
        "penalties": (
            *("penalties", vocabulary.size, it.repeat_last_n),
            *(it.repeat_penalty, it.frequency_penalty, it.presence_penalty),
        ),
        "dry": (
            *("dry", vocabulary._handle, *dry),
            *((ctypes.c_char_p * len(breakers))(*breakers), len(breakers)),
        ),
        "top_n_sigma": ("top_n_sigma", it.top_n_sigma),
        "top_k": ("top_k", it.top_k),
        "typ_p": ("typical", it.typical_p, it.min_keep),
        "top_p": ("top_p", it.top_p, it.min_keep),
        "min_p": ("min_p", it.min_p, it.min_keep),
        "xtc": ("xtc", it.xtc_probability, it.xtc_threshold, it.min_keep, 1),
        "temperature": ("temp_ext", it.temperature, it.dynatemp_range, it.dynatemp_exponent),
        "adaptive_p": ("adaptive_p", it.adaptive_target, it.adaptive_decay, 1),
    }
    links = [arguments[name] for name in it.samplers]
    if it.mirostat:
        aim = 1, it.mirostat_tau, it.mirostat_eta
        versions = {1: ("mirostat", vocabulary.size, *aim, 100), 2: ("mirostat_v2", *aim)}
        links = [("temp", it.temperature), versions[it.mirostat]]
    chain = cpp.llama_sampler_chain_init(cpp.llama_sampler_chain_default_params())
    for name, *values in links:
        cpp.llama_sampler_chain_add(chain, getattr(cpp, f"llama_sampler_init_{name}")(*values))
    for token in text:
        cpp.llama_sampler_accept(chain, token)
    yield chain
    cpp.llama_sampler_free(chain)


def through(chain, logits):
    """Return the row that llama.cpp's chain leaves, and the token that it chose."""
    data = np.zeros(len(logits), ROW)
    data["id"], data["logit"] = np.arange(len(logits)), logits
    array = cpp.llama_token_data_array(data.ctypes.data_as(cpp.llama_token_data_p), len(data), -1)
    cpp.llama_sampler_apply(chain, ctypes.byref(array))
    left = np.frombuffer(ctypes.string_at(array.data, array.size * ROW.itemsize), ROW)
    return whole_row(Shortlist(left["id"], left["logit"], len(logits))), left["id"][array.selected]


def distance(first, second):
    """Return the total variation distance between two rows of logits."""
    first, second = (np.exp(row.astype(float) - row.max()) for row in (first, second))
    return abs(first / first.sum() - second / second.sum()).sum() / 2


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.5},
        OPEN | {"typical_p": 0.9, "min_keep": 30},
        OPEN | {"top_n_sigma": 1.5, "temperature": 3},
        {"top_n_sigma": 1, "top_p": 1, "min_p": 0, "dynatemp_range": 1},
        {"top_n_sigma": 1, "samplers": "kst"},
        {"xtc_probability": 1, "xtc_threshold": 0.05},
        {"xtc_probability": 1, "min_keep": 3, "temperature": 0},
        OPEN | {"xtc_probability": 1},
        {"dynatemp_range": 1, "dynatemp_exponent": 0.5, "temperature": 0.7},
        OPEN | {"dynatemp_range": 1.5},
        {"min_keep": 6, "top_p": 0.3, "min_p": 0.5, "temperature": 4},
        {"samplers": "tmpk", "temperature": 1.6},
        {"samplers": "tkp", "top_k": 5000, "temperature": 2},
        {"samplers": "k", "temperature": 0},
        {"samplers": []},
        DRY | {"repeat_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.2},
        DRY | {"samplers": "kdept", "top_k": 5, "repeat_penalty": 1.5},
    ],
    ids=str,
)
def test_the_token_is_what_the_same_noise_picks_from_llama_cpps_row(pair, rows, settings):
    sampling, usual = Sampling(**checked(settings)), 0
    with their_chain(pair.vocabulary, sampling) as chain:
        for text, logits in rows:
            cpp.llama_sampler_accept(chain, text[-1])
            if len(text) % 3:
                continue
            ids = np.isfinite(theirs := through(chain, logits)[0]).nonzero()[0]
            for seed in range(4):
                sampler = Request(sampling=replace(sampling, seed=seed)).sampler(pair.vocabulary, 0)
                token = ids[(theirs[ids] + Noise(seed, len(text)).of(ids)).argmax()]
                assert sampler.sample(logits, text) == token
                assert sampler.propose(logits, text[:-2], text[-2:])[0][0] == token
                usual += token != Sampler(Sampling(seed=seed)).sample(logits, text)
    assert usual > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"mirostat": 1, "mirostat_tau": 3, "temperature": 1},
        {"mirostat": 2, "mirostat_eta": 0.3, "mirostat_tau": 2},
        {"adaptive_target": 0.4, "adaptive_decay": 0.6},
    ],
    ids=str,
)
def test_those_that_steer_follow_llama_cpp_through_a_reply(pair, rows, settings):
    sampling = Sampling(**settings)
    ours = Chain(list(sampling.chain), sampling, {}, Text(0))
    with their_chain(pair.vocabulary, sampling) as chain:
        for position, (_, logits) in enumerate(rows):
            theirs, token = through(chain, logits)
            cpp.llama_sampler_accept(chain, int(token))
            for learnt in (None, token):  # A grammar may refuse the first token.
                row = whole_row(ours.apply(logits, Noise(0, position), is_draft=False))
                assert distance(row, theirs) < 2e-3
                ours.learn(position, learnt or row.argmax())
            ours.apply(-logits, Noise(0, position + 1), is_draft=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dry_penalty_last_n": 9},
        {"dry_allowed_length": 0, "dry_penalty_last_n": 30},
        {"dry_allowed_length": 1, "dry_base": 1},
        {"dry_allowed_length": 4, "dry_base": 3, "dry_sequence_breakers": ()},
        {"dry_sequence_breakers": (" tide goes", "ull", " on and")},
    ],
    ids=str,
)
def test_drys_penalties_are_llama_cpps_wherever_the_drafts_went(pair, rows, settings):
    sampling, random = Sampling(**DRY | settings), np.random.default_rng(0)
    source, tokens = rows[-1][0], []
    while len(tokens) < 150:
        tokens += source[(start := random.integers(len(source))) : start + random.integers(20)]
    dry, text, penalised = Dry(sampling, pair.vocabulary.piece), Text(0), 0
    with their_chain(pair.vocabulary, replace(sampling, samplers=("dry",)), tokens[:50]) as chain:
        for length in range(50, len(tokens)):
            settled, zeros = length - length % 5, np.zeros(pair.vocabulary.size, np.float32)
            for draft in (random.choice(source, 3).tolist(), tokens[settled:length]):
                text.update(tokens[:settled], draft)
                ours, lower = zeros.copy(), dry(text)
            if lower:
                lower(ours)
            assert np.allclose(ours, through(chain, zeros)[0], rtol=1e-5)
            cpp.llama_sampler_accept(chain, tokens[length])
            penalised += ours.any()
    assert penalised > 3


def test_dry_leaves_a_score_to_the_only_token_that_is_allowed():
    sampling = Sampling(dry_multiplier=100, dry_penalty_last_n=-1, top_n_sigma=1, seed=1)
    text = [*image_tokens("a", 5) * 2, *[0] * 3000]
    assert Sampler(sampling, [1]).sample(np.zeros(2, np.float32), text) == 0
    assert Sampler(sampling).sample(np.zeros(2, np.float32), text) == 1
    assert Sampler(sampling).sample(np.array([9, 0], np.float32), text[:8]) == 0


def test_xtc_strikes_as_often_as_asked():
    logits = np.log([0.5, 0.3, 0.2]).astype(np.float32)
    sampler = Sampler(Sampling(xtc_probability=0.3, temperature=1, top_p=1, seed=1))
    counts = np.bincount([sampler.sample(logits, range(n)) for n in range(3000)])
    assert counts / 3000 == pytest.approx([0.35, 0.21, 0.44], abs=0.03)


def test_a_shortlist_borrows_the_targets_deviation(rows):
    sampler = Sampler(Sampling(top_n_sigma=2, temperature=2, min_p=0, seed=1))
    for text, logits in rows:
        ids = np.argsort(-logits)[:40].astype(np.int32)
        token = sampler.sample(logits, text)
        assert sampler.propose(Shortlist(ids, logits[ids], len(logits)), text, [])[0][0] == token


@pytest.mark.parametrize(("scope", "expected"), [("window", 1), ("reply", 0)])
def test_openais_penalties_count_the_whole_reply_and_not_the_prompt(scope, expected):
    sampling = Sampling(temperature=0, presence_penalty=2, penalty_scope=scope)
    sampler, logits = Sampler(sampling, prompt_length=1), np.array([3, 4, -9], np.float32)
    assert sampler.sample(logits, [0, 1, *[2] * 100]) == expected


@pytest.mark.parametrize(
    "settings",
    [
        DRY | {"dry_allowed_length": 1},
        {"xtc_probability": 0.5},
        {"typical_p": 0.5},
        {"top_n_sigma": 0.5},
        {"dynatemp_range": 1.3, "dynatemp_exponent": 4, "temperature": 1.3},
        {"min_keep": 10, "samplers": "tkm", "temperature": 1.5},
        {"mirostat": 1, "temperature": 1.2},
        {"mirostat": 2, "temperature": 1.2},
        {"adaptive_target": 0.4},
        {"frequency_penalty": 1, "penalty_scope": "reply"},
    ],
    ids=str,
)
def test_drafted_replies_equal_plain_decodings(pair, smollm2, settings):
    """Lookup's drafts are mostly rejected, and those of another quant mostly accepted."""
    prompt = chat_prompt(pair, "Write a song with this chorus: ho ho ho, the tide comes in")

    def reply(**settings):
        pair.lookup_texts.history.clear()
        sampling = Sampling(seed=5, **checked(settings))
        return Outcome(pair.engine, prompt, sampling, max_tokens=20)

    switch(pair, "none")
    plain = reply(**settings).tokens
    assert plain != reply(temperature=settings.get("temperature")).tokens
    switch(pair, smollm2("135M", "F16"), "lookup", length=3)
    drafted = reply(**settings)
    assert drafted.tokens == plain
    assert 0 < drafted.statistics.accepted < drafted.statistics.drafted
