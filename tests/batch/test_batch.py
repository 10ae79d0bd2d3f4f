"""`localspec batch` on real llama.cpp."""

import json
import re
import subprocess
import time
from dataclasses import replace

import pytest

from localspec.api import load
from localspec.batch.run import open_batch
from localspec.batch.sizing import first_plan, sized_for
from localspec.llm.options import ModelOptions
from localspec.messages.case import Case
from localspec.models import generated
from localspec.models.names import resolve
from localspec.reporting import MIB, Reporter
from testkit.clients.commands import PROGRAM, interrupted, limited, posix_only, run, run_json
from testkit.models.tiny import write_tiny_model
from testkit.plans import parse_flags
from testkit.prompt_files import TEN, in_each_format, lines, read_cases, saved

PLAIN = ("--draft", "none", "--seed", 3)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def batch(model, *flags):
    return "batch", model, "--prompts", "in.jsonl", "--out", "out.jsonl", *flags


def options_of(*drafts, settings=(), **flags):
    request, config = parse_flags(*drafts, **flags)
    return ModelOptions(drafts=request, config=config, settings=dict(settings))


def test_each_format_gives_a_place_and_an_id(tmp_path):
    found = {
        name: read_cases(saved(tmp_path / name, text))[3].provenance[:2]
        for name, text in in_each_format(TEN).items()
    }
    assert all(place.startswith(f"{name}, ") for name, (place, _) in found.items())
    assert found["ruled.txt"] == ("ruled.txt, line 10", None)
    assert found["commas.csv"] == ("commas.csv, line 8", "3")
    assert found["turns.jsonl"] == ("turns.jsonl, line 4", 1)
    assert found["batch.jsonl"] == ("batch.jsonl, line 4", "3")
    assert found["alpaca.json"] == ("alpaca.json, entry 4", None)
    cases = read_cases(saved(tmp_path / "lines.txt", "Why?\n\nHow?\n"))
    assert cases[1].provenance.place == "lines.txt, line 3"


def test_every_prompt_gets_its_rows_and_one_that_is_too_long_loses_no_other(tiny, tmp_path, out):
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": "a.png"}]
    request = {"messages": [{"role": "user", "content": parts}], "temperature": 2}
    entries = [{"id": 0, "prompt": "Hi"}, {"turns": ["x" * 2000, "And?"]}, {"prompt": "Hi"}]
    entries += [{"turns": ["Why?", "And?"]}, {"custom_id": "last", "body": request}]
    saved(tmp_path / "in.jsonl", lines(entries))
    result = run(*(command := batch(tiny, *PLAIN, "--max-tokens", 8, "--system", "Be brief.")))
    assert result.returncode == 1 and "out.jsonl has 5 answers" in result.stdout
    for said in ("2 of 7 rows", "in.jsonl, line 2: The prompt is 2,0", "cut off 5", "`images`"):
        assert said in result.stderr
    rows = rows_of(out)
    assert " ".join(f"{it['index']}.{it['turn']}" for it in rows) == "1.1 2.1 2.2 3.1 4.1 4.2 5.1"
    assert [at for at, row in enumerate(rows) if row["error"] and row["text"] is None] == [1, 2]
    assert "context of 1,024" in rows[1]["error"] and rows[0]["text"] == rows[3]["text"]
    assert (rows[0]["id"], rows[6]["id"]) == (0, "last")
    assert rows[6]["unread"] == ["temperature", "images"]
    said = [("system", "Be brief."), ("user", "Why?"), ("assistant", rows[4]["text"])]
    messages = [{"role": role, "content": text} for role, text in (*said, ("user", "And?"))]
    with load(tiny, draft="none", fit=False) as pair:
        list(reply := pair.stream(messages, seed=3, max_tokens=8))
    assert reply.text == rows[5]["text"]
    assert reply.statistics.prompt_tokens == rows[5]["prompt_tokens"]

    entries[1]["turns"][0] = "Shorter."
    saved(tmp_path / "in.jsonl", lines(entries))
    summary = run_json(*command, "--parallel", 3)
    assert [summary[it] for it in ("answers", "failed", "asked", "slots")] == [7, 0, 2, 3]
    assert (again := rows_of(out))[3:] == rows[3:] and again[2]["text"]
    assert "Loading" not in (result := run(*command)).stderr and result.returncode == 0
    assert "other settings" in run(*command, "--top-k", 5).stderr and rows_of(out) == again


def test_a_drafted_hybrids_rows_depend_on_neither_the_slots_nor_a_resume(tmp_path):
    model = str(generated.target("qwen35").write(tmp_path / "m.gguf"))
    cases = [Case("prompts", (text, "Go on.")) for text in TEN]

    def answer(name, slots, most=None):
        settings = {"seed": 7, "max_tokens": 24}
        options = options_of("lookup", draft_tokens=2, settings=settings, parallel=slots)
        with open_batch(model, options, cases, None, tmp_path / name, Reporter()) as running:
            any(most and running.done >= most for _ in running.steps())
            return running.llm.load.slots, rows_of(tmp_path / name)

    _, expected = answer("one.jsonl", 1)
    slots, first = answer("many.jsonl", None, most=7)
    assert slots == 4 and len(first) < len(expected) == 20
    assert answer("many.jsonl", 3) == (3, expected)


def test_the_context_holds_the_prompts_and_the_slots_take_what_memory_is_spare(tmp_path):
    model = resolve(str(write_tiny_model(tmp_path / "m.gguf", metadata={"context_length": 10**5})))
    cases = [Case("prompts", (text,)) for text in ("Hi", "ab " * 3000, "ab " * 10**5, "Why?")]
    plan = first_plan(model, options_of("none"), cases, 1000, Reporter())
    roomy = sized_for(cases, plan, 1000, Reporter()).config
    assert 7500 < roomy.ctx < 8000 and roomy.parallel == 4
    assert sized_for(cases[:1], plan, 1000, Reporter()).config.parallel == 1

    tight = sized_for(
        cases, replace(plan, machine=replace(plan.machine, ram=MIB)), 1000, Reporter()
    )
    assert (tight.config.ctx, tight.config.parallel) == (roomy.ctx, 1)


@posix_only
def test_a_run_goes_on_after_a_kill_an_interrupt_and_a_full_disk(tiny, tmp_path, out):
    saved(tmp_path / "in.jsonl", lines({"prompt": f"Question {at}"} for at in range(120)))
    command = batch(tiny, *PLAIN, "--max-tokens", 200, "--stop", "ab", "--threads", 1)
    run_json(*command, "--parallel", 1)
    expected, waiting = out.read_bytes(), tmp_path / "out.jsonl.localspec-waiting"
    out.unlink()

    def start():
        words = [*PROGRAM, *map(str, command), "--json"]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def kept():
        texts = (path.read_bytes() for path in (out, waiting) if path.exists())
        return {row for text in texts for row in re.findall(rb".*\n", text)}

    with start() as process:
        while not waiting.exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    result = run(*command, preexec_fn=limited("FSIZE", len(expected) // 4))
    assert result.returncode == 1 and "File too large" in result.stderr.splitlines()[-1]
    assert "The same command goes on" in interrupted(*command, once=r"\d+ of 120").text
    left = 120 - len(kept())
    with start() as first, start() as second:
        asked = [json.loads(each.communicate()[0])["asked"] for each in (first, second)]
    assert sorted(asked) == [0, left] and 0 < left < 120
    assert out.read_bytes() == expected and not waiting.exists()


def test_answers_follow_a_schema_and_other_kernels_are_mentioned(tiny, tmp_path, out, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_KERNELS", "stock")
    saved(tmp_path / "in.jsonl", lines(TEN))
    schema = {"properties": {"tag": {"enum": ["a", "b"]}}, "required": ["tag"], "type": "object"}
    saved(tmp_path / "schema.json", json.dumps(schema | {"additionalProperties": False}))
    result = run(*batch(tiny, *PLAIN, "--schema", "schema.json"))
    assert result.returncode == 0 and "a near-tie may flip" in result.stderr
    assert [list(json.loads(row["text"])) for row in rows_of(out)] == [["tag"]] * 10
