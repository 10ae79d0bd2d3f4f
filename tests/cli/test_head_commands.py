"""Heads through the commands. These targets ignore their context, so their MTP head is right."""

import json
import os
import re

import msgspec
import pytest
import tomlkit

from localspec.models import generated
from localspec.models.gguf.header import read_header
from localspec.models.gguf.local import open_model
from localspec.models.library.own_heads import TrainedHead, register
from testkit.clients.commands import Terminal, error_of, run, run_json
from testkit.models.variants import Eagle, split_off_mtp
from testkit.surroundings.other_programs import empty_user_folder

MODEL = generated.target("qwen35", mtp_layers=1, context=0)
ASK = ("-p", "Hi", "--max-tokens", 40, "--seed", 1)


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch, hub):
    empty_user_folder(tmp_path / "user", monkeypatch)
    (tmp_path / "models").mkdir()


@pytest.fixture
def target(tmp_path):
    return MODEL.write(tmp_path / "models" / "target.gguf")


def test_the_inner_head_is_found_listed_counted_and_compared(target, tmp_path):
    block = generated.dflash(2).write(target.with_name("block.gguf"))
    listed = run_json("drafts", target)["drafters"]
    assert [(each["draft"], each["head"], each["works"]) for each in listed] == [
        (str(block), "DFlash2", True),
        ("mtp", "MTP", True),
        ("lookup", None, True),
    ]
    headed, alone = run_json("fit", target, "--vram", 8)["plans"]
    assert (headed["draft"], headed["dry_run"], headed["snapshots"]) == ("mtp", True, 7)
    assert headed["bytes"]["draft"] > alone["bytes"]["draft"] + 2**20  # Its cache alone is that.

    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"turns": ["Hi", "More"]}))
    flags = ("--prompts", prompts, "--repeat", 1, "--max-tokens", 30, "--draft-tokens", 3)
    results = {each["method"]: each for each in run_json("bench", target, *flags)["results"]}
    assert list(results) == ["none", "lookup", "mtp", "block", "auto"]
    assert results["mtp"]["acceptance_rate"] > 0.9 > results["block"]["acceptance_rate"]
    assert all(each["identical"] == results["none"]["identical"] for each in results.values())


def test_the_meter_names_the_head_and_a_chat_can_switch(target):
    with Terminal("chat", target, "--draft-tokens", 3, "--max-tokens", 30, "--tint") as terminal:
        terminal.wait_for("Drafting with mtp and lookup")
        assert "Drafting is off" in terminal.enter("/draft off")
        assert "with mtp, 2 tokens" in terminal.enter("/draft mtp 2")
        before = len(terminal.raw)
        terminal.enter("Hi")
        assert re.search("╰.*mtp.*╯", terminal.raw[before:])
        assert "  mtp " in terminal.enter("/stats")


def test_a_chat_that_began_without_the_inner_head_says_how_to_get_it(target):
    with Terminal("chat", target, "--draft", "none") as terminal:
        assert "loaded without its MTP head" in terminal.enter("/draft mtp")


def test_a_repositorys_sidecar_is_fetched_with_its_model_and_works_offline(hub, tmp_path):
    bare, sidecar = (each.write(tmp_path / "file").read_bytes() for each in split_off_mtp(MODEL))
    hub.repos["maker/m"] = {"m-F32.gguf": bare, "mtp-m-Q4_0.gguf": b"", "mtp-m-Q8_0.gguf": sidecar}
    plan = run_json("fit", "maker/m", "--vram", 8)["plans"][0]
    assert (plan["draft"], hub.downloads) == ("maker/m:mtp-m-Q8_0.gguf", [])
    pulled = [each["name"] for each in run_json("pull", "maker/m")["models"]]
    assert pulled == ["maker/m:F32", "maker/m:mtp-m-Q8_0.gguf"]
    here = run_json("fit", "maker/m", "--vram", 8)["plans"][0]["bytes"]
    # Without sparse files, the first plan came from formulas.
    assert here == pytest.approx(plan["bytes"], rel=0.001 if os.name == "nt" else 0)

    requests = hub.requests
    reply = run_json("chat", "maker/m", "--draft", "mtp", "--draft-tokens", 3, *ASK)
    assert reply["accepted"] > 25 and hub.requests == requests
    assert reply["tokens"] == run_json("chat", "maker/m", "--draft", "none", *ASK)["tokens"]


def test_a_checkpoint_on_the_hub_is_converted_on_first_use(hub, target, home):
    hub.repos["maker/eagle"] = Eagle(scored=100, fc_norm=True).files("speculators", "BF16")
    flags = (target, "--draft", "maker/eagle")
    assert run_json("fit", *flags, "--vram", 8)["plans"][0]["draft"] == "maker/eagle:Q8_0"
    assert not list(home.rglob("*.gguf"))
    assert run_json("chat", *flags, "--draft-tokens", 2, *ASK)["drafted"] > 0

    requests = hub.requests
    assert run_json("chat", *flags, "--draft-tokens", 2, *ASK)["drafted"] > 0
    assert hub.requests == requests
    assert "--draft maker/eagle:Q8_0 (EAGLE 3.1 head" in run("drafts", target).stdout
    assert run_json("rm", "maker/eagle")["removed"] == ["maker/eagle:Q8_0"]
    assert not list(home.rglob("*.gguf"))


def test_a_head_for_another_model_is_refused_before_its_download(hub, target, tmp_path):
    wide = generated.dflash().changed({"embedding_length": 128}).write(tmp_path / "wide")
    hub.repos["maker/block"] = {"dflash-m-Q8_0.gguf": wide.read_bytes()}
    foreign = Eagle()
    foreign.layer["vocab_size"] = 32000
    hub.repos["maker/eagle"] = foreign.files()
    assert "128 wide" in error_of("chat", target, "--draft", "maker/block", *ASK)
    assert "32,000 tokens" in error_of("chat", target, "--draft", "maker/eagle", *ASK)
    assert "is a DFlash draft head" in error_of("chat", "maker/block", *ASK)
    assert hub.downloads == []


def test_a_head_that_llama_cpp_refuses_leaves_a_notice_and_the_reply(tmp_path):
    bare, sidecar = split_off_mtp(MODEL)
    sidecar.changed(weights={"blk.4.ffn_up": None}).write(tmp_path / "models" / "mtp-m.gguf")
    target = bare.write(tmp_path / "models" / "m.gguf")
    named = run("chat", target, "--draft", "mtp", *ASK)
    assert named.returncode == 0 and "without the draft mtp-m. llama.cpp cannot" in named.stderr
    assert len(run_json("chat", target, *ASK)["tokens"]) == 40


def test_a_head_from_a_folder_is_listed_and_removed_but_the_folder_stays(target, tmp_path, home):
    folder = Eagle().write(tmp_path / "checkpoint", "speculators")
    for by_folder in (True, False):
        run_json("pull", target, "--draft", folder)
        (head,) = run_json("list")["heads"]
        assert (head["origin"], head["source"]) == ("converted", str(folder))
        assert "a head, converted from" in run("list", env=os.environ | {"COLUMNS": "400"}).stdout
        removed = run_json("rm", folder if by_folder else head["name"])
        assert removed == {"removed": [head["name"]], "freed_bytes": head["bytes"]}
        assert not list((home / "heads").iterdir()) and (folder / "config.json").exists()


def test_a_trained_head_is_listed_and_removed_unless_its_file_was_replaced(target, tmp_path):
    head = Eagle().as_gguf().write(tmp_path / "head.gguf")
    record = TrainedHead(str(head), read_header(head).fingerprint, str(target), "its fingerprint")
    register(record)
    (listed,) = run_json("list")["heads"]
    assert (listed["name"], listed["origin"]) == (str(head), "trained")
    assert run_json("rm", head)["removed"] == [str(head)] and not head.exists()

    register(record)
    head.write_bytes(target.read_bytes())
    assert run_json("list")["heads"] == []
    assert "removes only what it fetched or made" in error_of("rm", head) and head.exists()


def test_the_ranking_shows_the_speed_that_was_measured_with_a_catalog_head(hub, home, tmp_path):
    bare, sidecar = split_off_mtp(MODEL)
    files = {"m-Q8_0.gguf": bare, "mtp-m-Q8_0.gguf": sidecar}
    hub.repos["maker/m"] = {n: each.write(tmp_path / n).read_bytes() for n, each in files.items()}
    shape = msgspec.to_builtins(open_model(tmp_path / "m-Q8_0.gguf").shape)
    entry = {"sources": [{"repo": "maker/m", "gib": {"Q8_0": 0.01}}], "shape": shape}
    entry["heads"] = [{"kind": "mtp", "repo": "maker/m", "file": "mtp-m-Q8_0.gguf"}]
    home.mkdir()
    (home / "models.toml").write_text(tomlkit.dumps({"models": {"mine": entry}}))
    rate = run_json("chat", "mine", *ASK)["tokens_per_second"]

    # The ranking takes the head only if it is faster, so the stored rate is made unbeatable.
    (stored,) = (p for p in (home / "calibration").iterdir() if "replies on" in p.read_text())
    stored.write_text(stored.read_text().replace(repr(rate), "1e8"))
    (plan,) = (each for each in run_json("fit")["plans"] if each["target"] == "mine")
    assert plan["draft"] == "maker/m:mtp-m-Q8_0.gguf"
    assert plan["speculative"] == {"low": 1e8, "high": 1e8, "measured": True}
