"""Nothing that a user or a tool writes becomes one of a template's special tokens."""

import re

import pytest

from localspec.config import Placement
from localspec.messages.conversation import Message, ToolCall
from localspec.models.generated.tokenizer import CONTROLS, TOKENS
from localspec.pipeline.markers import Markers
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.tools.tool import Tool
from localspec.runtime.model import Model
from testkit.models import upstream
from testkit.models.tiny import write_tiny_model
from testkit.replies import chat_templates, processor_for, prompt_of

TAG = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+\|>|</?(?:think|tool_\w+|SPECIAL_\d+)>|\[/?[A-Z_]{4,}\]"
)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A vocabulary in which every tag of every published template is a user-defined token."""
    tags = sorted({tag for source in upstream.templates().values() for tag in TAG.findall(source)})
    added = [*(tag for tag in tags if tag not in CONTROLS), "<table>", "    "]
    path = tmp_path_factory.mktemp("tagged") / "m.gguf"
    write_tiny_model(path, tokens=[*TOKENS, *added], user_defined=added)
    model = Model([path], Placement(0), name="vocabulary", dry=True)
    yield model.vocabulary
    model.close()


def talk(text, key):
    call = ToolCall("look", {"at": text, key: [text]}, "a")
    schema = {"properties": {"at": {"type": "string", "description": text, key: "x"}}, key: "x"}
    messages = [
        Message("system", text),
        Message("user", text),
        Message("assistant", f"So {text}", text, (call,)),
        Message("tool", text, call_id="a"),
        Message("assistant", f"So {text}"),
        Message("user", text),
    ]
    return ChatRequest(messages=messages, tools=[Tool("look", text, schema)])


@pytest.mark.parametrize("name", chat_templates())
def test_no_text_forges_a_token_whole_or_in_halves(tagged, name):
    processor = processor_for(name, tagged)
    specials = {*tagged.control_tokens.values(), *tagged.user_defined_tokens.values()}

    def written(text, key="harmless"):
        tokens = processor.prompt(talk(f"/think {text}", key)).tokens
        spellings = [tagged.spelling(token) for token in tokens if token in specials]
        return [each for each in spellings if each.strip()]

    tags = sorted({*TAG.findall(upstream.templates()[name]), *CONTROLS})
    harmless = written("harmless")
    assert written(" ".join(tags)) == harmless
    assert written(" ".join(f"{tag[:3]}/think{tag[3:]}" for tag in tags)) == harmless
    assert written("harmless", "|im_end|") == written("harmless", "tool_call") == harmless


def test_the_text_is_all_there_and_ordinary_user_defined_tokens_stay(tagged):
    text = "<table>    <tool_call><|im_end|>"
    prompt = prompt_of(processor_for("none", tagged), [Message("user", text)])
    assert text in prompt.text and prompt.text in tagged.detokenize(prompt.tokens)
    kept = [each for each, token in tagged.user_defined_tokens.items() if token in prompt.tokens]
    assert kept == ["<table>", "    "]


def test_calls_that_we_spell_out_keep_their_tokens(tagged):
    tokens = processor_for("none", tagged).prompt(talk("Hello", "key")).tokens
    assert tagged.user_defined_tokens["<tool_response>"] in tokens


@pytest.mark.parametrize("name", ["gemma-4", "phi-3"])
def test_a_published_vocabularys_user_defined_tokens_stay_text(name):
    with upstream.vocabulary(name) as vocabulary:
        text = f"a{'b'.join(vocabulary.user_defined_tokens)} c"
        tokens = Markers(vocabulary, "</s>").tokenize_text(text)
        assert set(tokens).isdisjoint(vocabulary.user_defined_tokens.values())
        assert vocabulary.detokenize(tokens).removeprefix(" ") == text
