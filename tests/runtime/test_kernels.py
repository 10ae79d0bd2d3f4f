"""Which kernels a process gets, and that it runs on the stock ones whenever ours cannot."""

import json
import os
import shutil
import subprocess
import sys

import llama_cpp
import pytest

from localspec.runtime.library import installation, kernels
from localspec.runtime.library.native import VERSION
from scripts import build_kernels, ggml_headers
from testkit.clients.commands import error_of, linux_only, run, run_json

# This runs localspec on another folder of libraries.
WITH_FOLDER = """
import sys, pathlib
from localspec.cli.app import main
from localspec.runtime.library import kernels
kernels._FOLDER = pathlib.Path(sys.argv.pop(1))
main()
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(build_kernels.IN_PLACE, tmp_path / "lib")


def change_record(folder, **fields):
    path = folder / "build.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_runs_on_stock(folder, tiny, reason, *, has_fix=True):
    def result(*arguments):
        command = [sys.executable, "-c", WITH_FOLDER, folder, *arguments, "--json"]
        return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))

    found = result("doctor")
    assert (found["kernels"], bool(found["problems"])) == ("stock", has_fix)
    assert reason in found["kernels_reason"]
    assert len(result("chat", tiny, "-p", "Hi", "--max-tokens", "3")["tokens"]) == 3


def test_the_fastest_are_on_by_default_and_doctor_says_so():
    name = kernels.in_use().name
    assert name in ("avx512", "avxvnni", "avx2", "neon")
    assert kernels.in_use().fingerprint == build_kernels.fingerprint(), "Rebuild them with run.py."
    assert f"localspec's, for {name}." in run("doctor").stdout


def test_the_headers_are_those_of_the_pinned_bindings():
    assert installation.VERSION == VERSION


def test_the_variable_chooses_and_the_reference_gives_the_same_reply(tiny, monkeypatch):
    command = "chat", tiny, "-p", "Hi", "--max-tokens", 20, "--temperature", 0
    expected = run_json(*command)["tokens"]
    monkeypatch.setenv(kernels.VARIABLE, " Reference")
    assert run_json("doctor")["kernels"] == "reference"
    assert run_json(*command)["tokens"] == expected
    monkeypatch.setenv(kernels.VARIABLE, "fast")
    assert "LOCALSPEC_KERNELS is fast. Choose from" in error_of(*command)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"llama_cpp_python": "0.3.1"}, "inside llama-cpp-python==0.3.1"),
        ({"instruction_sets": ["reference"]}, "neither AVX2 nor NEON"),
    ],
)
def test_other_bindings_or_an_unknown_processor_get_the_stock_ones(folder, tiny, fields, reason):
    change_record(folder, **fields)
    assert_runs_on_stock(folder, tiny, reason, has_fix="llama_cpp_python" in fields)


def test_another_commit_of_llama_cpp_gets_the_stock_ones(folder, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(llama_cpp.llama_cpp._base_path))
    change_record(folder, llama_commit="0123abc")
    assert_runs_on_stock(folder, tiny, "and this is llama.cpp ")


def test_a_damaged_library_gets_the_stock_ones(folder, tiny):
    for library in folder.glob(f"*{installation.LIBRARY_SUFFIX}"):
        library.write_bytes(b"not a library")
    assert_runs_on_stock(folder, tiny, "do not load")


@linux_only
def test_headers_that_differ_from_the_loaded_ggml_are_found_out(folder, tiny, monkeypatch):
    headers = shutil.copytree(ggml_headers.headers(), folder.parent / "headers")
    text = (headers / "ggml.h").read_text()
    (headers / "ggml.h").write_text(text.replace("char padding[8];", "char padding[40];"))
    monkeypatch.setattr(ggml_headers, "headers", lambda: headers)
    monkeypatch.setattr(build_kernels, "FLAGS", [*build_kernels.FLAGS, "-O1"])
    monkeypatch.setattr(build_kernels, "_BY_MACHINE", {})
    assert build_kernels.build(folder) == ["reference"]
    monkeypatch.setenv(kernels.VARIABLE, "reference")
    assert_runs_on_stock(folder, tiny, "differs in ggml_tensor")


def test_a_source_archive_with_another_checksum_is_not_used(folder, tiny, tmp_path, monkeypatch):
    (tmp_path / "other.tar.gz").write_bytes(os.urandom(100))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LOCALSPEC_LLAMA_SOURCE", str(tmp_path / "other.tar.gz"))
    assert build_kernels.build(folder) == []
    assert_runs_on_stock(folder, tiny, "does not have the checksum")


def test_step_costs_are_stored_for_each_kind_of_kernels(tiny, monkeypatch):
    def calibrates(name):
        monkeypatch.setenv(kernels.VARIABLE, name)
        command = "chat", tiny, "-p", "Hi", "--max-tokens", 2, "--draft", "lookup"
        return run_json(*command)["calibration_seconds"] > 0

    assert list(map(calibrates, ["stock", "auto", "stock", "auto"])) == [True, True, False, False]
