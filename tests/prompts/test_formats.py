"""The same ten prompts give the same workload and the same examples, however they were saved."""

import unicodedata

import pytest

from localspec.bench.workload import choose_workload
from localspec.messages.case import Case
from localspec.messages.conversation import Conversation, Turn
from localspec.messages.saved_chat import SavedChat, Setup, save_chat
from localspec.messages.transcript import save_transcript
from localspec.prompts.reader import Inputs
from localspec.reporting import Reporter
from localspec.train.data.corpus import read_corpus
from testkit.prompt_files import TEN, archive, array, exported, in_each_format, saved

FORMATS = in_each_format(TEN)
SAVED_AS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "from a web page": lambda text: unicodedata.normalize(
        "NFD", text.replace("e a ", "e\xa0a ")
    ).encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank ends": lambda text: f"\n\n{text}\n \n".encode(),
}


def workload(*paths):
    inputs = Inputs(list(map(str, paths)))
    return list(choose_workload(inputs, None, None, Reporter(), for_sweep=False).cases)


def examples(*paths):
    return [it.case for it in read_corpus(Inputs(list(map(str, paths))), None, Reporter()).sources]


def assert_are_the_ten(*paths):
    wanted = [Case("prompts", (each,)) for each in TEN]
    assert workload(*paths) == wanted
    assert sorted(examples(*paths), key=wanted.index) == wanted


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", FORMATS)
def test_as_a_file_in_a_folder_and_without_an_extension(tmp_path, name, way):
    content = SAVED_AS[way](FORMATS[name])
    assert_are_the_ten(path := saved(tmp_path / "folder" / name, content))
    assert_are_the_ten(path.parent)
    assert_are_the_ten(saved(tmp_path / name.upper(), content))
    assert_are_the_ten(saved(tmp_path / "unnamed", content))


@pytest.mark.parametrize("name", FORMATS)
def test_on_standard_input(tmp_path, name, monkeypatch):
    path = saved(tmp_path / name, FORMATS[name])
    for read in (workload, examples):
        with path.open() as piped:
            monkeypatch.setattr("sys.stdin", piped)
            assert read("-") == read(path)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.endswith(("csv", "tsv"))])
@pytest.mark.parametrize("title", ["My list\n", "Prompts\n\n", "Report for March\nBy the team\n\n"])
def test_with_a_title_empty_rows_and_capitals(tmp_path, name, title):
    header, rest = FORMATS[name].split("\n", 1)
    separators = "".join(each for each in header if each in ",;|\t")
    text = f"{title}{header.upper()}\n{separators}\n{rest}\n{separators}\n"
    assert_are_the_ten(saved(tmp_path / name, text))
    assert_are_the_ten(saved(tmp_path / "unnamed", text))


def test_spread_over_several_files_of_which_one_is_named_twice(tmp_path):
    first = saved(tmp_path / "a" / "commas.csv", in_each_format(TEN[:4])["commas.csv"])
    second = saved(tmp_path / "sharegpt.json", in_each_format(TEN[4:])["sharegpt.json"])
    assert_are_the_ten(first, second, first.parent, second)


def test_one_on_each_line(tmp_path):
    prompts = [each for each in TEN if "\n" not in each]
    path = saved(tmp_path / "folder" / "mine.txt", "\n".join(prompts))
    for given in (path, path.parent):
        assert [case.turns[0] for case in workload(given)] == prompts
        assert sorted(case.turns[0] for case in examples(given)) == sorted(prompts)


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("suffix", ["json", "md"])
def test_as_saved_chats(tmp_path, suffix, way):
    for number, prompt in enumerate(TEN):
        reply = "```\n## You\n```" if number else ""
        chat = Conversation(None, [Turn(prompt, reply, "Hm.")])
        path = tmp_path / f"{number}.{suffix}"
        if suffix == "md":
            save_transcript(chat, "a model", path)
        else:
            save_chat(SavedChat(chat, Setup()), path)
        path.write_bytes(SAVED_AS[way](path.read_text("utf-8")))
    assert_are_the_ten(tmp_path)


@pytest.mark.parametrize("reply", ["", "## You\n\nThis is the reply still."])
def test_a_markdown_chat_whose_spaces_are_all_no_break_spaces(tmp_path, reply):
    path = tmp_path / "chat.md"
    save_transcript(Conversation(None, [Turn("Why is it so?", reply)]), "a model", path)
    path.write_text(path.read_text("utf-8").replace(" ", "\xa0"), "utf-8")
    assert workload(path) == workload(tmp_path) == [Case("prompts", ("Why is it so?",))]


def test_as_chatgpt_sends_them_and_unpacked(tmp_path):
    files = {
        "conversations-000.json": array(map(exported, TEN[:6])),
        "conversations-001.json": array(map(exported, TEN[6:])),
        "user.json": '{"email": "someone@example.org", "id": "an account of long standing"}',
        "chat.html": "<html>Every conversation, once more</html>",
    }
    assert_are_the_ten(saved(tmp_path / "export.zip", archive(files)))
    for name, text in files.items():
        saved(tmp_path / "unpacked" / name, text)
    assert_are_the_ten(tmp_path / "unpacked")
