"""The first release's interface and stored files, which must keep working.

That release wrote the samples beside this file, except for models.toml, which follows its manual.
In them, $folder stands for the folder of the models, and ${tiny} and its like for a fingerprint.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from string import Template

import pytest

from localspec.chat.library import chat_path
from localspec.messages.saved_chat import read_chat
from localspec.models import generated
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.header import read_header
from localspec.models.library.installed import installed_models
from localspec.plan.planner import Planner
from localspec.runtime.library import kernels
from localspec.sampling import Sampling
from localspec.store import calibration
from testkit.clients.commands import posix_only, run, run_json
from testkit.clients.interface import observe
from testkit.models import heads
from testkit.models.tiny import write_tiny_model
from testkit.models.variants import Eagle
from testkit.pairs import load_pair

SAMPLES = Path(__file__).with_name("7395e8a")


@pytest.fixture
def models(tmp_path):
    return {
        "tiny": write_tiny_model(tmp_path / "tiny.gguf"),
        "draft": write_tiny_model(tmp_path / "draft.gguf", metadata={"context_length": 900}),
        "llama": generated.target("llama", context=0.2).write(tmp_path / "llama.gguf"),
        "hybrid": generated.target("qwen35moe", mtp_layers=1).write(tmp_path / "hybrid.gguf"),
    }


@pytest.fixture
def stored(models, home, tmp_path):
    """Fill the home folder with the samples, and return the calibration by subject."""
    head, measured = Eagle().as_gguf().write(tmp_path / "head.gguf"), {}
    names = {name: read_header(path).fingerprint for name, path in {**models, "head": head}.items()}
    for sample in (path for path in (SAMPLES / "home").rglob("*") if path.is_file()):
        text = Template(sample.read_text("utf-8")).substitute(names, folder=tmp_path.as_posix())
        path = home / sample.relative_to(SAMPLES / "home")
        if path.parent.name == "calibration":
            subject = (document := json.loads(text))["subject"]
            measured[subject], path = document["measured"], path.with_stem(digest(subject, 20))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return measured


def digest(text, length):
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def test_no_flag_json_field_route_or_python_name_is_lost(models, hub, tmp_path):
    promised = (SAMPLES / "interface.txt").read_text("utf-8").splitlines()
    present = observe(tmp_path, models["tiny"], models["llama"], hub)
    # A model may now advise on sampling, so these defaults are those of one that does not.
    for name, value in vars(Sampling()).items():
        flag = f"--{name.replace('_', '-')} {'N' if isinstance(value, int) else 'X'}"
        flags = {f"flag {command} {flag}" for command in ("chat", "serve")}.intersection(present)
        present += [f"{each}: default: {value}" for each in flags]
        present += [f"python stream({name}={value})"] * (f"python stream({name}=None)" in present)
    lost = set(each_choice(promised)) - set(each_choice(present))
    assert len(promised) > 500 and sorted(lost) == []


def each_choice(facts):
    """A flag may gain choices."""
    for fact in facts:
        found = re.fullmatch(r"(flag .*)<(.*)>(.*)", fact)
        yield from (found[1] + it + found[3] for it in found[2].split("|")) if found else [fact]


@posix_only
def test_its_calibration_is_found_and_read_whole(models, stored, home, monkeypatch):
    kernels.in_use()
    monkeypatch.setattr(kernels, "in_use", lambda: kernels.Kernels(kernels.STOCK, "It had none."))
    monkeypatch.setattr("platform.node", lambda: "sample")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("localspec.llm.calibration.refresh_costs", lambda *_: None)
    saved = {}
    monkeypatch.setattr(calibration, "save", saved.__setitem__)
    hybrid = {"parallel": 2, "kv_type": "q8_0", "cpu_experts": 1}
    for target, drafts, flags in (
        ("tiny", [models["draft"], "lookup"], {}),
        ("hybrid", ["mtp"], hybrid),
    ):
        with load_pair(models[target], *drafts, threads=1, **flags) as pair:
            assert pair.calibration.profiling_seconds == 0
            assert Planner().speeds(pair.plan)[1].measured
    assert len(stored) == 7
    assert json.loads(json.dumps({subject: saved[subject] for subject in stored})) == stored


def test_its_chats_and_its_last_pair_open(stored, tmp_path):
    conversation = read_chat(chat_path("harbour")).conversation
    assert (conversation.system, len(conversation.turns)) == ("Be brief.", 1)
    assert conversation.turns[0].question == "Where is the café?" and conversation.turns[0].answer
    reply = run("chat", "-p", "Hi", "--max-tokens", 20, "--draft-tokens", 2)
    assert reply.returncode == 0 and "Loading tiny" in reply.stderr
    assert "Loading draft" in reply.stderr


def test_its_library_catalog_and_trained_head_are_known(models, stored, hub, tmp_path):
    (record,) = installed_models()
    record.shards[0].parent.mkdir(parents=True)
    record.shards[0].write_bytes(models["tiny"].read_bytes())
    assert run_json("chat", "maker/tiny", "--draft", "none", "-p", "Hi", "--max-tokens", 3)["text"]
    assert hub.requests == 0
    listed = run_json("list")
    assert [(each["name"], each["complete"]) for each in listed["models"]] == [
        ("maker/tiny:Q4_K_M", True)
    ]
    catalog = load_catalog()
    assert (catalog.starter, catalog.entry("qwen3-8b").quant) == ("mine", "Q6_K")
    assert catalog.entry("mine").heads[0].reference == "maker/tiny:dflash-tiny.gguf"
    assert Path(run_json("fit", models["llama"])["plans"][0]["draft"]) == tmp_path / "head.gguf"


def test_a_head_that_it_converted_is_reused_and_can_be_removed(models, home, tmp_path):
    folder = Eagle().write(tmp_path / "checkpoint", "speculators")
    files = [folder / "config.json", folder / "model.safetensors"]
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = f"{digest(ascii(os.path.realpath(folder)), 12)}-{digest(ascii(state), 12)}.gguf"
    (home / "heads").mkdir(parents=True)
    heads.convert(folder, path := home / "heads" / name)
    pulled = run("pull", models["llama"], "--draft", folder)
    assert str(path) in pulled.stdout and "Converting" not in pulled.stderr
    assert [(head["name"], head["source"]) for head in run_json("list")["heads"]] == [
        (str(path), None)
    ]
    assert run_json("rm", folder)["removed"] == [str(path)]
