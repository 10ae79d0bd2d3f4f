import json
import shutil

import pytest

from localspec.models.generated.tokenizer import TOKENS
from localspec.models.gguf.shape import Cache, Shape
from testkit.clients.commands import run, run_json, symlink
from testkit.models.skeleton import write_skeleton
from testkit.models.tiny import write_tiny_model
from testkit.surroundings.other_programs import empty_user_folder, place

DIGEST = "ab" * 32


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch, hub):
    return empty_user_folder(tmp_path / "user", monkeypatch)


@pytest.fixture
def target(tmp_path):
    shape = Shape(1, 8, 64, 2, len(TOKENS), 1024, (Cache(8, 2, 32),), feed_forward=256)
    return write_skeleton(place(tmp_path / "own/target.gguf"), "llama", shape, random_weights=True)


def drafters(model):
    return {each["name"]: each for each in run_json("drafts", model)["drafters"]}


def test_other_programs_files_are_found_and_left_as_they_are(target, tiny, user, tmp_path):
    homes = {
        "Hugging Face": tmp_path / "hf/hub/models--a--b/snapshots/c/Q4/from-hub.gguf",
        "llama.cpp": user / ".cache/llama.cpp/from-llama.gguf",
        "LM Studio": tmp_path / "elsewhere/maker/repo/from-studio.GGUF",
        "Ollama": user / f".ollama/models/blobs/sha256-{DIGEST}",
        "its folder": target.with_name("beside.gguf"),
    }
    for path in homes.values():
        shutil.copy(tiny, place(path))
    settings = {"downloadsFolder": str(tmp_path / "elsewhere")}
    place(user / ".lmstudio/settings.json").write_text(json.dumps(settings))
    symlink(tmp_path / "elsewhere/loop", tmp_path / "elsewhere")
    manifests = user / ".ollama/models/manifests/registry.ollama.ai/library/tiny"
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{DIGEST}"}
    place(manifests / "1b").write_text(json.dumps({"layers": [layer]}))
    (manifests / "broken").write_text("{")
    before = {path: path.lstat().st_mtime_ns for path in user.rglob("*")}

    found = drafters(target)
    assert all(each["works"] for each in found.values())
    assert {each["origin"]: each["draft"] for each in found.values()} == {
        "built in": "lookup",
        **{origin: str(path) for origin, path in homes.items()},
    }
    assert before == {path: path.lstat().st_mtime_ns for path in user.rglob("*")}
    flags = ("--draft", found["tiny:1b"]["draft"], "--draft-tokens", 2, "--max-tokens", 9)
    assert run_json("chat", target, "-p", "Hi", *flags)["drafted"] > 0


def test_each_candidate_that_does_not_work_has_its_reason(target, tiny):
    def write(name, **options):
        write_tiny_model(target.with_name(f"{name}.gguf"), **options)

    write("foreign", tokens=[*TOKENS[:3], *(f"word{n}" for n in range(300))])
    write("projector", architecture="clip")
    write("head", architecture="eagle3", metadata={"target_hidden_size": 64})
    write("wide head [red]", architecture="eagle3", metadata={"target_hidden_size": 4096})
    shutil.copy(target, target.with_name("twin.gguf"))
    target.with_name("cut.gguf").write_bytes(tiny.read_bytes()[:-100])
    reasons = {
        "projector": "mmproj",
        "head": "names no layers",
        "wide head [red]": "a model 4,096 wide",
        "twin": "too large to pay",
        "cut": "truncated",
    }
    if symlink(target.with_name("dangling.gguf"), "nowhere"):
        reasons["dangling"] = "There is no file"
    found = drafters(target)
    assert set(found) == {"lookup", "foreign", *reasons}
    assert found["foreign"]["works"] and found["foreign"]["other_vocabulary"]
    assert "another vocabulary" in run("drafts", target).stdout
    for name, reason in reasons.items():
        assert not found[name]["works"] and reason in found[name]["reason"], name
    assert "wide head [red]" in run("drafts", target).stdout


def test_sidecars_come_from_the_repositorys_listing(hub, target, tiny):
    hub.repos["maker/m"] = {
        "m-Q8_0.gguf": target.read_bytes(),
        "m-DRAFT-Q8_0.gguf": tiny.read_bytes(),
        "MTP/mtp-m-Q8_0.gguf": b"a head",
        "dflash2-m-Q8_0.gguf": b"another",
        "mmproj-m.gguf": b"a projector",
    }
    found = [(each["draft"], each["kind"], each["works"]) for each in drafters("maker/m").values()]
    assert found == [
        ("maker/m:m-DRAFT-Q8_0.gguf", "model", True),
        ("lookup", "lookup", True),
        ("maker/m:MTP/mtp-m-Q8_0.gguf", "mtp", False),
        ("maker/m:dflash2-m-Q8_0.gguf", "dflash", False),
    ]
    assert hub.downloads == []


def test_the_catalog_answers_without_the_hub(hub):
    hub.close()
    found = drafters("qwen3-8b")
    works = {each["kind"]: each["works"] for each in found.values()}
    assert works == {"lookup": True, "dflash": True, "model": True, "dspark": True}
    assert drafters("devstral-small-2-24b")["qwen3-0.6b:Q8_0"]["other_vocabulary"]
    found = [(each["kind"], each["works"]) for each in drafters("qwen3.6-27b").values()]
    assert sorted(found) == [(it, True) for it in ("dflash", "lookup", "model", "mtp", "mtp")]
    assert found[-1][0] == "lookup"
