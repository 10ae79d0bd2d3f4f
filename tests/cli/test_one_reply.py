import os
import shutil
import signal
import subprocess
import sys

import pytest

from localspec.models.generated.tokenizer import TOKENS
from testkit.clients.commands import PROGRAM, error_of, posix_only, run, run_json

SHORT = ("--max-tokens", 20, "--seed", 1)
ASK = ("-p", "Hi", *SHORT)


def test_json_has_the_contracted_fields(tiny):
    reply = run_json("chat", tiny, *ASK, "--draft", tiny, "--draft-tokens", 3)
    assert (len(reply["tokens"]), reply["finish_reason"], reply["seed"]) == (20, "length", 1)
    assert reply["text"] == "".join(TOKENS[token] for token in reply["tokens"])
    assert reply["prompt_tokens"] == 1 + len("<user\nHi>\n<assistant\n")
    assert (reply["steps"], reply["drafted"], reply["accepted"]) == (6, 14, 14)
    writing = reply["seconds"] - reply["time_to_first_token"]
    assert reply["tokens_per_second"] == pytest.approx(19 / writing)


def test_piped_output_is_only_the_reply_and_a_seed_repeats_it(tiny):
    plain = run_json("chat", tiny, *ASK, "--draft", "none")
    result = run("chat", tiny, *ASK)
    assert (result.stdout, plain["drafted"]) == (plain["text"] + "\n", 0)
    assert "20 tokens" in result.stderr and "\x1b" not in result.stderr


def test_piped_input_comes_before_the_prompt_however_it_was_saved(tiny):
    expected = run_json("chat", tiny, "-p", "a\nb\n\nGo", *SHORT)["tokens"]
    piped = "a\r\nb\r\n".encode("utf-16")
    assert run_json("chat", tiny, "-p", "Go", *SHORT, stdin=piped)["tokens"] == expected
    assert run_json("chat", tiny, *SHORT, stdin=b"a\nb\n\nGo\n")["tokens"] == expected


def test_an_ascii_locale_changes_nothing(tiny):
    arguments = ("chat", tiny, "-p", "Café 東京", *SHORT)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    there, here = run_json(*arguments, env=ascii_only), run_json(*arguments)
    assert (there["prompt_tokens"], there["tokens"]) == (here["prompt_tokens"], here["tokens"])


def test_stop_system_and_template_flags_take_effect(tiny, tmp_path):
    base = run_json("chat", tiny, *ASK)
    stop = base["text"][8:11]
    stopped = run_json("chat", tiny, *ASK, "--stop", stop)
    assert (stopped["text"], stopped["finish_reason"]) == (base["text"].split(stop)[0], "stop")

    template = tmp_path / "t.jinja"
    source = "{% for m in messages %}{{ m.content }}{% endfor %}\r\n"
    template.write_bytes(source.encode("utf-8-sig"))
    custom = run_json("chat", tiny, *ASK, "--system", "xyz", "--chat-template", template)
    assert custom["prompt_tokens"] == 1 + len("xyzHi")


def test_reasoning_is_kept_out_of_the_reply(tiny, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}")
    arguments = ("chat", tiny, *ASK, "--chat-template", template, "--reasoning")
    on, off = run_json(*arguments, "on"), run_json(*arguments, "off")
    assert on["reasoning"] and not on["text"]
    assert off["text"] and not off["reasoning"]
    assert "no switch for reasoning levels" in run(*arguments, "high").stderr


def test_bare_chat_reopens_the_last_pair_from_another_folder(tiny, tmp_path):
    name = "my [modèle].GGUF"
    shutil.copy(tiny, tmp_path / name)
    first = run_json("chat", name, "--draft", name, *ASK, cwd=tmp_path)
    again = run_json("chat", *ASK, "--draft-tokens", 2)
    assert again["tokens"] == first["tokens"]
    assert again["accepted"] == again["drafted"] > 10


def test_each_bad_input_gets_one_clear_message(tiny, tmp_path):
    def message(model, *more, prompt="Hi"):
        return error_of("chat", model, "-p", prompt, *more)

    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-100])
    (tmp_path / "text.gguf").write_text("hello")
    (tmp_path / "bad.jinja").write_text("one\n{% if %}")
    assert "There is no file" in message(tmp_path / "missing.gguf")
    assert "is truncated" in message(tmp_path / "cut.gguf")
    assert "is not a GGUF file" in message(tmp_path / "text.gguf")
    assert "Did you mean smollm2-1.7b?" in message("smolm2-1.7")
    assert "in a context of 64. Shorten it" in message(tiny, "--ctx", 64, prompt="word " * 50)
    assert "prompt is empty" in message(tiny, prompt=" ")
    assert "invalid at line 2" in message(tiny, "--chat-template", tmp_path / "bad.jinja")
    assert "cannot go with" in message(tiny, "--draft", "none", "--draft", "lookup")
    assert "`temperature` is wrong: inf" in message(tiny, "--temperature", "inf")


@pytest.mark.parametrize("flags", [("--top-p", 2), ("--kv-type", "q2"), ("--nonsense",)])
def test_wrong_usage_exits_with_2(tiny, flags):
    assert run("chat", tiny, "-p", "Hi", *flags).returncode == 2


@pytest.fixture
def replying(endless):
    command = [*PROGRAM, "chat", endless, "-p", "Hi", "--ctx", "200000", "--seed", "1"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.read(5)
        yield process
        process.kill()


@posix_only
def test_ctrl_c_exits_with_130(replying):
    replying.send_signal(signal.SIGINT)
    assert b"stopped" in replying.communicate()[1]
    assert replying.returncode == 130


def test_a_closed_pipe_ends_quietly(replying):
    replying.stdout.close()
    assert b"Error" not in replying.stderr.read()
    assert replying.wait() == 0


@pytest.mark.parametrize("arguments", [["--help"], ["chat", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"llama_cpp", "numpy", "huggingface_hub", "prompt_toolkit", "jinja2"}
