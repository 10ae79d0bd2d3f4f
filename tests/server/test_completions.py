"""Code completion, several choices, log probabilities and tokens."""

import json
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from testkit.clients.in_process import InProcess, user

HI = [user("Hi")]
# These are the options that llama.vim sends.
PLUGIN = {
    "id_slot": 0,
    "input_prefix": "def f(x):\n",
    "prompt": "    y = ",
    "input_suffix": "\n    return y\n",
    "input_extra": [{"text": "LIMIT = 3\n", "time": [1, 2], "filename": "limits.py"}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 100_000,
    "response_fields": ["content", "timings/predicted_n", "truncated", "tokens_cached"],
}


def infill(server, **changes):
    return server.http.post("/infill", json=PLUGIN | changes).json()


def test_an_infill_has_llama_servers_prompt_and_fields_and_ends_with_its_block(server):
    server.reply = "x\n    y += 1\nprint(y)"
    response = server.http.post("/infill", json=PLUGIN)
    assert server.prompt() == (
        "<|endoftext|><|repo_name|>myproject\n<|file_sep|>limits.py\nLIMIT = 3\n"
        "<|file_sep|>filename\n<|fim_prefix|>def f(x):\n    y = "
        "<|fim_suffix|>\n    return y\n<|fim_middle|>"
    )
    assert response.text.startswith('{"content":"x\\n    y += 1"')
    assert list(response.json()) == PLUGIN["response_fields"] and not server.seen.notices


@pytest.mark.parametrize(("milliseconds", "lines"), [(1, 1), (30_000, 2), (10**6, 4), (0, 4)])
def test_an_infill_ends_with_the_line_on_which_its_time_runs_out(
    server, monkeypatch, milliseconds, lines
):
    """Each token takes a second, and each line twenty."""
    clock = SimpleNamespace(monotonic=count().__next__)
    monkeypatch.setattr("localspec.pipeline.infill.time", clock)
    written = [letter * 19 for letter in "abcd"]
    server.reply = "\n".join(written)
    reply = infill(server, n_indent=0, t_max_predict_ms=milliseconds)
    assert reply["content"] == "\n".join(written[:lines])


def test_an_infill_for_no_tokens_prefills_the_other_files(server):
    extra = {"input_extra": [{"text": "a long file " * 50}], "response_fields": []}
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0}
    assert infill(server, **extra, **empty)["content"] == ""
    assert infill(server, **extra)["timings"]["cache_n"] > 600


@pytest.mark.parametrize("place", ["input_prefix", "input_suffix", "input_extra"])
def test_lookup_drafts_from_each_part_of_an_infill(server, monkeypatch, place):
    def accepted(known):
        before = server.metric("accepted_tokens_total", drafter="lookup")
        part = {place: [{"text": known}] if place == "input_extra" else known}
        infill(server, **part, cache_salt=f"{place} {known}")
        return server.metric("accepted_tokens_total", drafter="lookup") - before

    monkeypatch.setattr("localspec.engine.sampling.grammar.Constraint.forced", lambda *_: [])
    server.reply = "quick_brown_fox_jumps"
    assert accepted(server.reply) > 8 > accepted("")


def test_a_long_infill_loses_what_is_furthest_from_the_cursor(server):
    far = {"input_prefix": "far " * 2000 + "near", "input_suffix": "close" + " away" * 2000}
    assert infill(server, **far)["truncated"]
    assert "near    y = <|fim_suffix|>close" in server.prompt()


def test_code_that_spells_an_infill_token_stays_text(server):
    server.openai.completions.create(model="m", prompt="'<|fim_middle|>'", suffix="'<|im_end|>'")
    (middle,) = server.tokenize("<|fim_middle|>")
    assert server.prepared.prompt.count(middle) == 1 and 2 not in server.prepared.prompt


def test_a_model_without_the_tokens_says_so(tiny):
    with InProcess(tiny) as server:
        response = server.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    error = response.json()["error"]
    assert error["param"] == "suffix" and "code model" in error["message"]


def test_choices_differ_repeat_with_a_seed_and_share_their_prefill(server):
    server.reply, asked = None, {"temperature": 1, "seed": 5, "max_tokens": 12}
    whole = server.chat(HI, n=3, extra_body={"cache_salt": "choices"}, **asked)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and texts[0] == server.chat(HI, **asked).choices[0].message.content
    assert whole.usage.completion_tokens == 36
    figures = [each.statistics for each in server.seen.requests[0].finished]
    assert [each.cached_tokens > 0 for each in figures] == [False, True, True]
    with server.openai.chat.completions.stream(model="m", messages=HI, n=3, **asked) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [each.message.content for each in choices] == texts
    assert {each.finish_reason for each in choices} == {"length"}
    infills = infill(server, n_cmpl=2, n_predict=9, seed=1)
    assert infills[0]["content"] != infills[1]["content"]


def test_each_dialect_gives_the_same_logprobs_whole_and_streamed(server):
    def plain(records):
        return [(it.token, round(it.logprob, 3), len(it.top_logprobs)) for it in records]

    server.reply, asked = None, {"top_logprobs": 3, "logprobs": True}
    choice = server.chat(HI, max_tokens=8, **asked).choices[0]
    expected = plain(choice.logprobs.content)
    assert "".join(token for token, *_ in expected) == choice.message.content
    assert len(expected) == 8 and all(value < 0 and count == 3 for _, value, count in expected)
    chunks = [each.choices[0] for each in server.chat(HI, max_tokens=8, stream=True, **asked)]
    assert plain(it for each in chunks if each.logprobs for it in each.logprobs.content) == expected
    options = {"temperature": 0, "num_predict": 8}
    assert plain(server.ollama.chat("m", HI, options=options, **asked).logprobs) == expected
    response = server.respond(HI, temperature=0, max_output_tokens=8, top_logprobs=3)
    assert plain(response.output[0].content[0].logprobs) == expected


def test_text_goes_to_tokens_and_back(server):
    text = "é<|im_end|>"
    tokens = partial(server.tokenize, text)
    assert tokens(add_special=True) == [0, *tokens()] and len(tokens()) == 3
    assert [each["piece"] for each in tokens(with_pieces=True)] == [[195], [169], "<|im_end|>"]
    assert 2 not in (plain := tokens(parse_special=False))
    assert server.http.post("/detokenize", json={"tokens": plain}).json()["content"] == text
    assert server.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400


def test_props_tell_the_context_and_no_folder(server):
    props = server.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 1)
    assert props["model_path"] == "m.gguf" and "<|im_start|>" in json.dumps(props)
