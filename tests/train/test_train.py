"""`localspec train`, on a generated target."""

import os
import subprocess
import sys

import numpy as np
import pytest

from localspec.models import generated
from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.header import read_header
from localspec.models.library.own_heads import TrainedHead, register
from testkit.clients.commands import error_of, interrupted, run, run_json
from testkit.models.variants import Eagle

# The disk ends the writing and the epochs end the training, however slow the machine is.
SMALL = ["--max-tokens", 48, "--disk", 0.008, "--threads", 1]


@pytest.fixture
def head(tmp_path):
    return tmp_path / "my [head].gguf"


def train(target, prompts, head, *flags):
    return ["train", target, "--data", prompts, "--out", head, *SMALL, *flags]


def auto_draft(target):
    return run_json("fit", target)["plans"][0]["draft"]


def test_twenty_prompts_give_a_head_that_every_command_knows(target, prompts, head, home):
    result = run_json(*train(target, prompts, head))
    assert (result["kind"], result["held_out_replies"]) == ("EAGLE 3.1", 4)
    assert result["replies"] > 3 * 16
    assert result["acceptance_by_depth"][0] > max(0.3, result["lookup_acceptance"])
    methods = {each["method"]: each for each in result["results"]}
    assert list(methods) == ["none", "lookup", "head + lookup"]
    assert result["pays"] == (result["outcome"] == "pays") and "--minutes" not in result["verdict"]
    assert result["prompts_used"] == result["prompts"] == 16
    (listed,) = run_json("list")["heads"]
    assert (listed["target"], listed["outcome"]) == (str(target), result["outcome"])
    assert (listed["speedup"], listed["date"][:2]) == (result["speedup"], "20")
    shown = run("list", env=os.environ | {"COLUMNS": "400"}).stdout
    assert f"{target} on {listed['date']}: {result['speedup']:.2f}× (" in shown
    assert not list((home / "training").iterdir())

    chat = ["chat", target, "-p", "Hello", "--temperature", 0, "--max-tokens", 40]
    plain = run_json(*chat, "--draft", "none")
    drafted = run_json(*chat, "--draft", head, "--draft-tokens", 1)
    assert drafted["tokens"] == plain["tokens"] and drafted["accepted"] > 0.3 * drafted["drafted"]
    assert "Loading my [head]" in run(*chat).stderr
    assert "EAGLE 3.1 head, trained here" in run("drafts", target).stdout
    assert auto_draft(target) == str(head)

    again = train(target, prompts, head)
    assert "would replace the head" in error_of(*again)
    assert "would replace the head that --from names" in error_of(*again, "--from", head)


def test_ctrl_c_exports_the_best_head_and_the_same_command_resumes(target, prompts, head, home):
    command = train(target, prompts, head, "--eagle", 3)
    terminal = interrupted(*command, "--disk", 1, once="Writing replies", columns=100)
    assert "The same command resumes" in terminal.text and not head.exists()
    terminal = interrupted(*command, once=r"loss \d.* by depth \d+%, \d+%", columns=100)
    assert "an EAGLE-3 head" in terminal.raw  # On the screen, a long path may fold it.
    assert "The run was interrupted" in terminal.text
    (rows,) = home.glob("training/*/rows")
    early, stored = read_header(head).fingerprint, rows.read_bytes()
    assert len(stored) <= 8e6
    assert not any(
        path.stat().st_mode & 0o077
        for path in (head, home / "training", *home.glob("training/**/*"))
        if path.is_file() or path.name == "training"
    )
    assert auto_draft(target) == str(head)

    result = run(*command, "--keep")
    assert result.returncode == 0 and "Resuming" in result.stderr
    assert "Writing replies" not in result.stderr and rows.read_bytes() == stored
    assert read_header(head).fingerprint != early
    assert "head + lookup" in result.stdout and "a bigram table" in result.stdout


def test_a_checkpoint_is_tuned_on_a_folder_and_tried_beside_the_head_in_use(
    project, tmp_path, head
):
    target = generated.target("qwen35", mtp_layers=1, context=0.2).write(tmp_path / "hybrid.gguf")
    start = Eagle(scored=200, norm_before_residual=True).write(tmp_path / "start", "speculators")
    result = run_json(*train(target, project, head, "--from", start, "--disk", 0.003))
    assert (result["kind"], result["vocabulary"]) == ("EAGLE-3", 200)
    assert result["tokens"] > 48 * result["replies"]  # The passages count too.
    assert read_header(head).value("norm_before_residual") is True
    assert {each["method"] for each in result["results"]} >= {"head + lookup", "mtp + lookup"}


def test_minutes_end_a_run_that_has_far_more_to_do(target, prompts, head):
    flags = "--max-tokens", 2000, "--disk", 20, "--minutes", 0.25
    result = run_json(*train(target, prompts, head, *flags))
    assert result["steps"] and result["replies"] < 16 * 64 and result["seconds"] < 60


def test_auto_prefers_a_trained_head_only_if_it_led_and_is_still_there(tmp_path, head):
    target = generated.target("qwen35", mtp_layers=1).write(tmp_path / "hybrid.gguf")
    other = generated.target("qwen35", mtp_layers=1, seed=1).write(tmp_path / "other.gguf")
    Eagle().as_gguf().write(head)
    known = str(head), read_header(head).fingerprint, str(target), read_header(target).fingerprint
    register(TrainedHead(*known, leads=False))
    assert auto_draft(target) == "mtp"
    register(TrainedHead(*known, leads=True))
    assert auto_draft(target.rename(tmp_path / "moved.gguf")) == str(head)
    assert auto_draft(other) == "mtp"
    Eagle(scored=100).as_gguf().write(head)
    assert auto_draft(tmp_path / "moved.gguf") == "mtp"
    head.unlink()
    assert auto_draft(tmp_path / "moved.gguf") == "mtp"


def test_the_ranking_of_fit_takes_a_head_for_the_one_quant_that_it_was_trained_on(head):
    def best_for_the_135m():
        plans = run_json("fit", "--ram", 16)["plans"]
        return next((p["quant"], p["draft"]) for p in plans if "smollm2-135m" in p["target"])

    quant, draft = best_for_the_135m()
    tables = {"token_embd": np.zeros((49152, 32), np.float16)}
    words = [*TOKENS, *(f"word{number}" for number in range(len(TOKENS), 49152))]
    wide = {"target_hidden_size": 576}
    Eagle(width=32, scored=100).as_gguf().changed(wide, tables, tokens=words).write(head)
    known = str(head), read_header(head).fingerprint
    register(TrainedHead(*known, "smollm2-360m:Q4_0", "", leads=True))
    assert best_for_the_135m() == (quant, draft)
    register(TrainedHead(*known, f"smollm2-135m:{quant}", "", leads=True))
    assert best_for_the_135m() == (quant, str(head))


def test_mistakes_are_named_before_any_work(target, prompts, head, tmp_path, home):
    (few := tmp_path / "few.txt").write_text("One\nTwo\n")
    untapped = generated.target("qwen2").write(tmp_path / "qwen2.gguf")
    dflash = generated.dflash().write(tmp_path / "dflash.gguf")
    whole = target.read_bytes()
    for command, message in (
        (train("no/such-model", few, head), "holds 2 different prompts"),
        (train(target, tmp_path / "missing", head), "Cannot read"),
        (train(target, prompts, target), "exists, and is not an EAGLE head"),
        (train(target, prompts, prompts), "does not end in .gguf"),
        (train(target, prompts, tmp_path / "no" / "h.gguf"), "Cannot write the head"),
        (train(untapped, prompts, head), "no taps for the hidden states of qwen2"),
        (train(target, prompts, head, "--from", dflash), "of another kind (DFlash)"),
        (train(target, prompts, head, "--system", "x" * 300, "--ctx", 256), "Raise --ctx"),
    ):
        assert message in error_of(*command)
    assert target.read_bytes() == whole and not head.exists()
    assert not list((home / "training").iterdir())
    for flags in (["--minutes", 0], ["--minutes", "nan"], ["--from", dflash, "--eagle", 3]):
        assert run(*train(target, prompts, head, *flags)).returncode == 2


def test_a_dry_run_says_what_a_run_then_does_and_stores_nothing(target, prompts, head, home):
    command = train(target, prompts, head, "--disk", 0.004)
    said, found = run(*command, "--dry-run").stdout, run_json(*command, "--dry-run")
    assert "prompts.txt (lines of text): 20 prompts" in said and "allows all 16" in said
    assert not head.exists() and not (home / "training").exists()
    assert sum(each["held_out"] for each in found["examples"]) == 4
    assert run_json(*command, "--keep")["prompts_used"] == found["prompts_used"] == 16
    (rows,) = home.glob("training/*/rows")
    assert found["feature_bytes"] == pytest.approx(rows.stat().st_size, rel=0.05)
    taken = sum(path.stat().st_size for path in (head, *home.glob("training/**/*")))
    assert taken < found["disk_bytes"] < 1.3 * taken


def test_a_dry_run_downloads_nothing_and_takes_several_inputs(hub, prompts, head, tmp_path):
    (tmp_path / "a.csv").write_text("Nr;Frage\n1;Warum?\n2;Question 1?\n")
    flags = "--data", "-", "--data", tmp_path / "a.csv", "--column", "frage", "--dry-run"
    found = run_json("train", "qwen3-8b", "--out", head, *flags, stdin=prompts.read_bytes())
    counts = [(it["prompts"], it["skipped"]) for it in found["read"]["files"]]
    assert counts == [(20, {}), (1, {"a repeat": 1})]
    assert found["prompts_used"] is None and 1e9 < found["feature_bytes"] < 20e9
    assert hub.requests == 0


def test_without_pytorch_only_training_stops_and_says_how_to_install_it(target, prompts, head):
    def without_torch(*arguments):
        program = "import sys; sys.modules['torch'] = None; import localspec.__main__"
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, input="")

    result = without_torch(*train(target, prompts, head))
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "localspec[train]" in result.stderr and "pip install" in result.stderr
    assert without_torch("chat", target, "-p", "Hello", "--max-tokens", 4).returncode == 0
