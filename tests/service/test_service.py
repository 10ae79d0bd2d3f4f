"""A server that is left running: started empty or detached, watched, and stopped."""

import json
import os
import signal
import socket
import stat
import sys

import psutil
import pytest
import typer

from localspec.cli.app import app
from localspec.cli.commands.serving import background
from localspec.errors import LocalspecError
from localspec.store import last_pair
from localspec.store.servers import RunningServer, recorded, running_servers
from testkit.clients.commands import Terminal, error_of, linux_only, posix_only, run, run_json
from testkit.clients.in_process import InProcess
from testkit.clients.serving import Clients, Server, wait_until
from testkit.models.tiny import write_tiny_model
from testkit.surroundings.other_programs import place

ENDLESS = {"model": "a", "prompt": "Hi", "ignore_eos": True, "stream": True}
QUICK = ("--threads", 1, "--draft-tokens", 2)


@pytest.fixture(autouse=True)
def no_server_stays(home):
    yield
    for server in running_servers():
        server.stop()


def test_an_empty_server_loads_by_name_and_is_watched_and_stopped(hub, tiny, tmp_path):
    a = write_tiny_model(tmp_path / "a.gguf", metadata={"context_length": 100_000})
    last_pair.remember(str(tiny), [])
    with Server(None, "--also", a, "--ctx", 100_000, *QUICK) as server:
        assert server.announced == {"url": server.url, "model": None, "context": None, "slots": 0}
        for name, status in (("", 400), ("claude-opus-4", 404), ("smollm2-135m", 404)):
            refused = server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"})
            assert refused.status_code == status and "This server has a." in refused.text
        assert server.http.get("/props").status_code == 400
        assert server.http.get("/health").json()["slots"] == 0 and not hub.requests

        server.chat("Hi", model="a", extra_body={"ignore_eos": True})
        (shown,) = run_json("ps")["servers"]
        (model,) = shown["models"]
        assert (shown["url"], shown["default"], model["path"]) == (server.url, None, str(a))
        assert (model["drafters"], model["context"], model["busy"]) == (["lookup"], 100_000, 0)
        assert model["memory_bytes"] == server.ollama.ps().models[0].size
        assert model["tokens_per_second"] > 0 and 500 < model["unloads_in_seconds"] <= 600
        assert "100,000" in run("ps").stdout

        for method, route in (("GET", "status"), ("POST", "unload?model=a"), ("POST", "stop")):
            for headers in ({}, {"x-localspec-owner": "guess"}):
                said = server.http.request(method, f"/owner/{route}", headers=headers)
                assert said.status_code == 403 and a.name not in said.text

        (own,) = running_servers()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS):
            server.wait_for_load(busy=1)
            assert "as soon as it is idle" in run("stop", "A:latest").stdout
            assert own.status().models[0].busy == 1
        server.wait_for_load(slots=0)
        assert own.unload("a").outcome == "not_loaded"
        server.chat("Hi", model="a")
        assert run_json("stop", a.name, cwd=tmp_path)["models"][0]["outcome"] == "unloaded"
        assert not own.status().models and "named absent" in error_of("stop", "absent")
        assert run_json("stop") == {"stopped": [server.url]} and server.process.poll() == 0
    assert "no server" in run("stop").stdout and run_json("ps") == {"servers": []}


def test_an_empty_server_refuses_what_needs_a_default_or_a_download(hub):
    assert "--fallback applies to the default" in error_of("serve", "--fallback", "--port", 0)
    assert "pull smollm2-135m" in error_of("serve", "--also", "smollm2-135m", "--port", 0, "-y")
    assert not hub.requests


@posix_only
def test_a_terminal_shows_an_empty_server_and_then_its_model(tiny):
    with Terminal("serve", "--also", tiny, "--port", 0, *QUICK) as terminal:
        terminal.wait_for("No model is loaded")
        Clients(running_servers()[0].url).chat("Hi", model="tiny.gguf")
        terminal.wait_for("0 of 1 busy")


def test_detached_servers_keep_their_key_and_log_private_and_are_told_apart(home, tiny):
    first = run_json("serve", tiny, "--detach", "--port", 0, "--api-key", "sesame", *QUICK)
    (own,) = running_servers()
    assert (own.url, own.key) == (first["url"], "sesame")
    assert "sesame" not in " ".join(psutil.Process(own.pid).cmdline())
    assert Clients(own.url).http.get("/props").status_code == 401
    Clients(own.url, "sesame").chat("A private question")
    log = home / "logs" / "serve.log"
    wait_until(lambda: "200 /v1/chat/completions" in log.read_text())
    assert "private" not in log.read_text() and "sesame" not in log.read_text()
    if os.name == "posix":
        files = (log, *home.glob("servers/*.json"))
        assert [stat.S_IMODE(each.stat().st_mode) for each in files] == [0o600] * 2
    with log.open("ab") as file:
        file.write(b"." * background.MOST_LOG_BYTES)
    wait_until(lambda: log.stat().st_size < 1000)
    assert "200 /v1/chat/completions" in log.with_name("serve.old.log").read_text()

    assert "Choose another --port" in error_of("serve", "-d", "--port", own.port)
    second = run_json("serve", "-d", "--port", 0)
    assert "--all" in error_of("stop")
    assert run_json("stop", "--port", own.port) == {"stopped": [own.url]}
    assert [each.url for each in running_servers()] == [second["url"]]


@linux_only
def test_a_server_goes_on_when_its_log_is_on_a_full_disk(home, tiny):
    place(home / "logs" / "serve.log").symlink_to("/dev/full")
    client = Clients(run_json("serve", tiny, "-d", "--port", 0, *QUICK)["url"])
    assert [client.chat("Hi").model for _ in range(3)] == ["tiny"] * 3


def test_a_record_leads_only_to_the_process_that_wrote_it(home, tiny):
    with Server(None) as server:
        (own,), (record,) = running_servers(), home.glob("servers/*.json")
        fields = json.loads(record.read_text())
        server.stop(getattr(signal, "SIGKILL", signal.SIGTERM))
    with socket.create_server(("127.0.0.1", own.port)):
        record.write_text(json.dumps(fields | {"pid": os.getpid()}))  # The number is another's now.
        assert running_servers() == [] and not [*home.glob("servers/*")]
    with recorded(RunningServer(url=own.url, key=None, pid=os.getpid(), owner_key="")):
        assert running_servers() == []  # The lock is held, as from another machine.
    with pytest.raises(LocalspecError, match="does not answer"):
        own.status()
    with InProcess(tiny):  # as `launch` runs one
        assert running_servers() == []


def settings_of(*words):
    serve = typer.main.get_command(app).commands["serve"]
    return serve.make_context("serve", list(map(str, words))).params


def test_flags_and_variables_go_before_the_file(home, monkeypatch, tmp_path):
    text = (
        "model = 'models/m.gguf'\r\nPort = 9000\r\nmax_queue = '3'\r\nalso = 'qwen3-8b'\r\n"
        "no-fit = true\r\nmeter = false\r\ncache-ram = 2\r\nlookup-corpus = ['src']\r\n"
        "api-key = 'filed'\r\nstop = ['a', 'b']"
    )
    place(home / "serve.toml").write_bytes(text.encode("utf-16"))
    (home / "serve.toml").chmod(0o600)
    expected = {
        "model": str(home / "models" / "m.gguf"),
        "port": 9000,
        "max_queue": 3,
        "fit": False,
        "meter": False,
        "cache_ram": 2.0,
        "api_key": "filed",
    }
    assert expected.items() <= (given := settings_of()).items()
    assert [*given["also"], *given["lookup_corpus"]] == ["qwen3-8b", str(home / "src")]
    monkeypatch.setenv("LOCALSPEC_API_KEY", "set")
    given = settings_of("other", "--port", 8080, "--fit", "--stop", "c")
    assert [given[it] for it in ("model", "port", "fit", "api_key")] == ["other", 8080, True, "set"]
    assert [*given["stop"]] == ["c"]
    (tmp_path / "other.toml").write_text("parallel = 2")
    given = settings_of("--config", tmp_path / "other.toml")
    assert (given["parallel"], given["port"], given["model"]) == (2, 8080, None)


MISTAKES = {
    "paralel = 2": "Did you mean `parallel`?",
    "[serve]\nport = 1": "without a [table]",
    "detach = true": "no setting",
    "port = 70000": "`port` is wrong",
    "port = 80.5": "`port` is wrong",
    "port = true": "one number or text",
    "port = [1]": "one number or text",
    "kv-type = 'q9'": "`kv-type` is wrong",
    "fallback = 'no'": "true or false",
    "fit = true\nno-fit = true": "set twice",
    'model = "C:\\Models\\m.gguf"': "single quotes",
} | ({} if sys.platform == "win32" else {"api-key = 'sesame'": "chmod 600"})


def test_a_mistake_in_the_file_is_named(home, capsys):
    for text, said in MISTAKES.items():
        place(home / "serve.toml").write_text(text)
        (home / "serve.toml").chmod(0o644)
        with pytest.raises(typer.Exit):
            settings_of()
        assert said in (error := capsys.readouterr().err) and "serve.toml" in error, text
    assert run("serve", "--help").returncode == 0
    assert "Cannot read" in error_of("serve", "--config", home / "absent.toml")
