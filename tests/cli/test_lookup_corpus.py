"""What lookup drafts from beside the prompt, as a user meets it."""

import json

import pytest

from localspec.chat.library import chat_path
from localspec.llm import lookup_texts
from localspec.messages.conversation import Conversation, Turn
from localspec.messages.saved_chat import SavedChat, Setup, save_chat
from testkit.clients.commands import error_of, run_json
from testkit.clients.serving import Server
from testkit.pairs import Notices, chat_on, load_llm

FLAGS = ("--draft", "lookup", "--draft-tokens", 7, "--max-tokens", 80, "--temperature", 5)
ASK = ("-p", "Hi", "--seed", 1, *FLAGS)


@pytest.fixture
def reply(tiny):
    """Its letters are all but random, so that its own text drafts little."""
    alone = run_json("chat", tiny, *ASK)
    assert alone["accepted"] < 25
    return alone


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_corpus_drafts_and_never_changes_the_reply(tiny, reply, tmp_path, encoding):
    (folder := tmp_path / "my notes" / "deep").mkdir(parents=True)
    (folder / "text.txt").write_text(reply["text"], encoding)
    (folder / "image.png").write_bytes(b"\x89PNG\0\0")
    helped = run_json("chat", tiny, *ASK, "--lookup-corpus", folder.parent)
    assert helped["tokens"] == reply["tokens"] and helped["accepted"] > 55


def test_a_corpus_is_cut_at_its_limit_with_a_notice(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("word " * 500_000)
    texts = lookup_texts.read_corpus([str(tmp_path)], notices := Notices())
    assert sum(map(len, texts)) == 4 * 2**20 and "first 4 MiB" in notices.text


def test_a_corpus_that_is_missing_empty_or_hidden_is_refused(tiny, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    assert "nowhere" in error_of("chat", tiny, *ASK, "--lookup-corpus", tmp_path / "nowhere")
    assert "holds no text" in error_of("serve", tiny, "--lookup-corpus", empty)
    (empty / ".env").write_text("KEY=secret")
    assert "holds no text" in error_of("chat", tiny, *ASK, "--lookup-corpus", empty)


def test_saved_chats_seed_the_history_and_a_damaged_one_is_passed_over(tiny, reply):
    earlier = Conversation(turns=[Turn("Before", reply["text"])])
    save_chat(SavedChat(earlier, Setup()), chat_path("good"))
    chat_path("damaged").write_text("{")
    with load_llm(tiny, "lookup", length=7) as llm:
        (chat := chat_on(llm, temperature=5, seed=1, max_tokens=80)).recall_saved_chats()
        list((session := chat.session).send("Hi"))
    assert session.statistics[0].accepted > 55


def test_a_server_keeps_each_salt_apart_and_writes_no_text(tiny, reply, home):
    def timings(server, route, **options):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 80, "seed": 1}
        return server.http.post(route, json=body | options).raise_for_status().json()["timings"]

    routes = ("/v1/chat/completions", "/v1/messages")
    with Server(tiny, *FLAGS) as server:
        first = timings(server, routes[0], cache_salt="first")
        others = [timings(server, routes[1], cache_salt="second"), timings(server, routes[0])]
        again = timings(server, routes[1], cache_salt="first")
        assert server.stop() == 0
    for each in (first, *others):
        assert (each["cache_n"], each["draft_n_accepted"]) == (0, reply["accepted"])
    assert again["draft_n_accepted"] > 60
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    for text in (reply["text"][:12], json.dumps(reply["tokens"][:6])[1:-1]):
        assert text.encode() not in stored
