"""The stored files of each release, which must keep working.

The release wrote the samples in its folder, except for models.toml, which follows its manual. In
them, $folder stands for the folder of the models, ${tiny} and its like for a fingerprint, and the
other names of `placeholders` for a hash that may differ from one machine to the next.
"""

import hashlib
import json
import os
from pathlib import Path
from string import Template

import msgspec
import pytest

from localspec.chat.library import chat_path
from localspec.messages.saved_chat import read_chat, save_chat
from localspec.models.catalog.entries import load_catalog
from localspec.models.gguf.header import read_header
from localspec.models.library.installed import installed_models
from localspec.models.library.own_heads import own_heads
from localspec.plan.planner import Planner
from localspec.runtime.library import kernels
from localspec.store import calibration
from localspec.train.workspace import stored_runs
from testkit.clients.commands import Terminal, posix_only, run, run_json
from testkit.models import heads
from testkit.models.variants import Eagle
from testkit.models.vision import picture, write_projector
from testkit.pairs import load_pair
from testkit.surroundings.other_programs import copy_to, place

FOLDER = Path(__file__).parent
since_383023e = pytest.mark.parametrize("release", ["383023e"])


@pytest.fixture(params=["7395e8a", "383023e"])
def release(request):
    return request.param


@pytest.fixture
def placeholders(models, tmp_path):
    head = Eagle().as_gguf().write(tmp_path / "head.gguf")
    files = models | {"head": head, "projector": write_projector(tmp_path / "projector.gguf")}
    names = {name: read_header(path).fingerprint for name, path in files.items()}
    checkpoint = Eagle().write(tmp_path / "checkpoint", "speculators")
    parts = [checkpoint / "config.json", checkpoint / "model.safetensors"]
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in parts]
    return names | {
        "folder": tmp_path.as_posix(),
        "converted": "-".join(
            digest(ascii(it), 12) for it in (os.path.realpath(checkpoint), state)
        ),
        "image": hashlib.sha256(picture()).hexdigest()[:32],
        "known_path": digest(os.path.realpath(models["tiny"]), 20),
        "model_file": digest(ascii(names["llama"]), 20),
        "run": digest(ascii(((True, None), os.path.realpath(head))), 16),
    }


@pytest.fixture(autouse=True)
def samples(release, placeholders, home):
    """Fill the home folder with the samples."""
    top = FOLDER / release / "home"
    for sample in (path for path in top.rglob("*") if path.is_file()):
        text = Template(sample.read_text("utf-8")).substitute(placeholders)
        path = home / Template(str(sample.relative_to(top))).substitute(placeholders)
        if path.parent.name == "calibration":
            path = path.with_stem(digest(json.loads(text)["subject"], 20))
        place(path).write_text(text, "utf-8", newline="\n")
        if '"images"' in text:
            place(Path(f"{path}.images", f"{placeholders['image']}.png")).write_bytes(picture())


def digest(text, length):
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def document(path):
    return json.loads(path.read_bytes())


def assert_read_whole(record, path):
    fields = json.loads(msgspec.json.encode(record))
    unread = {name for name, value in document(path).items() if fields.get(name) != value}
    assert unread == {"format", "version"}


@posix_only
def test_its_calibration_is_found_and_read_whole(release, models, home, tmp_path, monkeypatch):
    stored = {it["subject"]: it["measured"] for it in map(document, home.glob("calibration/*"))}
    kernels.in_use()
    monkeypatch.setattr(kernels, "in_use", lambda: kernels.Kernels(kernels.STOCK, "It had none."))
    monkeypatch.setattr("platform.node", lambda: "sample")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("localspec.llm.calibration.refresh_costs", lambda *_: None)
    saved, found, load = {}, {}, calibration.load

    def watched(subject, restore):
        found[subject] = load(subject, restore)
        return found[subject]

    monkeypatch.setattr(calibration, "save", saved.__setitem__)
    monkeypatch.setattr(calibration, "load", watched)
    hybrid = {"parallel": 2, "kv_type": "q8_0", "cpu_experts": 1}
    for target, drafts, flags in (
        ("tiny", [models["draft"], "lookup"], {"mmproj": str(tmp_path / "projector.gguf")}),
        ("hybrid", ["mtp"], hybrid),
    ):
        with load_pair(models[target], *drafts, threads=1, **flags) as pair:
            assert pair.calibration.profiling_seconds == 0
            assert Planner().speeds(pair.plan)[1].measured
    assert len(stored) == {"7395e8a": 7, "383023e": 10}[release] and all(map(found.get, stored))
    read = found | saved  # Fixed costs and a projector's success are not written again.
    for subject, before in stored.items():
        now = json.loads(json.dumps(read[subject]))
        if subject.startswith("guesses"):  # No release drafted beyond a branch's first token.
            assert not any(map(any, now.pop("on_branches")))
        assert now == before


def test_its_chats_and_its_last_pair_open(home, tmp_path):
    conversation = read_chat(chat_path("harbour")).conversation
    assert conversation.system == "Be brief." and conversation.turns[0].answer
    assert conversation.turns[0].question == "Where is the café?"
    for path in home.glob("chats/*.json"):
        save_chat(read_chat(path, notice=pytest.fail), copy := tmp_path / path.name)
        assert document(copy) == document(path)
    reply = run("chat", "-p", "Hi", "--max-tokens", 20, "--draft-tokens", 2)
    assert reply.returncode == 0 and "Loading tiny" in reply.stderr
    assert "Loading draft" in reply.stderr


@since_383023e
def test_its_automatic_chat_goes_on_with_its_settings_and_its_history(home, tmp_path):
    before = document(path := chat_path("2027-01-02-095512"))
    flags = "--ctx", 512, "--mmproj", tmp_path / "projector.gguf"
    with Terminal("chat", "--resume", path.stem, *flags) as terminal:
        # Up passes over /exit and two /save. The rest keeps the first turn out of the context.
        shown = terminal.enter("\x1b[A" * 4 + " Soon?" * 20)
    after = document(path)
    *earlier, question, answer = after["messages"]
    assert question["content"].startswith("When does the ferry leave?") and answer["reasoning"]
    assert after | {"messages": earlier} == before and "dropped" not in shown


@since_383023e
def test_its_transcript_is_read_as_a_prompt(release, models):
    messages = document(FOLDER / release / "home/chats/harbour.json")["messages"]
    transcript = FOLDER / release / "harbour.md"
    (read,) = run_json("bench", models["tiny"], "--prompts", transcript, "--dry-run")["prompts"]
    assert read["history"] == [
        {"role": it["role"], "content": it["content"]} for it in messages[:3]
    ]
    assert read["turns"] == [messages[3]["content"]]


def test_its_library_catalog_and_trained_head_are_known(release, models, home, hub, tmp_path):
    (record,), (head,) = installed_models(), own_heads()
    assert_read_whole(record, *home.glob("library/*"))
    assert_read_whole(head.trained, *home.glob("trained/*"))
    copy_to(record.shards[0], models["tiny"])
    assert run_json("chat", "maker/tiny", "--draft", "none", "-p", "Hi", "--max-tokens", 3)["text"]
    assert hub.requests == 0
    listed = run_json("list")
    assert [(each["name"], each["complete"]) for each in listed["models"]] == [
        ("maker/tiny:Q4_K_M", True)
    ]
    catalog = load_catalog()
    assert (catalog.starter, catalog.entry("qwen3-8b").quant) == ("mine", "Q6_K")
    assert catalog.entry("mine").heads[0].reference == "maker/tiny:dflash-tiny.gguf"
    drafters = run_json("drafts", models["llama"])["drafters"]
    assert tmp_path / "head.gguf" in [Path(each["draft"]) for each in drafters if each["works"]]
    # The later head was measured to trail, so `auto` prefers the draft in the library.
    taken = tmp_path / "head.gguf" if release == "7395e8a" else Path("maker/tiny:Q4_K_M")
    assert Path(run_json("fit", models["llama"])["plans"][0]["draft"]) == taken


@since_383023e
def test_its_preset_and_its_known_path_go_by_their_names(home):
    question = "-p", "Hi", "--max-tokens", 40
    preset = run("chat", "reviewer", *question, "--json")
    assert "Loading draft" in preset.stderr and json.loads(preset.stdout)["context"] == 768
    flags = "--system", "You review code.", "--temperature", 0, "--repeat-penalty", 1.5
    by_flags = run_json("chat", "tiny", *question, *flags, "--kv-type", "q8_0")
    assert json.loads(preset.stdout)["tokens"] == by_flags["tokens"]
    assert run_json("fit", "reviewer")["plans"][0]["kv_type"] == "q8_0"
    assert len(list(home.glob("paths/*"))) == 1  # A record under another name would be a second.


def test_a_head_that_it_converted_is_reused_and_can_be_removed(
    release, models, placeholders, home, tmp_path
):
    folder, path = tmp_path / "checkpoint", home / "heads" / f"{placeholders['converted']}.gguf"
    heads.convert(folder, place(path))
    pulled = run("pull", models["llama"], "--draft", folder)
    assert str(path) in pulled.stdout and "Converting" not in pulled.stderr
    _, head = run_json("list")["heads"]  # The trained one comes first.
    source = None if release == "7395e8a" else folder.as_posix()
    assert (head["name"], head["source"]) == (str(path), source)
    assert run_json("rm", folder)["removed"] == [str(path)]


@posix_only
@since_383023e
def test_its_training_run_goes_on(models, home, tmp_path):
    (record,), (path,) = stored_runs().values(), home.glob("training/*/*/run.json")
    assert record.learned == set(document(path)["learned"])
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"Question {n}?\n" for n in range(21)))
    flags = "--out", tmp_path / "head.gguf", "--max-tokens", 128, "--threads", 1, "--dry-run"
    said = " ".join(run("train", models["llama"], "--data", prompts, *flags).stdout.split())
    assert "Resuming, with 69 replies already written." in said
    assert "20 are as they were, 1 new and 0 gone" in said
    assert "An earlier run" not in said  # That would mean that only its features were found.
