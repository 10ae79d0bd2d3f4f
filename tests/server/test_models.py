"""Several models behind one server: their names, their memory and their time."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from localspec.server.service import Service
from testkit.commands import run_json
from testkit.in_process import InProcess
from testkit.serving import Server
from testkit.tiny import write_tiny_model

SHORT = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture
def files(tmp_path):
    lengths = {"a": 100_000, "b": 512, "c": 256}
    return [
        write_tiny_model(tmp_path / f"{name}.gguf", metadata={"context_length": length})
        for name, length in lengths.items()
    ]


@pytest.fixture
def server(files):
    with InProcess(files[0], service=Service(also=[*map(str, files[1:])]), ctx=100_000) as running:
        yield running


def answered_by(server, name):
    return server.http.post("/v1/completions", json=SHORT | {"model": name}).json()["model"]


def loaded(server):
    return sorted(each.model for each in server.ollama.ps().models)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def leave_room_for(server, *names):
    """Make the budget what these models take together."""
    loader, offers = server.pool.loader, {each.name: each for each in server.pool.seconds_left}
    budget = sum(loader.footprint(offers[name]).total for name in names)
    loader.machine = replace(loader.machine, ram=budget)


def test_installed_models_are_listed_and_loaded_by_name_and_nothing_is_fetched(hub, tiny, tmp_path):
    for repo in ("acme/one", "acme/two", "acme/absent"):
        hub.repos[repo] = {
            "m-Q4_0.gguf": tiny.read_bytes(),
            "m-Q8_0.gguf": tiny.read_bytes() + b"\0",
        }
    for name in ("acme/one:Q4_0", "acme/one:Q8_0"):
        run_json("pull", name)
    with Server(tiny, "--threads", 1) as server:
        run_json("pull", "acme/two:Q4_0")
        hub.requests = 0
        listed = [each.id for each in server.openai.models.list()]
        assert listed == ["tiny", "one:Q4_0", "one:Q8_0", "two:Q4_0"]
        for name in ("one", "ONE:q4_0", "acme/one", "hf.co/acme/one:latest"):
            assert answered_by(server, name) == "one:Q4_0"
        assert answered_by(server, "acme/one:Q8_0") == "one:Q8_0"
        other = write_tiny_model(tmp_path / "other.gguf")
        for name in ("", "gpt-5", "acme/absent", "acme/two:Q8_0", "smollm2-135m", str(other)):
            assert answered_by(server, name) == "tiny"
        assert loaded(server) == ["one:Q4_0", "one:Q8_0", "tiny"] and not hub.requests
        server.stop()
        assert server.log.count("No model here is named gpt-5, so tiny answers.") == 1
        assert "200 /v1/completions · one:Q8_0 · prompt" in server.log


def test_the_model_longest_unused_makes_room(server):
    assert [answered_by(server, name) for name in "ba"] == ["b", "a"]
    leave_room_for(server, "a", "b")
    assert (answered_by(server, "c"), loaded(server)) == ("c", ["a", "c"])
    assert server.seen.switches[-1] == "Unloading b, to make room for c."
    leave_room_for(server, "c")
    assert (answered_by(server, "b"), loaded(server)) == ("b", ["b"])
    assert (answered_by(server, "unknown"), loaded(server)) == ("a", ["a"])


def test_a_model_in_use_is_not_unloaded_and_one_that_waits_is_not_overtaken(server):
    leave_room_for(server, "a")
    endless = {"prompt": "Hi", "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool:
        with server.http.stream("POST", "/v1/completions", json=endless):
            server.wait_for_load(busy=1)
            waiting = pool.submit(answered_by, server, "b")
            server.wait_for_load(waiting=1)
            later = pool.submit(answered_by, server, "a")
            server.wait_for_load(waiting=2)
            assert loaded(server) == ["a"]
        assert (waiting.result(), later.result()) == ("b", "a")
    assert [each for each in server.seen.switches if "Unloading" in each] == [
        "Unloading a, to make room for b.",
        "Unloading b, to make room for a.",
    ]


def test_models_that_fit_together_answer_at_once(server):
    endless = {"prompt": "Hi", "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=endless):
        server.wait_for_load(busy=1)
        assert answered_by(server, "b") == "b"
        server.wait_for_load(busy=1, slots=2)


def test_a_model_is_unloaded_after_its_time_unused(server):
    now = [0.0]
    server.pool._clock = lambda: now[0]
    answered_by(server, "b")
    server.ollama.generate("c", keep_alive="1h")
    now[0] = 599
    with server.paused():
        assert loaded(server) == ["a", "b", "c"]
    for now[0], left in ((601, ["a", "c"]), (10**9, ["a"])):
        wait_until(lambda left=left: loaded(server) == left)
    assert server.ollama.chat("a", keep_alive=0).done_reason == "unload"
    wait_until(lambda: loaded(server) == [])
    assert answered_by(server, "") == "a"


def test_the_flag_sets_the_time_for_every_model(tiny):
    with Server(tiny, "--unload-after", 0, "--threads", 1) as server:
        for _ in range(2):
            server.wait_for_load(slots=0)
            assert answered_by(server, "") == "tiny"


def test_a_model_that_cannot_be_loaded_fails_only_its_request(server, files):
    files[1].write_bytes(files[1].read_bytes()[:100])
    response = server.http.post("/v1/completions", json=SHORT | {"model": "b"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "model_not_loadable")
    assert "b cannot be loaded" in server.seen.notices[-1]
    assert [answered_by(server, name) for name in "ca"] == ["c", "a"]


def test_looking_at_a_model_does_not_load_it(server):
    assert server.http.get("/props?model=b").json()["default_generation_settings"]["n_ctx"] == 512
    assert server.openai.models.retrieve("c").context_length == 256
    assert server.ollama.show("b").capabilities == ["completion", "tools"]
    assert loaded(server) == ["a"]
