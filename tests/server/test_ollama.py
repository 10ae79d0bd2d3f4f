"""Ollama's API, through its official client."""

import math

import ollama
import pytest
from pydantic import BaseModel

from localspec.server.dialects.ollama.bodies import seconds_to_keep
from testkit.replies import written_call

HI = [{"role": "user", "content": "Hi"}]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_and_a_second_turn(server, monkeypatch, stream):
    def ask(messages):
        reply = server.ollama.chat("m", messages, tools=[add], think=True, stream=stream)
        *_, last = chunks = list(reply) if stream else [reply]
        assert [each.done for each in chunks] == [False] * (len(chunks) - 1) + [True]
        assert last.done_reason == "stop" and last.eval_count > 0 < last.eval_duration
        parts = [each.message for each in chunks]
        return ollama.Message(
            role="assistant",
            content="".join(each.content for each in parts),
            thinking="".join(each.thinking or "" for each in parts),
            tool_calls=[call for each in parts for call in each.tool_calls or ()],
        )

    monkeypatch.setattr("localspec.server.reply_stream._CHUNK_SECONDS", 0)
    calls = [written_call("add", {"a": 1, "b": 2}), written_call("add", {"a": 30, "b": 4})]
    server.reply = "\n".join(["<think>\nSums.</think>\n\nAdding.", *calls])
    first = ask(HI)
    assert (first.thinking, first.content) == ("Sums.", "Adding.")
    sums = [add(**call.function.arguments) for call in first.tool_calls]
    results = [{"role": "tool", "tool_name": "add", "content": f"It is {each}."} for each in sums]
    server.reply = "Done."
    second = ask([*HI, first, *results])
    assert server.prompt().index("It is 3.") < server.prompt().index("It is 34.")
    assert ask([*HI, first, *results, second, *HI]).content == "Done."
    assert "Done.<|im_end|>\n<|im_start|>user\nHi" in server.prompt()


def test_options_and_formats_reach_the_engine(server):
    class Answer(BaseModel):
        is_sure: bool

    server.reply = None
    sampling = {"temperature": 0.3, "top_k": 7, "seed": 4, "stop": ["zz"]}
    options = sampling | {"num_ctx": 9, "mirostat": 0}
    schema = Answer.model_json_schema()
    reply = server.ollama.chat("m", HI, format=schema, options=options, think=False)
    Answer.model_validate_json(reply.message.content)
    request = server.prepared.request
    assert (request.sampling.temperature, request.sampling.top_k, request.stop) == (0.3, 7, ("zz",))
    assert not server.seen.notices
    with pytest.raises(ollama.ResponseError, match="does not support `mirostat`"):
        server.ollama.chat("m", HI, options={"mirostat": 2})


def test_generate_takes_a_system_message_a_context_a_raw_prompt_or_a_suffix(server):
    first = server.ollama.generate("m", "One.", system="Rules.")
    assert first.response == "Hello." and "system\nRules." in server.prompt()
    earlier = server.prompt()
    server.ollama.generate("m", "Two.", context=first.context)
    assert server.prompt().startswith(f"{earlier}Hello.<|im_end|><|im_start|>user\nTwo.")
    assert server.ollama.generate("m", "One.", raw=True).context is None
    assert server.prompt() == "<|endoftext|>One."
    server.ollama.generate("m", "def f(", suffix="):")
    assert server.prompt().endswith("<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>")
    with pytest.raises(ollama.ResponseError, match="has an image"):
        server.ollama.generate("m", "What is this?", images=[b"png"])


def test_apps_find_the_model_and_what_it_can_do(server):
    (listed,), (loaded,) = server.ollama.list().models, server.ollama.ps().models
    assert (listed.model, listed.details.format, len(listed.digest)) == ("m", "gguf", 64)
    assert (loaded.model, loaded.context_length) == ("m", 4096) and loaded.size > listed.size
    shown = server.ollama.show("m:latest")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    assert server.http.head("/").status_code == 200 and not server.seen.notices
    with pytest.raises(ollama.ResponseError, match="no such route"):
        server.ollama.pull("llama3")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (0, 0),
        ("0", 0),
        ("90", 90),
        ("5m", 300),
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("20ms", 0.02),
        (-1, math.inf),
        ("-1m", math.inf),
    ],
)
def test_keep_alive_is_read_as_ollama_reads_it(given, seconds):
    assert seconds_to_keep(given) == pytest.approx(seconds)


@pytest.mark.parametrize("by", ["tool_call_id", "tool_name"])
@pytest.mark.parametrize("route", ["/api/chat", "/v1/chat/completions"])
def test_results_out_of_order_go_to_their_own_calls(server, route, by):
    names = ["tide", "tide" if by == "tool_call_id" else "wind"]
    calls = [{"id": f"call_{at}", "function": {"name": it}} for at, it in enumerate(names)]
    results = [
        {"role": "tool", "content": f"Result {at}."}
        | ({by: f"call_{at}"} if by == "tool_call_id" else {})
        | {"tool_name" if "api" in route else "name": names[at]}
        for at in (1, 0)
    ]
    messages = [*HI, {"role": "assistant", "tool_calls": calls}, *results]
    server.http.post(route, json={"messages": messages}).raise_for_status()
    assert server.prompt().index("Result 0.") < server.prompt().index("Result 1.")
