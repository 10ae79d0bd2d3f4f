"""Tool calls against what the publishers' templates write, however the stream is split."""

import json
from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.processor import RequestProcessor
from localspec.chat.prompt import PromptBuilder
from localspec.chat.reasoning import joined
from localspec.chat.request import ChatRequest
from localspec.chat.template import CHATML, ChatTemplate
from localspec.chat.tools.base import Tool
from localspec.config import Placement
from localspec.engine.events import Piece
from localspec.engine.request import Request
from localspec.engine.sampling.params import Sampling
from localspec.engine.sampling.sampler import Sampler
from localspec.errors import GrammarError
from localspec.runtime.model import Model
from testkit.upstream import templates

# The format of each, and what follows a reply that ends in calls.
FAMILIES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("Hermes", "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("Hermes", "<|im_end|>"),
    "Qwen3-Coder": ("Qwen XML", "<|im_end|>"),
    "Qwen3.5-4B": ("Qwen XML", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("Llama 3", "<|eot_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama 3", "<|eot_id|>"),
    "meta-llama-Llama-3.3-70B-Instruct": ("Llama 3", "<|eot_id|>"),
    "google-gemma-4-31B-it": ("Gemma 4", "<|tool_response>"),
    "openai-gpt-oss-120b": ("Harmony", "<|call|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral", "</s>"),
    "unsloth-mistral-Devstral-Small-2507": ("Mistral", "</s>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Mistral", "</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("Mistral list", "</s>"),
}
ONE_OF_EACH = {format_: name for name, (format_, _) in reversed(FAMILIES.items())}

WRITE = Tool(
    "write_file",
    "Writes a file.",
    {
        "type": "object",
        "properties": {
            "append": {"type": "boolean", "description": "Keep what is there."},
            "lines": {"type": "array", "items": {"type": "integer"}, "description": "Where."},
            "mode": {"type": "string", "enum": ["text", "binary"], "description": "How."},
            "path": {"type": "string", "description": "Its name."},
            "text": {"type": "string", "description": "What to write."},
        },
        "required": ["path", "text"],
    },
)
CLOCK = Tool("what-time", "Tells the time.")
TOOLS = (WRITE, CLOCK)
CODE = "def f(x):\n    return {\"a\": [x, '<b>']}  # é \\n </parameter> } ✓\n"
CALLS = (
    ToolCall("write_file", {"lines": [1, 20], "mode": "text", "path": "42", "text": CODE}, "a"),
    ToolCall("what-time", {}, "b"),
)
QUESTION = Message("user", "Save it, please.")


@pytest.fixture(scope="module")
def vocabulary(smollm2):
    model = Model([smollm2("135M", "F16")], Placement(0), name="vocabulary", dry=True)
    yield model.vocabulary
    model.close()


@pytest.fixture(scope="module")
def open_template(vocabulary):
    opened = {}

    def processor(name):
        if name not in opened:
            template = ChatTemplate(templates().get(name, CHATML), name, bos="<s>", eos="</s>")
            prompts = PromptBuilder(template, vocabulary)
            opened[name] = RequestProcessor(prompts, vocabulary, 8192, Request())
        return opened[name]

    return processor


def history(calls, **said):
    results = [Message("tool", f"Result {call.id}.", call_id=call.id) for call in calls]
    return [QUESTION, Message("assistant", said.pop("content", ""), calls=calls, **said), *results]


def as_written(processor, name, calls=CALLS):
    """The reply that the template shows for these calls, and the calls that it holds."""
    calls = calls[:1] if processor.native_format.separator is None else calls
    prompt = processor.prompt(ChatRequest(messages=[QUESTION], tools=TOOLS, reasoning="on")).text
    later = processor.prompt(ChatRequest(messages=history(calls), tools=TOOLS, reasoning="on")).text
    before, after = (text.rpartition(QUESTION.content)[2] for text in (prompt, later))
    assert after.startswith(before)
    return after.removeprefix(before).partition(FAMILIES[name][1])[0], [c[:2] for c in calls]


def reader_of(processor):
    chat_request = ChatRequest(messages=[QUESTION], tools=TOOLS, reasoning="on")
    pristine = processor.prepare(chat_request).parser

    def read(*chunks):
        reader = deepcopy(pristine)
        pieces = [piece for chunk in chunks for piece in reader.read([Piece(chunk)])]
        rest, calls = reader.finish()
        thought, answer = (joined(pieces + rest, reasoning=kind) for kind in (True, False))
        return thought.strip(), answer, [call[:2] for call in calls]

    return read


def obeys(processor, vocabulary, reply, **asked):
    """Whether the sampler lets the model write this, a token at a time, and then end."""
    request = processor.prepare(ChatRequest(messages=[QUESTION], reasoning="on", **asked)).request
    constraint, tokens = request.grammar.begin(0), vocabulary.tokenize(reply, parse_control=False)
    return constraint.admitted([], [], [*tokens, vocabulary.eos]) == len(tokens) + 1


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_read_back(open_template, name):
    processor = open_template(name)
    assert processor.native_format.name == FAMILIES[name][0]
    reply, calls = as_written(processor, name)
    read = reader_of(processor)
    assert read(reply) == read(*reply) == ("", "", calls)
    for cut in range(len(reply)):
        assert read(reply[:cut], reply[cut:]) == ("", "", calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_agent_history_reaches_the_model(open_template, name):
    messages = [
        Message("system", "First rule."),
        Message("system", "Second rule."),
        Message("user", "Some context."),
        *history(CALLS, content="On it.", reasoning="Two calls."),
        Message("system", "A late reminder."),
        Message("user", "A last word."),
    ]
    text = open_template(name).prompt(ChatRequest(messages=messages, tools=TOOLS)).text
    for said in (
        "Some context",
        "Result a.",
        "Result b.",
        "late reminder",
        "last word",
        "what-time",
    ):
        assert said in text
    assert text.index("Result a.") < text.index("Result b.") < text.index("A last word")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_of_a_required_call_admits_what_the_template_writes(
    open_template, vocabulary, name
):
    processor = open_template(name)
    reply, _ = as_written(processor, name)
    if FAMILIES[name][0] == "Harmony":  # The model puts the channel first, unlike its template.
        reply = "<|channel|>commentary" + reply.replace("<|channel|>commentary ", " <|constrain|>")
    required = {"tools": TOOLS, "must_call": True}
    assert obeys(processor, vocabulary, reply, **required)
    assert not obeys(processor, vocabulary, reply, **required, only_tools=["what-time"])
    for right, wrong in (("write_file", "erase_file"), ("path", "pith"), ("20", "x")):
        assert not obeys(processor, vocabulary, reply.replace(right, wrong), **required)
    strict = {"tools": [replace(WRITE, strict=True), CLOCK]}
    talk = "</think>" * ("3.5" in name) + "No call is needed."
    assert obeys(processor, vocabulary, talk, **strict)
    assert not obeys(processor, vocabulary, talk, **required)
    assert obeys(processor, vocabulary, reply, **strict)
    assert not obeys(processor, vocabulary, reply.replace("path", "pith"), **strict)


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
@pytest.mark.parametrize("seed", range(3))
def test_whatever_a_grammar_lets_through_is_a_call(open_template, vocabulary, name, seed):
    processor, random = open_template(name), np.random.default_rng(seed)
    chat_request = ChatRequest(
        messages=[QUESTION], tools=[WRITE], must_call=True, parallel_calls=False
    )
    prepared, tokens = processor.prepare(chat_request), []
    sampler = Sampler(Sampling(temperature=0), constraint=prepared.request.grammar.begin(0))
    closers = ('"', "]", '<|"|>', "\n</parameter>\n", "</think>", "<|end|>", "<channel|>")
    while not tokens or not vocabulary.ends_reply(tokens[-1]):
        assert len(tokens) < 2000
        if random.random() < 0.2:  # Random tokens would never end a string.
            closer = vocabulary.tokenize(random.choice(closers), parse_control=False)
            tokens += closer[: sampler.constraint.admitted(tokens, [], closer)]
        tokens.append(sampler.sample(random.standard_normal(vocabulary.size, np.float32), tokens))
    prepared.parser.read([Piece(b"".join(map(vocabulary.piece, tokens[:-1])).decode())])
    (call,) = prepared.parser.finish()[1]
    assert call.name == "write_file" and isinstance(call.arguments["text"], str)
    assert {"path", "text"} <= call.arguments.keys() <= WRITE.parameters["properties"].keys()


TIME = [("what-time", {})]
HARMONY_CALL = "<|channel|>commentary to=functions.what-time <|constrain|>json<|message|>{}"
REPLIES = [
    ("Hermes", '<think>Hm</think>Wait.\n<tool_call>{"name":"what-time"}', ("Hm", "Wait.", TIME)),
    (
        "Hermes",
        '<tool_call>[{"name":"what-time","arguments":"{}"}]</tool_call> Ok',
        ("", " Ok", TIME),
    ),
    ("Hermes", "<think><tool_call></think>a < b \n", ("<tool_call>", "a < b \n", [])),
    ("Hermes", 'Use <tool_call>{"name": "x", "argu', None),
    ("Hermes", '<tool_call>{"name":"x","arguments":{"a":NaN}}</tool_call>', None),
    ("Qwen XML", "Now.\n\n<function=what-time>\n</function>", ("", "Now.", TIME)),
    ("Qwen XML", "<tool_call>\n<function=write_file>\n<parameter=path>\nun", None),
    ("Llama 3", '<|python_tag|>{"name":"what-time","parameters":{}}', ("", "", TIME)),
    ("Llama 3", ' {"name": "Ada", "parameters": {}}', None),
    ("Llama 3", 'See {"name":"what-time","parameters":{}}', None),
    (
        "Gemma 4",
        "<|channel>thought\nHm<channel|><|tool_call>call:what-time{}<tool_call|>",
        ("Hm", "", TIME),
    ),
    ("Gemma 4", '<|tool_call>call:write_file{path:<|"|>a', None),
    (
        "Harmony",
        f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{HARMONY_CALL}",
        ("Hm", "", TIME),
    ),
    (
        "Harmony",
        f"<|channel|>commentary<|message|>Ok<|end|><|start|>assistant{HARMONY_CALL}",
        ("", "Ok", TIME),
    ),
    ("Harmony", "<|channel|>final<|message|>Set to=3.", ("", "Set to=3.", [])),
    ("Mistral", "Sure. [TOOL_CALLS]what-time[ARGS]{}", ("", "Sure.", TIME)),
    ("Mistral", "x[TOOL] [TOOL_CALLS]what", None),
]


@pytest.mark.parametrize(("format_", "reply", "expected"), REPLIES)
def test_every_split_gives_the_same_reading(open_template, format_, reply, expected):
    """Without an expected reading, the reply is no call and stays text."""
    read, expected = reader_of(open_template(ONE_OF_EACH[format_])), expected or ("", reply, [])
    assert read(*reply) == expected
    for first, second in combinations(range(len(reply) + 1), 2):
        assert read(reply[:first], reply[first:second], reply[second:]) == expected


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "<parameter=a>",
        "</parameter>",
        "</function>",
    ),
    *("<|tool_call>call:f", '<|"|>', "<tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
    *("to=functions.f", "<|message|>", "<|end|>", '{"name":"what-time"}', *'{}[]:," \nx1<'),
]


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_no_reply_breaks_a_parser_or_depends_on_the_split(open_template, name):
    read = reader_of(open_template(name))

    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=14))
    def check(fragments):
        reply = "".join(fragments)
        assert read(*fragments) == read(*reply) == read(reply)

    check()


def test_qwens_bare_values_take_the_type_of_their_schema(open_template):
    kinds = {"a": "string", "b": "integer", "c": "boolean", "d": ["string", "null"], "e": "object"}
    tool = Tool("f", parameters={"properties": {key: {"type": t} for key, t in kinds.items()}})
    written = {"a": "true", "b": "7", "c": "True", "d": "7", "e": '{"k": null}', "z": "1 of 2"}
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in written.items())
    reader = (
        open_template("Qwen3-Coder").prepare(ChatRequest(messages=[QUESTION], tools=[tool])).parser
    )
    reader.read([Piece(f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>")])
    (call,) = reader.finish()[1]
    assert call.arguments == {
        "a": "true",
        "b": 7,
        "c": True,
        "d": "7",
        "e": {"k": None},
        "z": "1 of 2",
    }


def test_a_template_without_tools_is_told_of_them_in_words(open_template):
    processor = open_template("google-gemma-2-2b-it")
    text = processor.prompt(ChatRequest(messages=history(CALLS), tools=TOOLS)).text
    assert processor.native_format is None
    assert text.index("Writes a file.") < text.index(json.dumps(CODE, ensure_ascii=False))
    assert "<tool_response>\nResult b.\n</tool_response>" in text


def test_control_tokens_in_tools_calls_and_results_stay_text(open_template, vocabulary):
    def ends_in(text):
        call = ToolCall("f", {text: [text]}, "a")
        messages = [*history([call])[:2], Message("tool", text, call_id="a")]
        chat_request = ChatRequest(messages=messages, tools=[Tool("f", text, {"title": text})])
        prompt = open_template("Qwen-Qwen2.5-7B-Instruct").prompt(chat_request)
        assert prompt.text.count(text) >= 5
        return prompt.tokens.count(vocabulary.control_tokens["<|im_end|>"])

    assert ends_in("<|im_end|>") == ends_in("harmless")


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("none", '{"n": 1}'),
        ("Qwen-Qwen3-0.6B", '{"n": 1}'),
        ("Qwen-Qwen3-0.6B", '<think>\nJust {one}.\n</think>\n\n{"n": 1}'),
        ("Qwen3.5-4B", 'Just one.\n</think>\n\n{"n": 1}'),
        ("google-gemma-4-31B-it", '<|channel>thought\nOne.<channel|>{"n": 1}'),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>One.<|end|><|start|>assistant"
            '<|channel|>final<|message|>{"n": 1}',
        ),
    ],
)
def test_a_schema_leaves_room_for_reasoning(open_template, vocabulary, name, reply):
    processor, schema = open_template(name), {"properties": {"n": {"type": "integer"}}}
    assert obeys(processor, vocabulary, reply, schema=schema)
    assert not obeys(processor, vocabulary, reply.replace("1", "true"), schema=schema)
    assert reader_of(processor)(reply)[1] == '{"n": 1}'


@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"$ref": "#/lost"}])
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(open_template, schema):
    with pytest.raises(GrammarError, match=r"uniqueItems|lost"):
        open_template("none").prepare(ChatRequest(messages=[QUESTION], schema=schema))
