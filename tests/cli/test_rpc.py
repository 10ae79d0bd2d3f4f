"""A model on two RPC workers, which llama.cpp and the planner treat as GPUs."""

import socket
import struct
from contextlib import suppress

import psutil
import pytest

from localspec.models import generated
from localspec.runtime.library.rpc_link import KEY_VARIABLE
from testkit.clients.commands import Terminal, error_of, posix_only, run, run_json
from testkit.models.heads import mtp
from testkit.models.subsets import mtp_with_a_large_vocabulary
from testkit.surroundings.devices import layer_devices, worker

pytestmark = posix_only
SEEDED = ("-p", "Hi", "--seed", 1, "--max-tokens", 40, "--draft-tokens", 3, "--threads", 1)


@pytest.fixture(scope="module")
def workers():
    with worker("--memory", "520MiB") as first, worker("--memory", "520MiB") as second:
        yield "--rpc", first.address, "--rpc", second.address


def test_a_model_that_outgrows_one_worker_speculates_on_two(workers, smollm2):
    path = smollm2("135M", "F16")
    flags = (path, "--ctx", 512, "--draft", smollm2("135M", "Q8_0"))
    assert run("fit", *flags, *workers[:2]).returncode == 3
    (plan, *_) = run_json("fit", *flags, *workers)["plans"]
    assert min(plan["tensor_split"]) > 5 and plan["draft_device"] == "cpu"
    asked = ("-p", "Name the planets.", "--temperature", 0, "--max-tokens", 24, "--threads", 1)
    reply = run_json("chat", *flags, *asked, "--draft-tokens", 3, *workers)
    assert reply["backend"].count("RPC") == 2 and reply["accepted"] > 10
    assert reply["text"] == run_json("chat", path, *asked, "--draft", "none")["text"]


@pytest.mark.parametrize(("split", "layers"), [("3,1", "4 on {}, 1 on {}."), ("0,1", "5 on {1}.")])
def test_a_hybrid_with_its_mtp_head_is_split_as_asked(workers, tmp_path, split, layers):
    path = mtp(tmp_path).target
    result = run("chat", path, *SEEDED, *workers, "--tensor-split", split, "--verbose")
    assert layers.format(*(f"the worker {it}" for it in workers[1::2])) in result.stderr
    # The second has the head's layer too.
    places = ["RPC0"] * 4 + ["RPC1"] * 2 if split == "3,1" else ["RPC1"] * 6
    assert layer_devices([result.stderr]) == places
    assert result.stdout == run("chat", path, *SEEDED).stdout


def test_a_heads_subset_gives_the_same_drafts_on_a_worker(workers, tmp_path):
    asked = ("chat", mtp_with_a_large_vocabulary(tmp_path), *SEEDED, "--ctx", 512, "--draft", "mtp")
    here, there = run_json(*asked), run_json(*asked, *workers[:2])
    assert "RPC" in there["backend"] and here["accepted"] > 0
    assert (there["text"], there["accepted"]) == (here["text"], here["accepted"])


def test_a_draft_goes_on_the_worker_that_is_named(workers, tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    flags = ("--draft", path, "--draft-device", 1, "--tensor-split", "1,0", "--verbose")
    result = run("chat", path, *SEEDED, *workers, *flags)
    places = layer_devices([result.stderr])
    assert (result.returncode, places) == (0, ["RPC0"] * 7 + ["RPC1"] * 7)


def test_a_worker_that_dies_gives_one_error_and_leaves_the_terminal_sound(tmp_path):
    path = generated.target("llama").write(tmp_path / "m.gguf")
    with worker() as first, worker() as second:
        flags = ("--rpc", f"{first.address},{second.address}", "--tensor-split", "1,1")
        with Terminal("chat", path, *flags, "--threads", 1, columns=160) as terminal:
            terminal.type_at_prompt("Hi\r")
            terminal.wait_for("tok/s")
            second.kill()
            terminal.wait_for("error: ")
            echoes = terminal.child.getecho()
            assert terminal.exit_status() == 1
    assert terminal.text.count("error: ") == 1 and echoes and not terminal.screen.cursor.hidden
    last_line = terminal.text.splitlines()[-1]
    assert f"error: The RPC worker at {second.address} has stopped" in last_line


def test_an_address_without_a_worker_is_explained(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"No RPC worker answers at {address}." in error_of("fit", tiny, "--rpc", address)
        closed.listen()  # A worker that has a client accepts no other, and says nothing.
        assert "one client at a time" in error_of("fit", tiny, "--rpc", address)
        assert "Choose another --port" in error_of("worker", "--port", address.partition(":")[2])


def answers_llama_cpp(port):
    """Greet as llama.cpp's own client does."""
    with socket.create_connection(("127.0.0.1", port), 2) as link, suppress(OSError):
        link.sendall(struct.pack("<BQ", 14, 24) + bytes(24))
        return bool(link.recv(1))
    return False


def ports_of(process):
    own = psutil.Process(process.pid).net_connections("tcp4")
    return [each.laddr.port for each in own if each.status == psutil.CONN_LISTEN]


def test_a_worker_admits_only_clients_that_have_its_key(tiny, home, tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with worker(shares_key=False) as keyed:
        key = (home / "worker-key").read_text().strip()
        asked = ("fit", tiny, "--rpc", keyed.address)
        assert key not in keyed.said and (home / "worker-key").stat().st_mode & 0o077 == 0
        assert run(*asked).returncode == 0  # The same user needs no variable.
        assert [answers_llama_cpp(port) for port in ports_of(keyed)] == [False, False]
        monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "another machine"))
        assert f"needs its key. Set {KEY_VARIABLE}" in error_of(*asked)
        monkeypatch.setenv(KEY_VARIABLE, key[::-1])
        assert "has another key" in error_of(*asked)
        monkeypatch.setenv(KEY_VARIABLE, key)
        assert "RPC" in run_json("chat", tiny, *SEEDED, "--rpc", keyed.address)["backend"]
    monkeypatch.setenv(KEY_VARIABLE, "short")
    assert "at least 16 characters" in error_of("worker", "--port", 0)


def test_a_worker_without_a_key_serves_llama_cpp_and_localspec(tiny):
    with worker("--no-key") as opened:
        assert [answers_llama_cpp(port) for port in ports_of(opened)] == [True]
        assert run("fit", tiny, "--rpc", opened.address).returncode == 0
