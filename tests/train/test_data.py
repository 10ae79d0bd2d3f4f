import json

import pytest

from localspec.errors import LocalspecError
from localspec.messages.conversation import Conversation, Message, Turn
from localspec.messages.saved_chat import SavedChat, Setup, save_chat
from localspec.prompts.reader import Inputs
from localspec.train.data import corpus
from localspec.train.data.split import split
from testkit.pairs import Notices
from testkit.prompt_files import saved

QUESTIONS = [f"What is {number} squared, in Zürich?" for number in range(24)]
LINES = "".join(json.dumps({"prompt": each}, ensure_ascii=False) + "\n" for each in QUESTIONS)
CODE = "".join(f"def f{n}(x):\n    return x * {n}\n\n\n" for n in range(300))
LONG_CODE = CODE + CODE.replace("x", "y") + CODE.replace("x", "z")


def read(path, system=None, reporter=None):
    found = corpus.read_corpus(Inputs([str(path)]), system, reporter := reporter or Notices())
    reporter.notice("\n".join(found.inventory.lines()))
    found.check_size()
    return split(found.sources, {})


def cases_of(data):
    return [source.case for source in (*data.training, *data.held_out)]


def ids_of(data):
    return [source.id for source in (*data.training, *data.held_out)]


def chat(count, name="q"):
    return Conversation("Be brief.", [Turn(f"{name}{n}", f"a{n}") for n in range(count)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("p.jsonl", LINES.replace('"prompt"', '"Prompt"').encode("utf-8-sig")),
        ("p.jsonl", "".join(reversed(LINES.splitlines(True))) + LINES),
        ("p.json", json.dumps(QUESTIONS)),
        ("p.txt", "\n".join(QUESTIONS)),
        ("folder/p.JSONL", LINES.replace('{"', '{"id": 7, "category": "a \\" b", "')),
    ],
)
def test_the_same_prompts_give_the_same_run(tmp_path, name, content):
    clean = read(saved(tmp_path / "clean.jsonl", LINES))
    saved(tmp_path / name, content)
    data = read(tmp_path / name.split("/")[0])
    assert ids_of(data) == ids_of(clean)
    assert [s.case.turns for s in data.held_out] == [s.case.turns for s in clean.held_out]
    assert sorted(case.turns[0] for case in cases_of(data)) == sorted(QUESTIONS)
    assert (len(data.training), len(data.held_out)) == (20, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("".join(LINES.splitlines(True)[:19]) * 2, "holds 19 different prompts.*at least 20"),
        ('{"prompt": "a"}', "holds 1 different prompt. "),
        (json.dumps({"turns": QUESTIONS}), "24 different prompts, all in one conversation"),
        (LINES + '{"prompt": ', "line 25: not JSON"),
        (LINES + '{"text": "a"}', "line 25: there is no prompt"),
        ("", "holds no prompts"),
        (b"\0\1\2\3" * 9, "binary data"),
    ],
)
def test_too_little_or_malformed_data_is_explained(tmp_path, content, message):
    with pytest.raises(LocalspecError, match=message):
        read(saved(tmp_path / "p.jsonl", content))


def test_each_question_of_a_saved_chat_is_a_prompt_with_its_recent_history(tmp_path):
    save_chat(SavedChat(chat(30), Setup()), path := tmp_path / "chat.json")
    data = read(path)
    cases = {case.turns[0]: case.history for case in cases_of(data)}
    system = Message("system", "Be brief.")
    assert len(cases) == 30
    assert cases["q1"] == (system, Message("user", "q0"), Message("assistant", "a0"))
    assert cases["q29"][:2] == (system, Message("user", "q22"))
    assert cases["q29"][-1] == Message("assistant", "a28")
    bare = saved(tmp_path / "bare.json", json.dumps(json.loads(path.read_text())["messages"]))
    assert ids_of(read(bare)) == ids_of(data)


def test_whole_conversations_are_held_out(tmp_path):
    for name in "abcdefghijklmnopqrst":
        save_chat(SavedChat(chat(2, name), Setup()), tmp_path / f"{name}.json")
    data = read(tmp_path)
    training = {source.case.turns[0][0] for source in data.training}
    held_out = {source.case.turns[0][0] for source in data.held_out}
    assert len(held_out) == 2 and not training & held_out


def test_a_folder_becomes_questions_about_all_of_its_text(tmp_path):
    saved(tmp_path / "app.py", CODE)
    words = "".join(f"word{n} " for n in range(2000))
    saved(tmp_path / "docs" / "notes.md", words.encode("utf-16"))
    saved(tmp_path / "package.json", '{"name": "a package", "scripts": {"prompt": "run it now"}}')
    for name in (".git/config", ".env", "node_modules/x.js", "poetry.lock"):
        saved(tmp_path / name, "SECRET " * 20)
    saved(tmp_path / "logo.png", b"\x89PNG\0\0\0")
    data = read(tmp_path, reporter=(notices := Notices()))
    assert all(source.quotes_text for source in data.training)
    requests, passages = zip(*(c.turns[0].split("\n\n", 1) for c in cases_of(data)), strict=True)
    named = {request.split()[-1] for request in requests}
    assert named == {"app.py.", "notes.md.", "package.json."}
    assert set(CODE.split()) | {"word0", "word1999"} <= set(" ".join(passages).split())
    assert max(map(len, passages)) <= 1200 and "SECRET" not in "".join(passages)
    assert "Left out, not text: " in notices.text and "logo.png" in notices.text


def test_a_broken_prompt_file_in_a_folder_is_not_taken_for_a_document(tmp_path):
    saved(tmp_path / "p.jsonl", LINES + "{oops")
    with pytest.raises(LocalspecError, match=r"p\.jsonl, line 25"):
        read(tmp_path)


def test_a_projects_own_json_does_not_stop_the_run(tmp_path):
    saved(tmp_path / "p.jsonl", LINES)
    saved(tmp_path / "en.json", '{"messages": ["Hello there", "Goodbye"]}')
    data = read(tmp_path, reporter=(notices := Notices()))
    assert len(cases_of(data)) == 25 and "en.json (text): 1 passage" in notices.text


def test_one_source_file_is_a_document_and_not_a_list_of_prompts(tmp_path):
    data = read(saved(tmp_path / "APP.PY", LONG_CODE))
    assert all(source.quotes_text for source in data.training)


def test_a_system_prompt_reaches_every_case(tmp_path):
    path = saved(tmp_path / "p.jsonl", LINES)
    data = read(path, "Speak French.")
    assert {case.history for case in cases_of(data)} == {(Message("system", "Speak French."),)}
    assert not set(ids_of(data)) & set(ids_of(read(path)))


def test_of_too_many_prompts_a_sample_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_SOURCES", 21)
    data = read(saved(tmp_path / "p.jsonl", LINES), reporter=(notices := Notices()))
    assert len(cases_of(data)) == 21 and "a sample of 21" in notices.text


@pytest.mark.parametrize(
    "text", [LONG_CODE, LONG_CODE.replace("\n\n", "")], ids=["spaced", "close"]
)
def test_a_new_line_changes_only_the_passages_beside_it(tmp_path, text):
    changed = []
    before = set(ids_of(read(saved(tmp_path / "app.py", text))))
    for at in range(0, len(text), 997):
        edited = f"{text[:at]}# One new comment line\n{text[at:]}"
        changed.append(len(before - set(ids_of(read(saved(tmp_path / "app.py", edited))))))
    assert len(before) > 30 and max(changed) <= 4 and sum(changed) < 1.6 * len(changed)


def test_an_answered_prompt_keeps_its_part_when_the_data_changes(tmp_path):
    data = read(saved(tmp_path / "p.txt", "\n".join(QUESTIONS)))
    parts = {it.id: False for it in data.training} | {it.id: True for it in data.held_out}
    more = read(saved(tmp_path / "p.txt", "\n".join([*QUESTIONS, *map(str, range(200))])))
    again = split([*more.training, *more.held_out], parts)
    assert {it.id for it in data.training} < {it.id for it in again.training}
    assert {it.id for it in data.held_out} < {it.id for it in again.held_out}
    assert len(split(data.training, parts).held_out) == 1
