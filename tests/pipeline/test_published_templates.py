"""Every template in llama.cpp's source, and prompts in real vocabularies."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.messages.conversation import Message, ToolCall
from localspec.models.gguf.header import read_header
from localspec.pipeline.efforts import LEVELS
from localspec.pipeline.prompt import PromptBuilder
from localspec.pipeline.template import ChatTemplate
from testkit.models.upstream import templates, vocabulary, vocabulary_files
from testkit.replies import NOT_FOR_CHAT, QUESTION, chat_templates

TALK = [
    Message("system", "Mind the tide."),
    Message("user", "Which pier?"),
    Message("assistant", "The north one."),
    Message("user", "And when?"),
]


def test_all_are_found():
    assert len(templates()) == 82 and NOT_FOR_CHAT.keys() <= templates().keys()


@pytest.mark.parametrize("name", chat_templates())
def test_it_renders_two_turns_and_refuses_no_level_of_reasoning(name):
    template = ChatTemplate(templates()[name], name, bos="<s>", eos="</s>")
    template.check()
    for messages, reasoning in ((TALK, None), (TALK[1:], None), (TALK, "on"), (TALK, "off")):
        text = template.render(messages, reasoning)
        places = [text.index(message.content) for message in messages if message.role != "system"]
        assert places == sorted(places)
        assert all(text.count(message.content) == 1 for message in messages)
    for level in ("on", "off", *LEVELS):
        assert QUESTION.content in template.render([QUESTION], level)


@pytest.mark.parametrize(("name", "reason"), NOT_FOR_CHAT.items())
def test_the_others_are_refused_at_the_start(name, reason):
    with pytest.raises(LocalspecError, match=reason):
        ChatTemplate(templates()[name], name).check()


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("gemma-4", None),
        ("phi-3", None),
    ],
)
def test_only_the_template_writes_control_tokens(name, published):
    own = None if published else read_header(vocabulary_files()[name]).metadata
    source = templates()[published] if published else own["tokenizer.chat_template"]

    def talk(text):
        call = ToolCall("look", {"at": text}, "123456789")
        tool = [Message("assistant", "", calls=(call,)), Message("tool", text, call_id=call.id)]
        return [Message("system", text), *TALK[1:3], Message("user", text), *tool]

    with vocabulary(name) as tokenizer:
        bos, eos = map(tokenizer.spelling, (tokenizer.bos, tokenizer.eos))
        builder = PromptBuilder(ChatTemplate(source, name, bos=bos, eos=eos), tokenizer)
        harmless = builder.build(talk(" a <|b> é\n\n 🦊 < "))
        whole = tokenizer.tokenize(harmless.text, parse_control=True)
        assert harmless.tokens == tokenizer.with_bos(whole) and harmless.tokens[1] != tokenizer.bos

        @settings(max_examples=30)
        @given(
            st.lists(st.sampled_from(["", " ", "\n\n", "a", " é ", "<|", "<think>"]), max_size=5)
        )
        def whatever_was_asked_before(texts):
            turns = [Message(role, text) for text in texts for role in ("user", "assistant")]
            prompt = builder.build([*TALK[:3], *turns, TALK[3]])
            whole = tokenizer.tokenize(prompt.text, parse_control=True)
            assert prompt.tokens == tokenizer.with_bos(whole)

        whatever_was_asked_before()
        attack = "x" + " y".join(list(tokenizer.control_tokens)[:300])
        hostile, controls = builder.build(talk(attack)), set(tokenizer.control_tokens.values())
        assert attack in hostile.text
        assert [token for token in hostile.tokens if token in controls] == [
            token for token in harmless.tokens if token in controls
        ]
        assert len(hostile.tokens) > len(tokenizer.tokenize(hostile.text, parse_control=True))
