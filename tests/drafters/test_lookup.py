import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.drafters.kinds.lookup import LookupDrafter, SuffixIndex


def proposed(text, draft="", limit=4, drafter=None):
    drafter, tokens = drafter or LookupDrafter(), list(text.encode())
    drafter.start(tokens, None)
    return bytes(
        proposal.token for proposal in drafter.propose(tokens, list(draft.encode()), limit)
    )


@settings(max_examples=400)
@given(st.text("abc", min_size=1, max_size=30), st.text("abcd", max_size=5))
def test_the_match_is_the_longest_suffix_that_occurs_earlier(text, draft):
    index = SuffixIndex()
    for token in text.encode():
        index.append(token)
    whole, searched = text + draft, text if draft else text[:-1]
    longest = max(n for n in range(len(whole) + 1) if whole[len(whole) - n :] in searched)
    length, end = index.match(list(draft.encode()))
    assert length == longest
    assert length == 0 or (end <= len(searched) and text[end - length : end] == whole[-length:])


@pytest.mark.parametrize(
    ("text", "draft", "expected"),
    [
        ("abcdef", "", b""),
        ("abcdef a", "", b"bcde"),
        ("xab1234 b5678 xab", "", b"1234"),
        ("ab1111,ab2222;ab", "", b"2222"),
        ("hello world. Z", "wo", b"rld."),
        ("xabab", "", b"abab"),
        ("xab", "ab", b"abab"),
    ],
)
def test_it_continues_the_longest_and_latest_match(text, draft, expected):
    assert proposed(text, draft) == expected


def test_text_that_left_the_prompt_is_forgotten():
    drafter = LookupDrafter()
    assert proposed("abcdef a", drafter=drafter) == b"bcde"
    assert proposed("abXYZW a", drafter=drafter) == b"bXYZ"


@pytest.mark.parametrize("alphabet", [1, 2, 1000])
def test_work_per_token_does_not_grow_with_the_text(alphabet):
    class Counting(list):
        reads = 0

        def __getitem__(self, position):
            Counting.reads += 1
            return super().__getitem__(position)

    index, tokens = SuffixIndex(), random.Random(0).choices(range(alphabet), k=20_000)
    index._next = Counting(index._next)
    for token in tokens:
        index.append(token)
        index.match([alphabet])
    assert Counting.reads < 60 * len(tokens)


def test_confidence_rises_when_other_places_agree_and_falls_when_they_differ():
    def confidence(text):
        return LookupDrafter().propose(list(text.encode()), [], 1)[0].confidence

    assert confidence("1abX 2abX 3ab") > confidence("1cdY 2abX 3ab") > confidence("1abY 2abX 3ab")
