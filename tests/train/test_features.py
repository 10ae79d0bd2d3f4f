import tracemalloc

import numpy as np
import pytest

from localspec.reporting import Reporter
from localspec.train.data.features import (
    Features,
    channel_scales,
    packed,
    row_type,
    token_mass,
    unpacked,
)
from localspec.train.stages.optimize import bigram_acceptance, lookup_acceptance

WIDTH = 96


def rows_of(tokens):
    """Each token is the one that the row before it expected."""
    rows = np.zeros(len(tokens), row_type(WIDTH))
    rows["token"], rows["ids"][:, 0], rows["odds"][:, 0] = tokens, np.roll(tokens, -1), 1
    rows["states"] = packed(np.cumsum(tokens, dtype=np.float32)[:, None].repeat(WIDTH, 1))
    return rows


def test_states_beyond_the_range_of_a_float16_survive():
    states = np.array([[3e5, -1.5, 1e-6, 0]], np.float32)
    assert unpacked(packed(states)) == pytest.approx(states, rel=2**-8)


def test_a_long_system_prompt_is_stored_once(tmp_path):
    features, system = Features(tmp_path, WIDTH), list(range(640))
    texts = [rows_of([*system, *[job] * 70, 7, 8, 9]) for job in (1, 2, 3, 2)]
    for job, rows in enumerate(texts):
        features.add(rows, 710, job, 0.0, held_out=False)
    assert features.size < 1.25 * texts[0].nbytes
    for cache in (features, Features(tmp_path, WIDTH)):
        for sample, rows in zip(cache.samples, texts, strict=True):
            read = cache.read(sample)
            assert all(np.array_equal(read[field], rows[field]) for field in ("token", "states"))
            assert read[710:].tobytes() == rows[710:].tobytes()


@pytest.mark.parametrize(("name", "lost"), [("rows", 1), ("rows", 900), ("index", 1), ("index", 9)])
def test_a_crash_costs_only_the_last_reply(tmp_path, name, lost):
    features, texts = Features(tmp_path, WIDTH), [rows_of(range(n, n + 9)) for n in range(4)]
    for job, rows in enumerate(texts[:3]):
        features.add(rows, 4, job, float(job), held_out=False)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-lost])
    again = Features(tmp_path, WIDTH)
    assert (len(again.samples), again.seconds) == (2, 1.0)
    again.add(texts[3], 4, 3, 3.0, held_out=False)
    last = Features(tmp_path, WIDTH)
    stored = [last.read(each).tobytes() for each in last.samples]
    assert stored == [texts[number].tobytes() for number in (0, 1, 3)]


@pytest.mark.parametrize("staying", [(), (0,), (1, 2), (0, 1, 4), (3, 4), (0, 1, 2, 3)])
def test_dropping_replies_frees_their_rows_and_leaves_the_others_whole(tmp_path, staying):
    features, system = Features(tmp_path, WIDTH), list(range(64))
    texts = [rows_of([*system, *[100 + job // 2] * 40, *[200 + job] * 9]) for job in range(5)]
    for job, rows in enumerate(texts):
        features.add(rows, 104, job, job + 1.0, held_out=False)
    features.keep_only([features.samples[at] for at in staying], Reporter())
    features.add(texts[2], 104, 9, 9.0, held_out=False)
    again = Features(tmp_path, WIDTH)
    assert [each.job for each in again.samples] == [*staying, 9]
    for sample, at in zip(again.samples, (*staying, 2), strict=True):
        read = again.read(sample)
        assert all(np.array_equal(read[field], texts[at][field]) for field in ("token", "states"))
    on_disk = set(np.fromfile(tmp_path / "rows", row_type(WIDTH))["token"].tolist())
    assert {token - 200 for token in on_disk if token >= 200} == {*staying, 2}


def test_memory_does_not_grow_with_the_cache(tmp_path):
    features = Features(tmp_path, WIDTH)
    tracemalloc.start()
    for job in range(400):
        features.add(rows_of(np.arange(250) % 50), 10, job, 0.0, held_out=False)
    token_mass(features, 50), channel_scales(features, each_tap_normalised=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < features.size / 5  # One growth of Python's own tables can take 2 MB.


def test_the_baselines_are_judged_on_held_out_replies(tmp_path):
    features = Features(tmp_path, WIDTH)
    features.add(rows_of([0, 1, 2, 1, 2, 1, 3, 4]), 1, 0, 0.0, held_out=False)
    features.add(rows_of([9, 1, 2, 5, 6, 7, 5, 6, 7, 5, 1]), 1, 1, 0.0, held_out=True)
    assert bigram_acceptance(features) == 1 / 10  # the 2 after the first 1
    assert lookup_acceptance(features) == 3 / 10  # 6, 7 and 5, the second time
