"""A model on two RPC workers, which llama.cpp and the planner treat as GPUs."""

import socket

import pytest

from testkit import generated
from testkit.commands import Terminal, error_of, posix_only, run, run_json
from testkit.devices import layer_devices, worker
from testkit.heads import mtp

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
    places = layer_devices([result.stderr])
    assert places == [f"RPC{int(n >= 4 * (split == '3,1'))}" for n in range(6)]
    assert result.stdout == run("chat", path, *SEEDED).stdout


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
            terminal.wait_for_prompt()
            terminal.child.send("Hi\r")
            terminal.wait_for("tok/s")
            second.kill()
            terminal.wait_for("error: ")
            echoes = terminal.child.getecho()
            assert terminal.exit_status() == 1
    assert terminal.text.count("error: ") == 1 and echoes and not terminal.screen.cursor.hidden
    assert (
        f"error: The RPC worker at {second.address} has stopped" in terminal.text.splitlines()[-1]
    )


def test_an_address_without_a_worker_is_explained(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"No RPC worker answers at {address}." in error_of("fit", tiny, "--rpc", address)
        closed.listen()  # A worker that has a client accepts no other, and says nothing.
        assert "one client at a time" in error_of("fit", tiny, "--rpc", address)
        assert "Choose another --port" in error_of("worker", "--port", address.partition(":")[2])
