"""fit --export."""

import json
import shlex

import pytest

from testkit.clients.commands import error_of, run, run_json
from testkit.models.heads import NORMS_OF_3_1, dflash, eagle, mtp

PAIR = ("qwen3-8b", "--vram", 24, "--draft", "qwen3-0.6b:Q8_0", "--draft", "lookup")


def export(server, *flags):
    """The command's options, and the notes."""
    result = run("fit", *flags, "--export", server)
    assert result.returncode == 0, result.stderr
    (command,) = result.stdout.splitlines()
    words = shlex.split(command)[1:]
    return dict(zip(words[::2], words[1::2], strict=True)), result.stderr


def test_llama_server_gets_the_pair_and_every_setting():
    settings = ("--parallel", 4, "--ctx", 4096, "--kv-type", "q8_0", "--draft-tokens", 5)
    options, notes = export("llama-server", *PAIR, *settings)
    assert options.pop("--spec-draft-hf").endswith("Qwen3-0.6B-GGUF:Q8_0")
    assert options == {
        "--hf-repo": "Qwen/Qwen3-8B-GGUF:Q4_K_M",
        "--parallel": "4",
        "--ctx-size": "16384",
        "--n-gpu-layers": "all",
        "--cache-type-k": "q8_0",
        "--cache-type-v": "q8_0",
        "--spec-type": "draft-simple,ngram-simple",
        "--spec-draft-n-max": "5",
        "--spec-ngram-simple-size-n": "6",
        "--spec-ngram-simple-size-m": "5",
    }
    assert "seeds" in notes and "whether or not it pays" not in notes


def test_vllm_gets_one_method_and_a_note_of_the_other():
    options, notes = export("vllm", *PAIR)
    config = json.loads(options["--speculative-config"])
    assert (options["serve"], options["--max-model-len"]) == ("Qwen/Qwen3-8B-GGUF:Q4_K_M", "32768")
    assert (config["method"], config["num_speculative_tokens"]) == ("draft_model", 3)
    assert "Lookup is left out" in notes and "whether or not it pays" in notes
    exported = run_json("fit", *PAIR, "--export", "vllm")["export"]
    assert exported["command"].startswith("vllm serve") and exported["notes"] == notes.splitlines()


@pytest.mark.parametrize(
    ("make", "options", "kind"),
    [
        (mtp, {}, "draft-mtp"),
        (eagle, {}, "draft-eagle3"),
        (dflash, {"version": 2}, "draft-dflash2"),
        (eagle, {"checkpoint": "specforge", **NORMS_OF_3_1}, None),
    ],
)
def test_a_head_carries_over_where_llama_server_would_run_it_rightly(tmp_path, make, options, kind):
    (folder := tmp_path / "it's here").mkdir()
    case = make(folder, **options)
    flags, notes = export("llama-server", case.target, "--draft", case.draft)
    assert (flags["--model"], flags.get("--spec-type")) == (str(case.target), kind)
    assert flags.get("--model-draft") == (str(case.draft) if kind and make is not mtp else None)
    assert ("EAGLE 3.1" in notes) == (kind is None)


def test_what_only_localspec_can_fetch_must_be_pulled_first():
    assert "localspec pull" in error_of("fit", "smollm2-1.7b:F16", "--export", "llama-server")
    flags, notes = export("llama-server", "qwen3-8b", "--vram", 24)
    assert flags["--spec-type"] == "ngram-simple" and "localspec pull" in notes
    assert run("fit", "--export", "vllm").returncode == 2
