"""After each fault the same command finishes, with the right bytes."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from testkit.clients.commands import PROGRAM, error_of, limited, posix_only, run, run_json

REPO, NAME = "maker/tiny-GGUF", "tiny-Q4_0.gguf"
MIB = 2**20


@pytest.fixture
def served(hub, tiny):
    hub.repos[REPO] = {NAME: tiny.read_bytes() + bytes(12 * MIB)}
    return hub


def assert_a_rerun_finishes(hub, *, keeps_faults=False):
    assert not any(model["complete"] for model in run_json("list")["models"])
    hub.faults = hub.faults if keeps_faults else {}
    (model,) = run_json("pull", REPO)["models"]
    assert Path(model["files"][0]).read_bytes() == hub.repos[REPO][NAME]


@pytest.mark.parametrize(
    ("stage", "statuses"), [("listing", (403, 429, 500)), ("HEAD", (404, 502)), ("GET", (401, 503))]
)
def test_a_refusal_is_named(served, stage, statuses):
    for status in statuses:
        served.faults = {stage: (status, b"\x1b[2J no")}
        message = error_of("pull", REPO)
        assert f"(HTTP {status})" in message or (status == 401 and "hf auth login" in message)
    assert_a_rerun_finishes(served)


def test_something_else_that_answers_is_not_taken_for_the_hub(served):
    for body in (b"<html>Sign in to the guest network", b'{"id": "a", "siblings": [7]}'):
        served.faults = {"listing": (200, body)}
        assert "something that is not the Hub" in error_of("pull", REPO)
    served.faults = {"GET": (200, b"<html>Sign in to the guest network")}
    assert "arrived damaged" in error_of("pull", REPO)
    assert_a_rerun_finishes(served)


def test_a_rate_limit_is_waited_out_with_a_notice(served):
    served.faults, served.heals = {"GET": (429, b"")}, True
    result = run("pull", REPO)
    assert result.returncode == 0 and "limits requests. Trying again in 1 s" in result.stderr


@pytest.mark.parametrize("status", [429, 503])
def test_one_refusal_does_not_leave_a_large_file_to_one_stream(served, status):
    served.repos[REPO][NAME] += bytes(30 * MIB)
    served.faults, served.heals = {"GET": (status, b"")}, True
    assert_a_rerun_finishes(served, keeps_faults=True)
    assert len(served.parts) == 3 and not served.downloads


def test_a_socks_proxy_in_the_environment_is_understood(served, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", served.url.replace("http", "socks5"))
    assert_a_rerun_finishes(served)  # The client makes the proxy's transport even for NO_PROXY.


@pytest.mark.parametrize(("ignores_ranges", "restart"), [(False, 10 * MIB), (True, 0)])
def test_a_dropped_connection_is_resumed_unless_the_mirror_cannot(served, ignores_ranges, restart):
    served.cut_after, served.ignores_ranges = 11 * MIB, ignores_ranges
    assert_a_rerun_finishes(served)
    assert served.downloads == [(NAME, 0), (NAME, restart)]


@posix_only
def test_a_disk_that_fills_up_keeps_what_has_arrived(served):
    assert "free disk space" in error_of("pull", REPO, preexec_fn=limited("FSIZE", 5 * MIB))
    assert_a_rerun_finishes(served)
    assert served.downloads[-1] == (NAME, 5 * MIB)


def test_rm_leaves_other_programs_files_in_the_same_repository(served, tmp_path):
    served.repos[REPO]["twin.bin"] = served.repos[REPO][NAME]  # They share one blob.
    run_json("pull", REPO)
    fetch = f"import huggingface_hub as hub; print(hub.hf_hub_download({REPO!r}, 'twin.bin'))"
    theirs = Path(subprocess.check_output([sys.executable, "-c", fetch], text=True).strip())
    run_json("rm", REPO)
    assert [file.name for file in theirs.parent.iterdir()] == ["twin.bin"]
    assert theirs.read_bytes() == served.repos[REPO][NAME]


@posix_only
def test_a_killed_conversion_takes_its_quantizer_along_and_is_done_again(smollm2_files, hub, home):
    hub.repos["HuggingFaceTB/SmolLM2-135M-Instruct"] = smollm2_files
    with subprocess.Popen([*PROGRAM, "pull", "smollm2-135m:Q4_K_M"]) as pull:
        while not (results := list(home.glob("models/*/result.gguf"))):
            assert pull.poll() is None
            time.sleep(0.005)
        quantizer = psutil.Process(pull.pid).children(recursive=True)[-1]
        quantizer.suspend()
        pull.kill()
    quantizer.resume()
    while quantizer.is_running() and quantizer.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.02)
    abandoned = results[0].stat().st_size
    assert [model["complete"] for model in run_json("list")["models"]] == [False]

    hub.close()
    question = ("-p", "What is the capital of France?", "--temperature", 0, "--draft", "none")
    assert "Paris" in run_json("chat", "smollm2-135m:Q4_K_M", *question)["text"]
    (result,) = (home / "models").iterdir()
    assert abandoned < result.stat().st_size
