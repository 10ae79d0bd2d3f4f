"""Answers in JSON, and the habits of Ollama's `run`."""

import json

import pytest

from localspec.cli.reply_format import read_schema
from localspec.errors import LocalspecError
from testkit.clients.commands import Terminal, run
from testkit.clients.in_process import InProcess

SCHEMA = {"type": "object", "properties": {"é": {"enum": [1, 2]}}, "required": ["é"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [SCHEMA, {"json_schema": {"name": "n", "schema": SCHEMA}}])
def test_a_schema_is_read_however_it_was_saved(tmp_path, encoding, saved):
    text = json.dumps(saved, indent=1, ensure_ascii=False)
    (file := tmp_path / "s.json").write_text(text, encoding, newline="\r\n")
    assert read_schema(str(file), None) == read_schema(None, text) == SCHEMA


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"type": object}', "line 2: "),
        ('{"city": "Paris"}', "not a JSON schema"),
        ('{"type": "car"}', "cannot be enforced"),
        ('{"type": "array", "contains": {}}', "it uses `contains`"),
        ("", "not a JSON schema"),
    ],
)
def test_what_is_no_usable_schema_is_refused(tmp_path, text, message):
    (file := tmp_path / "s.json").write_text(text)
    with pytest.raises(LocalspecError, match=message):
        read_schema(str(file), None)


def test_run_takes_a_schema_piped_text_and_ollamas_flags(tiny, tmp_path):
    (file := tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    (image := tmp_path / "a.png").touch()
    with InProcess(tiny, fit=False) as server:
        flags = ("--host", server.url, "--verbose", "--think=false", "--keepalive", "1h")
        result = run("run", "tiny", *flags, "--schema", file, "See", image, stdin=b"Piped")
        assert f"Piped\n\nSee {image}" in server.prompt()
        assert 3000 < max(server.pool.seconds_left.values()) <= 3600
    assert json.loads(result.stdout)["é"] in (1, 2)
    for part in ("Time to first token", "no switch for --reasoning off", "--file attaches"):
        assert part in result.stderr


@pytest.mark.parametrize("flag", ["--hidethinking", "--nowordwrap"])
def test_ollamas_commands_and_ways_to_show_a_reply(tiny, flag):
    with (
        InProcess(tiny, fit=False) as server,
        Terminal("run", "tiny", "--host", server.url, flag) as terminal,
    ):
        server.reply = "<think>Hmm.</think>It is **so**\x1b[2J."
        assert "tokens of context" in terminal.enter("/show info")
        terminal.enter("/set verbose")
        shown = terminal.enter("Hi")
        assert "Hmm" not in shown and "\ufffd[2J" in shown and "Prompt tokens" in shown
        assert ("**so**" in shown) == (flag == "--nowordwrap")
        server.reply = None
        terminal.enter("/set parameter num_predict 2")
        for command, is_held in (("/set format json", True), ("/set noformat", False)):
            terminal.enter(command)
            terminal.enter("Hi")
            assert bool(server.prepared.request.grammar) == is_held
        terminal.type_at_prompt("/bye\r")
        assert terminal.exit_status() == 0
