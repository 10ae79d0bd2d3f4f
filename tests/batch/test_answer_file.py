"""The output of a batch, and the file in which rows wait for their turn."""

import json

import pytest

from localspec.batch.answer_file import AnswerFile, check_output
from localspec.batch.questions import questions_of
from localspec.engine.events import Finished, Statistics
from localspec.errors import LocalspecError
from localspec.messages.case import Case, numbered
from localspec.messages.conversation import Message

PROMPTS = ("One?", "Two?", "Two?", "Vier, é?")


def questions(prompts=PROMPTS, settings="ours"):
    return list(questions_of(numbered(Case("prompts", (it,)) for it in prompts), settings))


def answer(question, text="An answer."):
    return question.answered(Message("assistant", text), Finished("stop", (), (), Statistics(), 1))


def finish(out, prompts=PROMPTS):
    """Return the numbers of the prompts that had to be asked."""
    answers = AnswerFile(out, questions(prompts))
    for question in (asked := answers.unanswered):
        answers.add(answer(question))
    answers.replace_failed()
    assert [path.name for path in out.parent.iterdir()] == [out.name]
    return [question.case.number for question in asked]


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # Thousands would take long on some disks.
    return tmp_path / "answers.jsonl"


@pytest.fixture
def whole(out):
    finish(out)
    content = out.read_bytes()
    out.unlink()
    return content


def test_an_output_that_is_cut_at_any_byte_is_completed(out, whole):
    for length in range(len(whole) + 1):
        out.write_bytes(whole[:length])
        kept = whole[: length + 1].count(b"\n")
        assert finish(out) == [1, 2, 3, 4][kept:] and out.read_bytes() == whole


def test_answers_that_waited_are_kept_wherever_their_file_is_cut(out, whole):
    answers = AnswerFile(out, asked := questions())
    answers.add(answer(asked[3]))
    answers.add(answer(asked[1]))
    (waiting,) = set(out.parent.iterdir()) - {out}
    content = waiting.read_bytes()
    assert out.read_bytes() == b""
    for length in range(len(content) + 1):
        out.write_bytes(b"")
        waiting.write_bytes(content[:length])
        AnswerFile(out, asked).add(answer(asked[2]))  # This run is killed too.
        kept = content[: length + 1].count(b"\n")
        assert finish(out) == [[1, 2, 4], [1, 2], [1]][kept] and out.read_bytes() == whole


def test_zeros_from_a_power_failure_and_an_editors_line_ends_are_no_obstacle(out, whole):
    out.write_bytes(whole[:-20] + bytes(4096))
    assert finish(out) == [4] and out.read_bytes() == whole
    out.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n") + b"\r\n")
    assert finish(out) == []


@pytest.mark.parametrize(
    "content",
    [b"Notes", b"Notes\n", b'{"index": 1, "turn": 1}', b'{"prompt": "Cut', b"\xff\xfe{\0"],
)
def test_another_file_is_left_as_it_is(out, content):
    out.write_bytes(content)
    with pytest.raises(LocalspecError, match="something other than"):
        finish(out)
    assert out.read_bytes() == content


def test_an_output_of_other_prompts_or_settings_is_left_as_it_is(out, whole):
    first, _, *rest = whole.splitlines(keepends=True)
    for content, asked, problem in [
        (whole[:-9], questions(settings="other"), "other settings"),
        (whole[:-9], questions(["One?", "Three?", "Two?"]), "other prompts, such as number 2"),
        (whole, questions(PROMPTS[:3]), "other prompts, such as number 4"),
        (b"".join([first, *rest]), questions(), "lost or gained a row, at row 2"),
        (whole + first, questions(), "lost or gained a row, at row 5"),
        (whole.replace(b"\n", b"\r"), questions(), "something other than"),
        (whole + b'{"note": 1}', questions(), "something other than"),
    ]:
        out.write_bytes(content)
        with pytest.raises(LocalspecError, match=problem):
            AnswerFile(out, asked)
        assert out.read_bytes() == content


def test_prompts_may_be_added_at_the_end(out, whole):
    assert finish(out, PROMPTS[:2]) == [1, 2]
    assert finish(out) == [3, 4] and out.read_bytes() == whole


def test_a_failed_prompt_may_be_changed_and_its_new_answer_survives_a_kill(out, whole):
    answers = AnswerFile(out, asked := questions(["One?", "Too long", *PROMPTS[2:]]))
    for question in asked[:3]:
        answers.add(question.failed("No room.") if question is asked[1] else answer(question))
    before = out.read_bytes()
    AnswerFile(out, asked := questions()).add(answer(asked[1]))
    assert out.read_bytes() == before
    assert finish(out) == [4] and out.read_bytes() == whole


def test_deleting_the_output_starts_afresh(out, whole):
    AnswerFile(out, asked := questions(settings="other")).add(answer(asked[1]))
    with pytest.raises(LocalspecError, match="other settings"):
        finish(out)
    out.unlink()
    assert finish(out) == [1, 2, 3, 4] and out.read_bytes() == whole


def test_a_run_stops_if_another_program_writes_to_its_output(out):
    answers = AnswerFile(out, asked := questions())
    out.write_bytes(b"Theirs\n")
    with pytest.raises(LocalspecError, match="Another program has changed"):
        answers.add(answer(asked[0]))
    assert out.read_bytes() == b"Theirs\n"


def test_a_row_is_one_line_of_utf_8_whatever_its_text(out):
    text = "東京\n\r\x1b\x85\x9b\u2028\u202e\ud83d"
    AnswerFile(out, asked := questions([text])).add(answer(asked[0], text))
    (line,) = out.read_text("utf-8").splitlines()
    assert line.isprintable() and "東京" in line and json.loads(line)["text"] == text
    assert finish(out, [text]) == []


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("a.csv", "JSON Lines"),
        ("-", "JSON Lines"),
        ("in.jsonl", "as prompts"),
        ("in/a.jsonl", "as"),
    ],
)
def test_an_output_is_json_lines_and_lies_outside_the_prompts(tmp_path, name, problem):
    with pytest.raises(LocalspecError, match=problem):
        check_output(tmp_path / name, [tmp_path / "in.jsonl", tmp_path / "in"])
