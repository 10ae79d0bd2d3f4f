"""A projector on the GPU, held to the same one on the CPU."""

import numpy as np
import pytest

from localspec.chat.attachments import turn_of
from localspec.chat.session import ChatSession
from localspec.engine.request import Request
from localspec.llm import cache_files
from localspec.messages.images import Image
from localspec.models import generated
from localspec.reporting import Reporter
from localspec.runtime.library import native
from localspec.selftest.steering import SAMPLING
from testkit.models.vision import GEMMA, QWEN, picture, write_projector
from testkit.pairs import load_pair

ASKED = turn_of("What is it?", [Image.read(picture(), "picture")])


@pytest.fixture(params=[("qwen35", QWEN), ("gemma4", GEMMA)], ids=lambda case: case[0])
def load(request, tmp_path):
    target = generated.target(request.param[0]).write(tmp_path / "target.gguf")
    mmproj = str(write_projector(tmp_path / "p.gguf", request.param[1]))
    return lambda *drafts, **flags: load_pair(
        target, *drafts, ctx=2048, fit=False, mmproj=mmproj, **flags
    )


def session_of(pair, tokens):
    return ChatSession(pair, Request(sampling=SAMPLING, max_tokens=tokens), Reporter())


def test_an_image_gives_the_cpus_logits_wherever_its_projector_runs(load, gpu):
    def logits(**flags):
        with native.captured_log() as log, load(**flags) as pair:
            list(session_of(pair, 1).send(ASKED))
            is_on_gpu = any("mtmd" in line and gpu.backend in line for line in log)
            return pair.slots[0].logits.copy(), is_on_gpu

    expected, _ = logits(gpu_layers=0)
    for place in ("gpu", "cpu"):
        found, is_on_gpu = logits(images=place)
        assert np.abs(found - expected).max() < 0.3 and is_on_gpu == (place == "gpu")


def test_a_seeded_reply_repeats_after_its_cache_was_on_disk(load, tmp_path):
    with load("lookup", length=3) as pair:
        list((session := session_of(pair, 24)).send(turn_of("Tides. " * 90, ASKED.images)))
        conversation = session.conversation
        cache_files.save_caches(pair, tmp_path / "a/b", session.next_prompt(), 1.0, Reporter())
        pair.slots[0].rewind(0)
        *_, expected = session.send("Why?")
    with load("lookup", length=3) as pair:
        (session := session_of(pair, 24)).conversation = conversation
        assert cache_files.restore_caches(pair, tmp_path / "a/b", session.next_prompt(), Reporter())
        *_, finished = session.send("Why?")
    assert finished.tokens == expected.tokens
