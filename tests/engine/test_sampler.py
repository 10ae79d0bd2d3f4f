import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.engine.sampling.noise import Noise
from localspec.engine.sampling.sampler import Sampler
from localspec.errors import LocalspecError
from localspec.runtime.batches.scores import Shortlist
from localspec.sampling import Sampling

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def logits_of(*probabilities):
    return np.log(probabilities).astype(np.float32)


def by_sorting(logits, sampling, position):
    """Return the token that `sampling` picks, with none of the sampler's shortcuts."""
    ids = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    weights = np.exp(logits[ids].astype(float) - logits.max())
    in_top_p = (weights.cumsum() - weights < sampling.top_p * weights.sum()) | (sampling.top_p == 1)
    kept = in_top_p & (weights >= sampling.min_p)
    ids = ids[: max(1, kept.sum())]
    noise = Noise(sampling.seed, position).of(ids)
    return ids[(logits[ids] + sampling.temperature * noise).argmax()]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ({"top_k": 2}, [0.4, 0.3, 0, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0.3, 0.15, 0, 0]),
        ({"min_p": 0.2}, [0.4, 0.3, 0.15, 0.1, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.4, 0.3, 0, 0, 0]),
    ],
)
def test_frequencies_over_positions_match_the_distribution(settings, weights):
    sampler, trials = Sampler(Sampling(**OFF | settings, seed=1)), 6000
    logits = logits_of(0.4, 0.3, 0.15, 0.1, 0.05)
    counts = np.bincount([sampler.sample(logits, range(n)) for n in range(trials)], minlength=5)
    expected = trials * np.array(weights) / sum(weights)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@given(
    seed=st.integers(0, 10**6),
    spread=st.sampled_from([0.5, 3, 30]),
    temperature=st.sampled_from([0.1, 0.8, 5.0]),
    top_k=st.sampled_from([0, 1, 40, 999, 5000]),
    top_p=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_shortcuts_equal_sorting_everything(seed, spread, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, spread, 1000).astype(np.float32)
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    assert Sampler(sampling).sample(logits, [1, 2], [3]) == by_sorting(logits, sampling, 3)


def test_noise_depends_on_seed_position_and_token_alone():
    everything = Noise(7, 3).of(np.arange(50_000))
    assert (Noise(7, 3).of(np.array([900, 4])) == everything[[900, 4]]).all()
    assert everything.mean() == pytest.approx(np.euler_gamma, abs=0.02)
    for seed, position in [(8, 3), (7, 4), (8, 2), (3, 7)]:
        other = Noise(seed, position).of(np.arange(50_000))
        assert abs(np.corrcoef(everything, other)[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("penalty", "logits", "expected"),
    [
        ({"repeat_penalty": 1.3}, [5, 4, 0], 1),
        ({"repeat_penalty": 1.2}, [5, 4, 0], 0),
        ({"repeat_penalty": 1.3}, [-4, -5, -9], 1),
        ({"presence_penalty": 0.6}, [5, 4, 0], 0),
        ({"presence_penalty": 1.1}, [5, 4, 0], 1),
        ({"frequency_penalty": 0.6}, [5, 4, 0], 1),
        ({"frequency_penalty": 0.6, "repeat_last_n": 2}, [5, 4, 0], 0),
    ],
)
def test_penalties_count_the_window_and_the_draft(penalty, logits, expected):
    sampler = Sampler(Sampling(temperature=0, **penalty))
    assert sampler.sample(np.array(logits, np.float32), [0, 2], [0]) == expected


def test_a_suppressed_token_is_never_sampled():
    assert Sampler(Sampling(temperature=0), [0]).sample(logits_of(0.9, 0.1), [1]) == 1


def test_greedy_confidence_is_the_top_probability():
    sampler = Sampler(Sampling(temperature=0))
    choices = sampler.propose(logits_of(0.2, 0.7, 0.1), [1], [], alternatives=1)
    assert choices == [(1, pytest.approx(0.7)), (0, pytest.approx(0.2))]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"presence_penalty": 1.5}], ids=str)
def test_a_shortlist_proposes_what_its_whole_row_would(settings):
    sampler, random = Sampler(Sampling(seed=1, **settings)), np.random.default_rng(0)
    for position in range(200):
        logits = random.permutation(-4 * np.log(np.arange(1, 1001, dtype=np.float32)))
        ids = random.permutation(np.argsort(-logits)[:40]).astype(np.int32)
        draft = [int(logits.argmax())] * position
        found = sampler.propose(Shortlist(ids, logits[ids], 1000), [], draft, 2)
        assert found == sampler.propose(logits, [], draft, 2)
        assert found[0][0] == sampler.sample(logits, [], draft)


def test_the_margin_is_the_lead_of_the_best_score_with_its_noise():
    logits = logits_of(0.2, 0.7, 0.1)
    assert Sampler(Sampling(temperature=0)).margin(logits, [0] * 5) == pytest.approx(np.log(3.5))
    second, first = np.sort(logits + 0.5 * Noise(3, 5).of(np.arange(3)))[-2:]
    sampler = Sampler(Sampling(temperature=0.5, top_p=1, seed=3))
    assert sampler.margin(logits, [0] * 5) == pytest.approx(first - second)


def test_scores_that_are_not_numbers_are_an_error():
    with pytest.raises(LocalspecError, match="not finite"):
        Sampler(Sampling()).sample(np.array([1, np.nan], np.float32), [0])


@pytest.mark.parametrize(("top_k", "min_p"), [(40, 0.05), (400, 0.0), (400, 0.01), (0, 0.0)])
def test_thresholds_pick_what_a_full_sort_would(top_k, min_p):
    sampling = Sampling(temperature=1.5, top_k=top_k, top_p=0.95, min_p=min_p, seed=2)
    sampler, random = Sampler(sampling), np.random.default_rng(0)
    for position in range(400):
        # A few likely tokens, over many just below the first threshold.
        logits = random.normal(-8.3, 0.1, 2000).astype(np.float32)
        logits[random.choice(2000, 6)] = [*random.uniform(-5, 0, 5), 0]
        assert sampler.sample(logits, [0] * position) == by_sorting(logits, sampling, position)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.95},
        {"top_p": 0.4, "temperature": 2},
        {"top_k": 9000},
        {"top_k": 9000, "top_p": 0.7},
    ],
    ids=str,
)
@pytest.mark.parametrize(("spread", "decimals"), [(1, 6), (3, 6), (1, 1)])
def test_winners_deep_in_a_large_vocabulary_are_those_of_a_full_sort(settings, spread, decimals):
    """With one decimal, many logits tie."""
    sampling, random, ranks = Sampling(**OFF | settings, seed=2), np.random.default_rng(0), []
    for position in range(40):
        logits = random.normal(0, spread, 70_000).round(decimals).astype(np.float32)
        token = Sampler(sampling).sample(logits, [0] * position)
        assert token == by_sorting(logits, sampling, position)
        ranks.append(np.count_nonzero(logits > logits[token]))
    assert spread > 1 or max(ranks) > 1000


def test_a_seed_gives_the_tokens_that_it_always_has():
    logits = np.sin(np.arange(100_000, dtype=np.float32)) * 2
    sampler = Sampler(Sampling(**OFF | {"top_p": 0.9}, seed=7))
    tokens = [sampler.sample(logits, [0] * position) for position in range(4)]
    assert tokens == [96222, 79711, 60087, 84466]
