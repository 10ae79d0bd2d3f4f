import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.drafters.history import ReplyHistory
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.drafters.suffix_array import SPAN, SuffixArray
from localspec.engine.spec_decode.drafter import GAP
from testkit.lookup import replay


def proposals(text, draft="", limit=4, drafter=None, salt=""):
    drafter, tokens = drafter or LookupDrafter(), list(text.encode())
    drafter.start(tokens, salt)
    return drafter.propose(tokens, list(draft.encode()), limit)


def proposed(*arguments, **options):
    return bytes(proposal.token for proposal in proposals(*arguments, **options))


def noise(length, seed=0):
    return random.Random(seed).choices(range(5000), k=length)


def history_of(*replies, salt="", **options):
    history = ReplyHistory(**options)
    for reply in replies:
        history.add((), reply.encode(), salt)
    return history


@settings(max_examples=300)
@given(
    st.lists(st.text("ab", max_size=60), min_size=1, max_size=5),
    st.text("abc", max_size=5),
    st.integers(0, 200),
)
def test_the_first_match_is_the_longest_however_the_text_arrived(parts, draft, kept):
    index, text = SuffixArray(), parts[0][:kept] + "".join(parts[1:])
    index.extend(iter(parts[0].encode()))
    index.keep(0, min(kept, len(parts[0])))
    for part in parts[1:]:
        index.extend(iter(part.encode()))
    whole, searched = text + draft, text[:-1]
    longest = max(n for n in range(len(whole) + 1) if whole[len(whole) - n :] in searched)
    found = index.matches(index.ending(list(draft.encode())), 5, 3)
    assert found or not longest
    if longest:
        length, age, following = found[0]
        assert min(length, SPAN) >= min(longest, SPAN)
        assert text[: len(text) - age].endswith(whole[-min(length, longest) :])
        assert bytes(list(following)) == text[-age:][:3].encode()


@pytest.mark.parametrize(
    ("text", "draft", "expected"),
    [
        ("abcdef", "", b""),
        ("abcdef a", "", b"bcde"),
        ("xab1234 b5678 xab", "", b"1234"),
        ("ab1111,ab2222;ab", "", b"2222"),
        ("1ab7777 2ab7777 3ab8888 4ab", "", b"7777"),
        ("hello world. Z", "wo", b"rld."),
        ("xabab", "", b"abab"),
        ("xaba", "b", b"abab"),
    ],
)
def test_it_follows_the_longest_commonest_and_latest_matches(text, draft, expected):
    assert proposed(text, draft) == expected


def test_text_that_left_the_prompt_is_forgotten():
    drafter = LookupDrafter()
    assert proposed("abcdef a", drafter=drafter) == b"bcde"
    assert proposed("abXYZW a", drafter=drafter) == b"bXYZ"


def test_confidence_rises_when_other_places_agree_and_falls_when_they_differ():
    def confidence(text):
        return proposals(text)[0].confidence

    assert confidence("1abX 2abX 3ab") > confidence("1cdY 2abX 3ab") > confidence("1abY 2abX 3ab")


def test_a_long_copy_is_surer_than_a_short_one():
    def confidence(length):
        text, drafter = noise(600), LookupDrafter()
        drafter.start(tokens := text + text[:length])
        return drafter.propose(tokens, (), 1)[0].confidence

    assert 0.5 < confidence(8) < confidence(40) < 0.95 < confidence(300)


def test_the_tokens_that_lost_the_vote_are_its_alternatives():
    first = proposals("1abX 2abY 3abZ 4abZ 5ab")[0]
    assert (chr(first.token), {chr(token) for token, _ in first.alternatives}) == ("Z", {"X", "Y"})


def test_a_copy_is_taken_up_again_after_a_changed_token():
    source = noise(40)
    source[21] = 7
    decoys = [token for other in noise(6, seed=1) for token in (other, 7, 9999)]
    drafter, tokens = LookupDrafter(), [*source, *decoys, *source[:20]]
    drafter.start(tokens)
    drafter.propose(tokens, (), 4)
    assert [each.token for each in drafter.propose([*tokens, 6000, 7], (), 4)] == source[22:26]


def test_an_earlier_reply_is_drafted_from_its_start_to_its_end_and_no_further():
    history, prompt, reply = ReplyHistory(), noise(50), noise(80, seed=1)
    assert replay(LookupDrafter(history), prompt, reply) > 70
    history.add(prompt, reply)
    history.add(noise(9, seed=2), noise(30, seed=3))
    assert replay(drafter := LookupDrafter(history), prompt, reply) == 11
    assert [each.token for each in drafter.propose([*prompt, *reply], (), 7)] == []


def test_a_salt_sees_only_its_own_replies_and_the_corpus():
    (corpus := SuffixArray()).extend([*b"public WXYZ", GAP])
    drafter = LookupDrafter(history_of("the code is 4711", salt="first"), corpus)
    assert proposed("code is ", drafter=drafter, salt="first") == b"4711"
    for salt in ("second", ""):
        assert b"4" not in proposed("code is ", drafter=drafter, salt=salt)
        assert proposed("public ", drafter=drafter, salt=salt) == b"WXYZ"


def test_the_history_is_bounded_and_drops_its_oldest_text():
    history = history_of("old: ABCD", salt="idle", max_tokens=1000)
    history.add((), b"first: EFGH")
    for seed in range(30):
        history.add((), [300 + token for token in noise(99, seed)])
        assert len(history) <= 1000
    history.add((), b"last: IJKL")
    drafter = LookupDrafter(history)
    assert history.index("idle") is None
    assert proposed("first:", drafter=drafter) == b" IJK"


def test_endless_salts_take_bounded_memory():
    history = ReplyHistory()
    for salt in range(2000):
        history.add((), [1, 2], str(salt))
    assert len(history) == 256 * 3


def test_a_million_tokens_stay_under_100_mib():
    tokens = noise(1_000_000)
    tracemalloc.start()
    (history := ReplyHistory()).add((), tokens)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 12 * 2**20 and peak < 100 * 2**20
    assert replay(LookupDrafter(history), tokens[5000:5040], tokens[5040:5121]) == 11


def test_tokens_that_are_not_indexed_yet_still_end_the_text():
    drafter, text = LookupDrafter(), list(b"abcdef xyz abc")
    drafter.start(text[:8])
    drafter.index(text[:11])
    assert bytes(each.token for each in drafter.propose(text, (), 3)) == b"def"
