"""Images in the engine, against mtmd's own evaluation of the same prompt."""

import ctypes
from dataclasses import replace
from functools import partial
from itertools import count

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp
from msgspec import structs

from localspec.chat.attachments import turn_of
from localspec.engine.request import Request
from localspec.engine.sampling.sampler import Sampler
from localspec.llm.caches.file import read_copy
from localspec.llm.chat_caches import restore_caches, save_caches
from localspec.llm.slot_manager import SlotManager
from localspec.messages.conversation import Message
from localspec.messages.images import MARK, Image
from localspec.models import generated
from localspec.pipeline.prompt import PromptBuilder, template_for
from localspec.reporting import Reporter
from localspec.sampling import Sampling
from localspec.selftest.steering import SAMPLING
from testkit.caches import slow_prefills
from testkit.models.vision import GEMMA, QWEN, picture, write_projector
from testkit.pairs import chat_on, load_llm, load_pair

# M-RoPE with recurrent state; a window with an image of 256 rows that is not causal; a plain cache
KINDS = {"qwen35": (QWEN, 64), "gemma4": (GEMMA, 256), "llama": (GEMMA, 64)}
FIRST, SECOND = (Image.read(picture(seed), "picture") for seed in (1, 2))
TOKENS = 24


@pytest.fixture(params=KINDS)
def files(request, tmp_path):
    kind, side = KINDS[request.param]
    target = generated.target(request.param, mtp_layers=int(request.param == "qwen35"))
    write_projector(tmp_path / "mmproj.gguf", kind, side=side)
    return target.write(tmp_path / "target.gguf")


def load(files, *drafts, loader=load_pair, **flags):
    mmproj = str(files.with_name("mmproj.gguf"))
    return loader(files, *drafts, ctx=2048, fit=False, threads=1, mmproj=mmproj, **flags)


def prompt_of(pair, *turns):
    """Each turn is a text, or a text with its images."""
    template = template_for(pair.target, pair.vocabulary, None, Reporter())
    prompts = PromptBuilder(template, pair.vocabulary, pair.projector)
    messages = [
        Message("assistant", turn) if isinstance(turn, str) else turn_of(turn[0], turn[1:]).asking()
        for turn in turns
    ]
    return prompts.build(messages)


def reply(engine, prompt, sampling=SAMPLING):
    request = Request(sampling=sampling, max_tokens=TOKENS, images=prompt.images)
    *_, finished = engine.generate(prompt.tokens, request)
    return finished


def by_mtmd(pair, prompt):
    """Evaluate its text with mtmd's helper from an empty cache, and go on one token at a time."""
    context, projector = pair.context.handle, pair.projector._handle
    pair.slots[0].rewind(0)
    images = [{it.mark: it for it in (FIRST, SECOND)}[mark] for mark in MARK.findall(prompt.text)]
    data = ctypes.POINTER(ctypes.c_uint8)
    bitmaps = [
        mtmd_cpp.mtmd_bitmap_init(*it.size, it.pixels().ctypes.data_as(data)) for it in images
    ]
    text = MARK.sub(mtmd_cpp.mtmd_default_marker().decode(), prompt.text).encode()
    chunks, position = mtmd_cpp.mtmd_input_chunks_init(), ctypes.c_int32()
    given = mtmd_cpp.mtmd_input_text(text, len(text), True, True)
    listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
    assert not mtmd_cpp.mtmd_tokenize(projector, chunks, given, listed, len(bitmaps))
    assert mtmd_cpp.mtmd_helper_get_n_tokens(chunks) == len(prompt.tokens)
    batch = pair.context.layout.batch
    assert not mtmd_cpp.mtmd_helper_eval_chunks(
        projector, context, chunks, 0, 0, batch, True, position
    )
    sampler, tokens = Sampler(SAMPLING), list(prompt.tokens)
    for _ in range(TOKENS):
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        tokens.append(
            sampler.sample(np.ctypeslib.as_array(logits, (generated.VOCABULARY,)), tokens)
        )
        token = (llama_cpp.llama_token * 1)(tokens[-1])
        assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token, 1))
    pair.slots[0].rewind(0)
    return tuple(tokens[len(prompt.tokens) :])


def test_a_drafted_reply_is_the_one_that_mtmd_gives_through_every_change_of_history(files):
    heads = ["mtp"] * (b"nextn" in files.read_bytes())
    histories = [
        [("What is it?", FIRST)],
        [("What is it?", FIRST), "A boat.", ("And these?", SECOND, FIRST)],
        [("What is it?", FIRST), "A boat.", ("And those?", SECOND, FIRST)],
        [("What is it?", FIRST), "A boat.", ("And those?", SECOND)],
        [("What is it?", SECOND)],
    ]
    with load(files) as plain:
        expected = [by_mtmd(plain, prompt_of(plain, *turns)) for turns in histories]
    assert expected[0] != expected[-1]
    for drafts, length in (([files, "lookup"], 3), (["lookup", *heads], 2), (["lookup"], None)):
        with load(files, *drafts, length=length) as pair:
            replies = [reply(pair.engine, prompt_of(pair, *turns)) for turns in histories]
            assert [each.tokens for each in replies] == expected
            assert length is None or all(each.statistics.drafted for each in replies)
            assert replies[1].statistics.cached_tokens >= replies[0].statistics.prompt_tokens - 8


def test_branches_after_an_image_take_their_place(tmp_path):
    """Only a dense model branches, and of those only Qwen2-VL's has M-RoPE."""
    target = generated.target("qwen2", shape=structs.replace(generated.SHAPES["qwen2"], heads=1))
    target = target.changed({"rope.dimension_sections": [16, 8, 8, 0]})
    files = replace(target, architecture="qwen2vl").write(tmp_path / "target.gguf")
    write_projector(tmp_path / "mmproj.gguf", QWEN)
    with load(files, "lookup", length=2) as pair:
        expected, slot = by_mtmd(pair, prompt := prompt_of(pair, ("Hi", FIRST))), pair.slots[0]
        reply(pair.engine, prompt)
        slot.rewind(start := len(prompt.tokens))
        assert slot.images.position(start) < start and slot.max_branches
        wrong = 3 + (expected[1] == 3)
        slot.decode([expected[0], wrong, expected[1]], 3, [0, 0])
        slot.commit([2])
        branched = slot.decode([expected[2]], 1)[0].copy()
        slot.rewind(start)
        assert np.allclose(branched, slot.decode(expected[:3], 1)[0], atol=0.02)


def test_penalties_pass_over_the_rows_of_an_image(files):
    with load(files) as pair:
        sampling = Sampling(temperature=0, repeat_penalty=1.3, repeat_last_n=4096)
        assert len(reply(pair.engine, prompt_of(pair, ("Hi", FIRST)), sampling).tokens) == TOKENS


def test_the_prompt_cache_tells_images_apart_and_keeps_their_positions(files):
    with load(files) as pair:
        first, second = (prompt_of(pair, ("What is it?", image)) for image in (FIRST, SECOND))
        later = prompt_of(pair, ("What is it?", FIRST), "A boat.", ("Is it?",))
        expected, slots, replies = by_mtmd(pair, later), SlotManager(pair, 2**30), []
        for prompt in (first, second, later):
            replies.append(reply(engine := slots.acquire(prompt.tokens), prompt))
            slots.release(engine)
        assert replies[1].statistics.cached_tokens < 32 < replies[2].statistics.cached_tokens
        assert replies[2].tokens == expected


@pytest.mark.parametrize("fate", ["whole", "damaged", "slow"])
def test_a_cache_on_disk_gives_the_same_reply_or_is_passed_over(files, tmp_path, fate, monkeypatch):
    slow_prefills(monkeypatch, tmp_path)
    settings, folder = vars(SAMPLING) | {"max_tokens": TOKENS}, tmp_path / "caches" / "chat"
    with load(files, files, length=2, loader=load_llm) as llm:
        session = (chat := chat_on(llm, **settings)).session
        list(session.send(turn_of("What is it?", [FIRST])))
        conversation = session.conversation
        save_caches(llm.pair, folder, chat.next_prompt(), Reporter())
        *_, expected = session.send("Why?")
    for file in folder.glob("*") if fate == "damaged" else ():
        file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    if fate == "slow":  # Each look at the clock finds that a minute has passed.
        monkeypatch.setattr("localspec.llm.caches.file._BLOCK", 1024)
        slowly = partial(read_copy, clock=count(0, 60).__next__)
        monkeypatch.setattr("localspec.llm.caches.model_cache.read_copy", slowly)
    with load(files, files, length=2, loader=load_llm) as llm:
        session = (chat := chat_on(llm, **settings)).session
        session.conversation = conversation
        restored = restore_caches(llm.pair, folder, chat.next_prompt(), Reporter())
        assert [bool(it.slot.tokens) for it in llm.pair.caches(0)] == [fate == "whole"] * 2
        *_, finished = session.send("Why?")
    assert finished.tokens == expected.tokens
    assert bool(restored) == (finished.statistics.cached_tokens > 32) == (fate == "whole")


def test_a_prefill_that_is_quick_leaves_no_file(files, tmp_path):
    with load(files, loader=load_llm) as llm:
        session = (chat := chat_on(llm, max_tokens=4)).session
        list(session.send("Hi"))
        save_caches(llm.pair, tmp_path / "a" / "b", chat.next_prompt(), Reporter())
    assert not (tmp_path / "a").exists()
