"""`localspec launch`, with a stand-in for each tool that reads its settings as the tool does."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from testkit.clients.commands import PROGRAM, error_of, posix_only, run

pytestmark = posix_only
STAND_IN = """
import json, os, signal, sys, time, tomllib, urllib.request
from pathlib import Path

tool, words, env = Path(sys.argv[0]).name, sys.argv[1:], os.environ
after = lambda flag: words[words.index(flag) + 1]
if tool == "claude":
    env = json.loads(Path(after("--settings")).read_text())["env"]
    url, key = env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"]
    model, context = env["ANTHROPIC_MODEL"], int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
elif tool == "codex":
    config = tomllib.loads("\\n".join(b for a, b in zip(words, words[1:]) if a == "-c"))
    provider = config["model_providers"][config["model_provider"]]
    url, key = provider["base_url"], env[provider["env_key"]]
    model, context = config["model"], config["model_context_window"]
elif tool == "aider":
    url, key = after("--openai-api-base"), env["OPENAI_API_KEY"]
    limits = json.loads(Path(after("--model-metadata-file")).read_text())[after("--model")]
    model = after("--model").removeprefix("openai/")
    context = limits["max_input_tokens"] + limits["max_output_tokens"]
else:
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    name, model = config["model"].split("/")
    provider = config["provider"][name]
    url, key = provider["options"]["baseURL"], provider["options"]["apiKey"]
    context = provider["models"][model]["limit"]["context"]


def ask(key):
    body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 3}).encode()
    request = urllib.request.Request(url + "/completions", body, {"x-api-key": key})
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as refusal:
        return refusal.status


if "--wait" in words:
    signal.signal(signal.SIGINT, lambda *_: print(ask(key), flush=True))
    print("ready", flush=True)
    time.sleep(100)
print(json.dumps([model, context, ask(key), ask("wrong"), key in str(words), words[-2:]]))
sys.exit(7)
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    for folder in ("bin", "user", "temporary"):
        (tmp_path / folder).mkdir()
    for name in ("claude", "codex", "aider", "opencode"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as refusing:  # Nothing listens, so whatever takes this proxy fails.
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        yield tmp_path


@pytest.mark.parametrize("tool", ["claude", "codex", "aider", "opencode"])
def test_the_tool_gets_a_server_of_its_own_and_no_file_stays(tools, tiny, tool):
    result = run("launch", tool, tiny, "--threads", 1, "--", "--ctx", "a b", cwd=tools / "user")
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == ["tiny", 1024, 200, 401, False, ["--ctx", "a b"]]
    failure, summary = result.stderr.splitlines()[-2:]
    assert "401 /v1/completions" in failure and summary.startswith("1 reply · 3 tokens")
    assert not [*(tools / "user").iterdir(), *(tools / "temporary").iterdir()]


def test_ctrl_c_is_left_to_the_tool_and_sigterm_ends_both(tools, tiny):
    command = [*PROGRAM, "launch", "codex", tiny, "--threads", "1", "--", "--wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == b"200\n"
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_a_missing_tool_is_found_before_the_model_is(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "npm install -g @openai/codex" in error_of("launch", "codex", "absent.gguf")
