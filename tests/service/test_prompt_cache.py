"""The prompt cache on disk, as the users of `serve`, `launch` and `cache` meet it."""

import os
import sys

import pytest

from localspec.llm.caches.file import read_header
from testkit.caches import slow_prefills
from testkit.clients.commands import error_of, posix_only, run, run_json
from testkit.clients.serving import Server, wait_until
from testkit.pairs import load_pair

RULES = "Tie each boat to the pier. " * 12
SECRET = "My zebra's password is quartz. " * 4
TOOL = {"type": "function", "function": {"name": "moor", "description": "It moors a boat."}}
CLIENT = f"""
import json, os, sys, urllib.request
url = sys.argv[sys.argv.index("--openai-api-base") + 1] + "/chat/completions"
messages = [{{"role": "system", "content": {RULES!r}}}, {{"role": "user", "content": "Hi"}}]
body = json.dumps({{"messages": messages, "max_tokens": 4}}).encode()
key = {{"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body, key)))
print(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
"""


@pytest.fixture(autouse=True)
def _slow(monkeypatch, tmp_path):
    slow_prefills(monkeypatch, tmp_path)


def ask(server, **options):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": SECRET}]
    reply = server.chat(messages, max_tokens=8, **options)
    return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.content


def test_a_killed_server_keeps_the_system_message_and_tools_and_no_more(tiny, home):
    with Server(tiny, "--ctx", 4096) as server:
        server.chat(SECRET * 3)
        server.http.post("/v1/completions", json={"prompt": SECRET * 3, "max_tokens": 2})
        first, expected = ask(server, tools=[TOOL])
        files = wait_until(lambda: list(home.glob("prompt-cache/*.system")))
    with Server(tiny, "--ctx", 4096) as server:
        cached, text = ask(server, tools=[TOOL])
        assert ask(server, tools=[TOOL], extra_body={"cache_salt": "another"})[0] == 0
        assert server.stop() == 0
    assert first < 32 < cached == len(read_header(files[0]).tokens) and text == expected
    with load_pair(tiny) as pair:
        for path in home.glob("prompt-cache/*"):
            kept = b"".join(map(pair.vocabulary.piece, read_header(path).tokens))
            assert b"pier" in kept and b"moors" in kept and b"My z" not in kept
    assert not [it for it in home.rglob("*") if it.is_file() and b"zebra" in it.read_bytes()]

    size = sum(path.stat().st_size for path in home.glob("prompt-cache/*"))
    assert run_json("cache")["served"] == {
        "folder": str(files[0].parent),
        "files": 2,
        "bytes": size,
    }
    assert "deleted" in run("cache", "--clear").stdout and not list(home.glob("prompt-cache/*"))


def test_the_flags_keep_more_or_nothing(tiny, home):
    for flags, kept in (
        (["--cache-disk", 0], []),
        (["--cache-conversations"], [".conversation", ".system"]),
    ):
        with Server(tiny, "--ctx", 4096, *flags) as server:
            ask(server)
            server.stop()
        assert sorted(path.suffix for path in home.glob("prompt-cache/*")) == kept
    assert "Leave one" in error_of("serve", "--cache-disk", 0, "--cache-conversations", "--port", 0)


@posix_only
def test_a_second_launch_takes_the_first_ones_cache(tiny, tmp_path, monkeypatch):
    (tool := tmp_path / "aider").write_text(f"#!{sys.executable}{CLIENT}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    first, second = (int(run("launch", "aider", tiny, "--ctx", 4096).stdout) for _ in range(2))
    assert first == 0 and second > 32
