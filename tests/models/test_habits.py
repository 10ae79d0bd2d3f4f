"""`ls` and `show`, as a user of Ollama expects them, and repositories without GGUF files."""

import json
import os
import re
import time

import pytest

from localspec.models.chatml import CHATML
from testkit.clients.commands import error_of, run, run_json
from testkit.surroundings.other_programs import add_to_ollama, place

pytestmark = pytest.mark.usefixtures("user")

CHECKPOINT = dict.fromkeys(("tokenizer.json", "tokenizer_config.json", "model.safetensors"), b"{}")


def checkpoint(**config):
    return CHECKPOINT | {"config.json": json.dumps({"model_type": "llama"} | config).encode()}


def test_ls_lists_what_runs_with_the_latest_first(tiny, user):
    old = add_to_ollama(user, "tiny:old", model=tiny)
    os.utime(old, (0, time.time() - 15 * 86400))
    place(user / ".cache/llama.cpp/Tiny-new.gguf").write_bytes(tiny.read_bytes())
    place(user / ".cache/llama.cpp/broken.gguf").write_bytes(b"GGUF")
    result = run("ls")
    header, *rows = (re.split("  +", line) for line in result.stdout.splitlines())
    assert header == ["NAME", "ID", "SIZE", "MODIFIED"] and "1 file cannot run" in result.stderr
    assert [(row[0], row[3]) for row in rows] == [
        ("Tiny-new", "just now"),
        ("tiny:old", "2 weeks ago"),
    ]
    (found,) = run_json("ls", "TINY:")["models"]
    assert (found["name"], found["id"], found["bytes"]) == (*rows[1][:2], tiny.stat().st_size)


def test_show_has_ollamas_sections_and_flags(tiny, user):
    system, params = "Be\x1b[2J brief.\n\nTwo.\nThree.", '{"temperature": 0.5, "top_k": 7}'
    blob = add_to_ollama(user, "tiny:1b", model=tiny, system=system, params=params, license="MIT")
    text = run("show", "tiny:1b", "-v").stdout
    titles = ["Model", "Capabilities", "Parameters", "Metadata", "Tensors", "System", "License"]
    assert re.findall(r"^  (\w+)", text, re.MULTILINE) == titles and "\x1b" not in text
    for row in (
        "context length +1024",
        "temperature +0.5",
        r"Two.\n +\.\.\.",
        "token_embd.weight +F32",
    ):
        assert re.search(row, text)
    assert run("show", "tiny:1b", "--template").stdout == CHATML
    assert run("show", "tiny:1b", "--parameters").stdout.split() == [
        "temperature",
        "0.5",
        "top_k",
        "7",
    ]
    assert run("show", "tiny:1b", "--modelfile").stdout == (
        f"FROM {blob}\nPARAMETER temperature 0.5\nPARAMETER top_k 7\n"
        f'SYSTEM """{system}"""\nLICENSE """MIT"""\n'
    )
    assert run_json("show", "tiny:1b")["capabilities"] == ["completion", "tools"]
    assert run("show", "tiny:1b", "--system", "--license").returncode == 2


def test_show_fetches_nothing_and_writes_no_modelfile_that_says_something_else(tiny, user, hub):
    assert "`localspec pull qwen3-8b` fetches it" in error_of("show", "qwen3-8b")
    assert not hub.requests
    add_to_ollama(user, "tiny:1b", model=tiny, system='a"""\nFROM other')
    assert "--system prints it" in error_of("show", "tiny:1b", "--modelfile")


@pytest.mark.parametrize(
    ("repo", "files", "phrases"),
    [
        ("Qwen/Qwen3-8B", checkpoint(model_type="qwen3"), ['is "qwen3"', "catalog has qwen3-8b"]),
        ("a/Big-AWQ", checkpoint(quantization_config={"bits": 4}), ["another program", "Big-GGUF"]),
        ("a/b", checkpoint(rope_scaling={"factor": 8}), ["RoPE scaling", "such as smollm3-3b"]),
        ("a/b", checkpoint() | {"tokenizer.model": b"x"}, ["SentencePiece", "search=b"]),
        ("a/b", CHECKPOINT | {"config.json": b"<html>"}, ["config.json could not be read"]),
        ("a/b", {"adapter_config.json": b"{}"}, ["LoRA adapter"]),
        ("a/b", checkpoint(draft_vocab_size=32000), ["--draft a/b"]),
    ],
)
def test_a_repository_without_gguf_files_gets_advice(hub, repo, files, phrases):
    hub.repos[repo] = files
    message = error_of("fit" if "/Q" in repo else "pull", repo)
    assert [it for it in ["holds no GGUF", *phrases] if it not in message] == []
    assert not hub.downloads


def test_the_entry_that_is_advised_converts_the_repository(smollm2_files, hub, home):
    hub.repos["maker/Tuned-135M"] = smollm2_files
    advice = run("pull", "maker/Tuned-135M").stderr
    entry = advice[advice.index("[models.") :].replace('"NAME"', '"smollm"')
    place(home / "models.toml").write_text(entry.replace("Q4_K_M", "F16"))
    assert run_json("pull", "maker/Tuned-135M")["models"][0]["name"] == "maker/Tuned-135M:F16"
