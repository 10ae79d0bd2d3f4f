"""Training that goes on after its data has changed, on a generated target."""

import json
import re

import numpy as np
import pytest

from localspec.models import generated
from localspec.models.generated.targets import WIDTH
from localspec.models.gguf.local import open_model
from localspec.prompts.reader import Inputs
from localspec.reporting import Reporter
from localspec.store.files import name_for
from localspec.train.data.corpus import read_corpus
from localspec.train.data.features import Features, stored_samples
from localspec.train.data.split import source_of
from localspec.train.plan import choose_taps
from testkit.clients.commands import Terminal, run
from testkit.models.variants import change_attention
from testkit.prompt_files import saved

# The disk ends the writing, so a new file has to be given room.
SMALL = ["--max-tokens", 32, "--disk", 0.006, "--threads", 1]


@pytest.fixture
def target(tmp_path):
    (tmp_path / "models").mkdir()
    return generated.target("llama", context=0.2).write(tmp_path / "models" / "target.gguf")


@pytest.fixture
def project(tmp_path):
    for number in range(24):
        saved(tmp_path / "src" / f"{number}.py", f"def scaled_by_{number}(x):\n    return x * 2\n")
    return tmp_path / "src"


@pytest.fixture
def command(target, project, tmp_path):
    return ["train", target, "--data", project, "--out", tmp_path / "head.gguf", *SMALL]


def interrupted(*command):
    """Stop it once it trains, and return what it said."""
    with Terminal(*command, columns=400) as terminal:
        terminal.wait_until(lambda: re.search(r"loss \d.* by depth", terminal.text))
        terminal.child.sendintr()
        assert terminal.exit_status() == 130
        return terminal.text


def replies(home):
    (folder,) = home.glob("training/*/")
    features = Features(folder, 3 * WIDTH)
    return {sample.job: features.read(sample).tobytes() for sample in features.samples}


def ids_of(path):
    return {source.id for source in read_corpus(Inputs([str(path)]), None, Reporter()).sources}


def steps(home):
    import torch

    (checkpoint,) = home.glob("training/*/*/checkpoint.pt")
    return torch.load(checkpoint)["progress"]["steps"]


def test_only_what_is_new_is_computed_and_what_is_taken_out_is_forgotten(command, project, home):
    interrupted(*command)
    before, trained = replies(home), steps(home)
    (start,) = home.glob("training/*/*/start.gguf")
    made = start.stat().st_mtime_ns

    added = saved(project / "added.py", "def added_later(x):\n    return x + 1\n")
    said, after = interrupted(*command), replies(home)
    assert "New: " in said and "added.py. Of its prompts and passages, 24 are as they were" in said
    assert {source_of(job) for job in after.keys() - before.keys()} == ids_of(added)
    assert all(after[job] == before[job] for job in after.keys() & before.keys())
    assert {source_of(job) for job in after} == ids_of(project)
    assert len(after.keys() & before.keys()) > 0.8 * len(before)
    assert steps(home) > trained and "Other runs" not in said
    assert next(home.glob("training/*/rows")).stat().st_size <= 6e6

    old = ids_of(added)
    added.write_text("# One new comment line\n" + added.read_text())
    said, before, after = interrupted(*command), after, replies(home)
    assert "Changed: " in said and "The checkpoint goes on" in said
    assert {source_of(job) for job in after.keys() - before.keys()} == ids_of(added)
    assert not old & {source_of(job) for job in after} and start.stat().st_mtime_ns == made

    said = interrupted(*command, "--exclude", "added.py")
    assert "Gone: " in said and "so the head starts again" in said
    assert not ids_of(added) & {source_of(job) for job in replies(home)}
    assert start.stat().st_mtime_ns != made

    made = start.stat().st_mtime_ns
    moved = project.rename(project.with_name("moved"))
    said = interrupted(*command[:3], moved, *command[4:], "--exclude", "added.py", "--restart")
    assert "Resuming" in said and "has changed" not in said and start.stat().st_mtime_ns != made


def test_other_settings_or_data_cost_an_earlier_run_nothing(command, home, tmp_path):
    interrupted(*command)
    (rows,) = home.glob("training/*/rows")
    stored = rows.read_bytes()
    said = interrupted(*command, "--system", "Be brief.", "--yes")
    assert "An earlier run for this head had another --system. Its command can go on" in said
    other = saved(tmp_path / "p.txt", "".join(f"Question {number}?\n" for number in range(20)))
    said = run(*command[:3], other, *command[4:], "--dry-run").stdout
    assert "An earlier run for this head had other data" in said and "Resuming" not in said
    assert "Resuming" in run(*command, "--out", tmp_path / "second.gguf", "--dry-run").stdout
    assert rows.read_bytes() == stored


# The first release gave these digests to the data below, and answered these prompts first.
OLD_RUNS = {
    "p.txt": (
        "f012faa51fc36bd562e8047a279fef4322dc09778cdb32ea2312ddbd0a4e4c4b",
        ["Question 9?", "Question 7?", "Question 19?"],
    ),
    "old": (
        "6f168f342c6e83dfa9cc3e226f3bdf6072a0b736b6c0cb3170c9148b1922676d",
        ["def f2_5", "def f7_5", "def f5_5"],
    ),
}


@pytest.mark.parametrize("name", OLD_RUNS)
def test_a_run_of_the_first_release_goes_on(target, tmp_path, home, name):
    saved(tmp_path / "p.txt", "".join(f"Question {number}?\n" for number in range(20)))
    for number in range(8):
        functions = (f"def f{number}_{at}(x):\n    return x * {at}\n\n\n" for at in range(90))
        saved(tmp_path / "old" / f"{number}.py", "".join(functions))
    digest, first_prompts = OLD_RUNS[name]
    model = open_model(target)
    subject = model.header.fingerprint, choose_taps(model), digest, (None, None, 32)
    features = Features(home / "training" / name_for(ascii((1, subject)), 16), 3 * WIDTH)
    for job in range(3):
        rows = np.zeros(40, features.row_type)
        rows["token"], rows["odds"][:, 0], rows["states"] = job + 70, 1, 0x3F80
        features.add(rows, 20, job, 1.0, held_out=job == 0)

    flags = "--data", tmp_path / name, "--out", tmp_path / "head.gguf", *SMALL, "--ctx", 2048
    assert "Resuming, with 3 replies" in interrupted("train", target, *flags)
    (folder,) = home.glob("training/*/")
    sources = read_corpus(Inputs([str(tmp_path / name)]), None, Reporter()).sources
    texts = {source.id: source.case.turns[0] for source in sources}
    for sample, prompt in zip(stored_samples(folder), first_prompts, strict=False):
        assert prompt in texts[source_of(sample.job)]
    assert [sample.held_out for sample in stored_samples(folder)[:3]] == [True, False, False]


@pytest.mark.parametrize("by_fingerprint", [False, True], ids=["now", "last release"])
def test_features_serve_only_the_weights_that_made_them(command, target, home, by_fingerprint):
    interrupted(*command)
    if by_fingerprint:
        (path,) = home.glob("training/*/*/run.json")
        record = json.loads(path.read_text())
        record["settings"]["model file"] = name_for(ascii(open_model(target).header.fingerprint))
        path.write_text(json.dumps(record))
    else:
        target.touch()
    assert "Resuming" in run(*command, "--dry-run").stdout
    change_attention(target)
    said = run(*command, "--dry-run").stdout
    assert "Resuming" not in said and "another model file" in " ".join(said.split())
