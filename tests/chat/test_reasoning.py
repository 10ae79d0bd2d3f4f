from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.chat.reasoning import ReasoningSplitter
from localspec.engine.events import Piece

HARMONY = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "answer"),
    [
        ("", "<think>\nhm < 2</think>\n\nYes\n", "hm < 2", "Yes\n"),
        ("assistant\n<think>\n", "hm</think>\nYes", "hm", "Yes"),
        ("<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("", "[THINK]hm[/THINK]Yes", "hm", "Yes"),
        ("", "<|channel>thought\nhm<channel|>Yes", "hm", "Yes"),
        ("<|start|>assistant", HARMONY, "hm", "Yes"),
        ("", "Write <think>x</think> tags", "", "Write <think>x</think> tags"),
        ("", "  <thing>", "", "  <thing>"),
        ("", "<think>cut off </thi", "cut off </thi", ""),
        ("", "<thi", "", "<thi"),
    ],
)
@given(cuts=st.sets(st.integers(0, 90)))
def test_any_way_of_splitting_the_stream_reads_the_same(prompt, reply, reasoning, answer, cuts):
    edges, splitter = [0, *sorted(cuts), 1000], ReasoningSplitter(prompt)
    parts = [Piece(reply[start:end]) for start, end in pairwise(edges)]
    pieces = [*splitter.split(parts), *splitter.flush()]
    assert "".join(piece.text for piece in pieces if piece.reasoning) == reasoning
    assert "".join(piece.text for piece in pieces if not piece.reasoning) == answer
