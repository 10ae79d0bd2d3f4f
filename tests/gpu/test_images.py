"""A projector on the GPU, held to the same one on the CPU."""

import numpy as np
import pytest

from localspec.chat.attachments import turn_of
from localspec.llm.chat_caches import restore_caches, save_caches
from localspec.messages.images import Image
from localspec.models import generated
from localspec.reporting import Reporter
from localspec.runtime.library import native
from localspec.selftest.steering import SAMPLING
from testkit.caches import slow_prefills
from testkit.models.vision import GEMMA, QWEN, picture, write_projector
from testkit.pairs import chat_on, load_llm

ASKED = turn_of("What is it?", [Image.read(picture(), "picture")])


@pytest.fixture(params=[("qwen35", QWEN), ("gemma4", GEMMA)], ids=lambda case: case[0])
def load(request, tmp_path):
    target = generated.target(request.param[0]).write(tmp_path / "target.gguf")
    mmproj = str(write_projector(tmp_path / "p.gguf", request.param[1]))
    return lambda *drafts, **flags: load_llm(
        target, *drafts, ctx=2048, fit=False, mmproj=mmproj, **flags
    )


def chat_of(llm, tokens):
    return chat_on(llm, **vars(SAMPLING), max_tokens=tokens)


def test_an_image_gives_the_cpus_logits_wherever_its_projector_runs(load, gpu):
    def logits(**flags):
        with native.captured_log() as log, load(**flags) as llm:
            list(chat_of(llm, 1).session.send(ASKED))
            is_on_gpu = any("mtmd" in line and gpu.backend in line for line in log)
            return llm.pair.slots[0].logits.copy(), is_on_gpu

    expected, _ = logits(gpu_layers=0)
    for place in ("gpu", "cpu"):
        found, is_on_gpu = logits(images=place)
        assert np.abs(found - expected).max() < 0.3 and is_on_gpu == (place == "gpu")


def test_a_seeded_reply_repeats_after_its_cache_was_on_disk(load, tmp_path, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    with load("lookup", length=3) as llm:
        list(
            (session := (chat := chat_of(llm, 24)).session).send(
                turn_of("Tides. " * 90, ASKED.images)
            )
        )
        conversation = session.conversation
        save_caches(llm.pair, tmp_path / "a/b", chat.next_prompt(), Reporter())
        llm.pair.slots[0].rewind(0)
        *_, expected = session.send("Why?")
    with load("lookup", length=3) as llm:
        (session := (chat := chat_of(llm, 24)).session).conversation = conversation
        assert restore_caches(llm.pair, tmp_path / "a/b", chat.next_prompt(), Reporter())
        *_, finished = session.send("Why?")
    assert finished.tokens == expected.tokens
