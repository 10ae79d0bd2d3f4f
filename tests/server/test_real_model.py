"""The official clients against SmolLM2."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
from pydantic import BaseModel

from localspec.sampling import Sampling
from testkit.clients.commands import run_json
from testkit.clients.in_process import assistant, user
from testkit.clients.serving import Server
from testkit.pairs import chat_prompt, load_pair
from testkit.scripted import Outcome

CAPITAL = "What is the capital of France? Be brief."  # No token of its answer is near a tie.
USER = [user(CAPITAL)]
GREEDY = {"temperature": 0}
RESPONSE = {"model": "local", "max_output_tokens": 60, **GREEDY}
MESSAGE = {"model": "local", "max_tokens": 60, "extra_body": GREEDY}
COUNTING = "one two three four. " * 3
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "The weather in a city."}
ASKS_WEATHER = user("What is the weather in Oslo? Use the tool.")
FORECAST = "It is 17 degrees and foggy in Oslo."


@pytest.fixture(scope="module")
def model(smollm2):
    return smollm2("135M", "Q8_0")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ("--draft", "lookup", "--draft-tokens", 4, "--ctx", 1024, "--parallel", 4)
    with Server(model, *flags, home=tmp_path_factory.mktemp("home")) as running:
        yield running


def text_of(completion):
    return completion.choices[0].message.content


def test_every_dialect_gives_the_answer_of_chat(server, model):
    expected = run_json("chat", model, "-p", CAPITAL, "--temperature", 0, "--draft", "none")
    answer, counts = expected["text"], (expected["prompt_tokens"], len(expected["tokens"]))
    assert "Paris" in answer

    whole = server.chat([user([{"type": "text", "text": CAPITAL}])])
    assert (text_of(whole), whole.choices[0].finish_reason) == (answer, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts
    *chunks, last = server.chat(CAPITAL, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    assert len(chunks) > 3 and not last.choices and last.usage.total_tokens == sum(counts)

    response = server.openai.responses.create(model="local", input=CAPITAL, **GREEDY)
    with server.openai.responses.stream(model="local", input=USER, **GREEDY) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(deltas) == answer
    assert (response.output_text, response.usage.output_tokens) == (answer, counts[1])

    message = server.anthropic.messages.create(messages=USER, **MESSAGE)
    with server.anthropic.messages.stream(messages=USER, **MESSAGE) as stream:
        assert "".join(stream.text_stream) == message.content[0].text == answer
        usage = stream.get_final_message().usage
    assert message.stop_reason == "end_turn"
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == counts
    counted = server.anthropic.messages.count_tokens(model="local", messages=USER)
    assert counted.input_tokens == counts[0]

    options = GREEDY | {"num_predict": 24}
    assert server.ollama.chat("local", USER, options=options).message.content == answer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_takes_text_or_tokens_and_carries_llama_servers_timings(server):
    def complete(prompt, **options):
        return server.openai.completions.create(model="local", prompt=prompt, **GREEDY, **options)

    whole = complete(COUNTING, max_tokens=20)
    assert whole.choices[0].finish_reason == "length" and "two three" in whole.choices[0].text
    chunks = list(complete([COUNTING], max_tokens=20, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    for timings in (whole.timings, chunks[-1].timings):
        assert timings["predicted_n"] == 20 and timings["predicted_per_second"] > 0
        assert timings["draft_n"] >= timings["draft_n_accepted"] > 0
        assert timings["prompt_n"] + timings["cache_n"] == whole.usage.prompt_tokens
    assert complete([504, 3575, 282], max_tokens=2).usage.prompt_tokens == 3


def test_stop_seed_bias_and_prefill_shape_the_reply(server):
    assert text_of(server.chat(CAPITAL, stop=[" Paris", "zz"])).endswith(" is")
    stopped = server.anthropic.messages.create(messages=USER, stop_sequences=["Par"], **MESSAGE)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Par")
    begun = [*USER, assistant("The capital of France is")]
    assert server.anthropic.messages.create(messages=begun, **MESSAGE).content[0].text == " Paris."

    stories = [text_of(server.chat("Tell a story.", temperature=1, seed=s)) for s in (1, 2, 1)]
    assert stories[0] == stories[2] != stories[1]
    assert text_of(server.chat(CAPITAL, logit_bias={"17": 100}, max_tokens=3)) == "!!!"
    assert server.chat(CAPITAL, extra_body={"ignore_eos": True}).usage.completion_tokens == 24


def test_a_tool_call_makes_the_round_trip_in_chat_completions(server):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    asked = {"tools": tools, "max_tokens": 60, "parallel_tool_calls": False}
    choice = server.chat([ASKS_WEATHER], tool_choice="required", **asked).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    named = {"type": "function", "function": {"name": "get_weather"}}
    chunks = server.chat([ASKS_WEATHER], tool_choice=named, stream=True, **asked)
    deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(each.function.arguments for each in deltas) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    history = [ASKS_WEATHER, choice.message, result]
    assert "17" in text_of(server.chat(history, tool_choice="none", **asked))


def test_a_tool_call_makes_the_round_trip_in_responses(server):
    tools = [{"type": "function", "parameters": CITY, "strict": True, **WEATHER}]
    asked = RESPONSE | {"tools": tools}
    named = {"type": "function", "name": "get_weather"}
    with server.openai.responses.stream(input=[ASKS_WEATHER], tool_choice=named, **asked) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    history = [ASKS_WEATHER, call, result]
    answer = server.openai.responses.create(input=history, tool_choice="none", **asked)
    assert "17" in answer.output_text


def test_a_tool_call_makes_the_round_trip_in_messages(server):
    messages = server.anthropic.messages
    asked = MESSAGE | {"tools": [WEATHER | {"input_schema": CITY}]}
    named = {"type": "tool", "name": "get_weather"}
    with messages.stream(messages=[ASKS_WEATHER], tool_choice=named, **asked) as stream:
        message = stream.get_final_message()
    (use,) = message.content
    assert message.stop_reason == "tool_use"
    assert (use.name, use.input) == ("get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": FORECAST}
    history = [ASKS_WEATHER, assistant([use]), user([result])]
    answer = messages.create(messages=history, tool_choice={"type": "none"}, **asked)
    assert "17" in answer.content[0].text


def test_logprobs_are_the_models_own_with_drafts_as_without(server, model):
    body = {"prompt": COUNTING, "max_tokens": 12, "logprobs": 2, "return_tokens": True, **GREEDY}
    reply = server.http.post("/v1/completions", json=body).json()
    tokens, scores = (reply["choices"][0][key] for key in ("tokens", "logprobs"))
    assert reply["timings"]["draft_n_accepted"] > 0
    with load_pair(model) as pair:
        prompt = pair.vocabulary.tokenize(COUNTING, parse_control=True)
        logits = pair.slots[0].decode([*prompt, *tokens[:-1]], len(tokens)).astype(float)
    expected = logits[range(12), tokens] - np.logaddexp.reduce(logits, axis=1)
    assert scores["token_logprobs"] == pytest.approx(expected, abs=0.02)
    assert [max(each, key=each.get) for each in scores["top_logprobs"]] == scores["tokens"]


def test_a_schema_is_kept_and_what_it_forces_is_drafted(server):
    class Country(BaseModel):
        name_of_the_capital: str
        is_a_member_of_the_european_union: bool

    def count(kind):
        return server.metric(f"{kind}_tokens_total", drafter="grammar")

    drafted, accepted = count("drafted"), count("accepted")
    parsed = server.openai.chat.completions.parse(
        model="local",
        messages=USER,
        response_format=Country,
        max_tokens=60,
        extra_body={"cache_salt": "no history"},
        **GREEDY,
    )
    assert parsed.choices[0].message.parsed.name_of_the_capital
    assert count("drafted") - drafted == count("accepted") - accepted >= 12

    response = server.openai.responses.parse(input=CAPITAL, text_format=Country, **RESPONSE)
    message = server.anthropic.messages.parse(messages=USER, output_format=Country, **MESSAGE)
    assert response.output_parsed == message.parsed_output == parsed.choices[0].message.parsed


def test_a_prediction_is_drafted_and_changes_nothing(server):
    unaided = server.chat("Describe a harbour at dawn.", max_tokens=40)
    for predicted, least in ((text_of(unaided), 28), ("Something else entirely.", 0)):
        prediction = {"type": "content", "content": predicted}
        aided = server.chat("Describe a harbour at dawn.", max_tokens=40, prediction=prediction)
        assert text_of(aided) == text_of(unaided)
        assert aided.timings["draft_n_accepted"] >= least
    assert unaided.timings["draft_n_accepted"] < 10


def test_a_second_turn_reads_only_what_is_new_whatever_came_between(server):
    rules = {"role": "system", "content": " ".join(f"Rule {n} is to be brief." for n in range(40))}
    first = server.chat([rules, *USER])
    for side in range(6):  # More than there are slots.
        other = {"role": "system", "content": f"{side}: " + "Give a title. " * 9}
        server.chat([other, *USER], max_tokens=2)
    second = server.chat([rules, *USER, first.choices[0].message, user("And Peru?")])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert second.timings["prompt_n"] < 20


@pytest.mark.parametrize("sampling", [GREEDY, {"temperature": 0.8, "seed": 11}], ids=str)
def test_concurrent_replies_equal_plain_decoding(server, model, sampling):
    questions = [
        "Rename x to total:\n\nx = 0\nfor item in items:\n    x += item\nprint(x)",
        "Describe a harbour at dawn.",
        "Count from 1 to 30.",
        "Why is the sky blue?",
        "Repeat this: the quick brown fox jumps over the lazy dog.",
        "Write a haiku.",
    ]
    sampling = sampling | {"top_k": 0, "top_p": 1, "min_p": 0}
    with load_pair(model) as pair:
        prompts = [chat_prompt(pair, question) for question in questions]

        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 32, "return_tokens": True, **sampling}
            return server.http.post("/v1/completions", json=body).json()["choices"][0]["tokens"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            futures = [pool.submit(complete, prompt) for prompt in prompts]
            server.wait_for_load(busy=4)
        for prompt, future in zip(prompts, futures, strict=True):
            plain = Outcome(pair.engine, prompt, Sampling(**sampling), max_tokens=32)
            assert future.result() == plain.tokens


def test_a_prompt_too_long_is_said_in_the_words_that_agents_look_for(server):
    long = [user("word " * 2000)]
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 1024 tokens"
    ) as error:
        server.chat(long, stream=True)
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 20\d\d tokens > 1023"
    ):
        server.anthropic.messages.create(model="local", messages=long, max_tokens=5)
    assert server.anthropic.messages.count_tokens(model="local", messages=long).input_tokens > 2000
