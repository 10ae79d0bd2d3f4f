"""How each family marks its reasoning, and where a prompt leaves the reply."""

from dataclasses import replace
from typing import NamedTuple

from localspec.messages.conversation import Message

_THINK, _THOUGHT = "<think>", "<|channel>thought"
# What opens reasoning, and what then closes it.
BRACKETS = {
    _THINK: "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    _THOUGHT: "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
# These come before gpt-oss's answer.
_SPEAKER, _FINAL = "<|start|>assistant", "<|channel|>final<|message|>"


class Preamble(NamedTuple):
    """This says what may precede the answer. All is empty if the model does not reason."""

    opener: str = ""
    closer: str = ""
    is_open: bool = False
    """The prompt has begun the reasoning."""
    after_closer: str = ""
    before_answer: str = ""
    is_continued: bool = False
    """The prompt ends with the client's own text: in the reasoning if that is open, and otherwise
    in the answer."""


def preamble_of(template: str, prompt: str) -> Preamble:
    ending, framing = prompt.rstrip(), (_SPEAKER, _FINAL) if _FINAL in template else ("", "")
    opened = [opener for opener in BRACKETS if ending.endswith(opener)]
    known = [opener for opener in BRACKETS if opener in template]
    if not (opened or known) or (not opened and ending.endswith(tuple(BRACKETS.values()))):
        return Preamble()
    opener = (opened or known)[0]
    return Preamble(opener, BRACKETS[opener], bool(opened), *framing)


def continuing(preamble: Preamble, begun: Message) -> tuple[str, Preamble]:
    """Return the start of a reply as the model would have written it, and where that leaves it."""
    opener, closer = preamble.opener or _THINK, preamble.closer or BRACKETS[_THINK]
    gap = "\n" if opener in (_THINK, _THOUGHT) else ""
    text = begun.reasoning
    if begun.reasoning and not preamble.is_open:
        text = opener + gap + text
    if not begun.content:
        return text, preamble._replace(
            opener=opener, closer=closer, is_open=True, is_continued=True
        )
    if preamble.is_open or begun.reasoning:
        blank_line = "\n\n" if opener == _THINK else ""
        text = text.removesuffix(gap) + gap + closer + blank_line + preamble.after_closer
    return text + preamble.before_answer + begun.content, Preamble(is_continued=True)


def with_reasoning_apart(message: Message, *, may_be_open: bool = False) -> Message:
    """Some clients send the reasoning back in its markers, at the start of the answer."""
    text = message.content.lstrip()
    opener = next(filter(text.startswith, BRACKETS), None)
    if message.role != "assistant" or opener is None:
        return message
    thought, closer, answer = text.removeprefix(opener).lstrip().partition(BRACKETS[opener])
    if not closer and not may_be_open:
        return message
    answer = answer.lstrip().removeprefix(_SPEAKER).removeprefix(_FINAL)
    return replace(message, content=answer, reasoning=message.reasoning + thought)
