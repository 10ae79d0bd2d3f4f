"""From messages to tokens, so that only the template can write control tokens."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.template import CHATML, CHATML_END, ChatTemplate
from localspec.errors import LocalspecError
from localspec.models.gguf.local import LocalModel
from localspec.reporting import Reporter
from localspec.runtime.vocabulary import Vocabulary

_SHORTEST_KEPT = 32  # Fewer tokens are prefilled sooner than a checkpoint is saved.


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    boundaries: Sequence[int] = ()
    """Later prompts may part from this one after so many tokens."""


class PromptBuilder:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self.template = template
        self._vocabulary = vocabulary
        spellings = sorted(vocabulary.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        # While the template runs, a control token in a message is hidden as MARK, its id, MARK.
        self._mark = f"x{secrets.token_hex(8)}x"
        self._hidden = re.compile(rf"{self._mark}(\d+){self._mark}")
        self._control_ids = set(vocabulary.control_tokens.values())
        self._last = Prompt("", [])

    def build(
        self,
        messages: Sequence[Message],
        reasoning: str | None = None,
        variables: Mapping[str, object] | None = None,
        prefill: str = "",
    ) -> Prompt:
        """`prefill` is the beginning of the reply."""
        vocabulary, hidden = self._vocabulary, self._hide(list(messages))
        text = self.template.render(hidden, reasoning, self._hide(variables)) + self._hide(prefill)
        if self._mark not in text:
            tokens = self._tokenize(text)
        else:
            # Splitting leaves the template's control tokens at the odd places.
            tokens = [
                token
                for place, part in enumerate(self._control.split(text))
                for token in vocabulary.tokenize(self._reveal(part), parse_control=place % 2 == 1)
            ]
        return Prompt(self._reveal(text), vocabulary.with_bos(tokens))

    def boundaries(
        self,
        prompt: Prompt,
        messages: Sequence[Message],
        reasoning: str | None,
        variables: Mapping[str, object],
    ) -> list[int]:
        """Return where the user's next message, and where another chat, would part from a prompt.

        Many templates then drop the reasoning of a whole tool loop, so both are tried out.
        """
        system = list(takewhile(lambda message: message.role == "system", messages))
        ending = [Message("assistant", self._mark), Message("user", self._mark)]
        positions = []
        for other in ([*messages, *ending], [*system, *ending[1:]]):
            with suppress(LocalspecError):  # A checkpoint is only lost if the template objects.
                text = self.template.render(other, reasoning, variables)
                positions.append(self._tokens_before(prompt, _shared_characters(prompt.text, text)))
        return [position for position in positions if position >= _SHORTEST_KEPT]

    def _tokens_before(self, prompt: Prompt, end: int) -> int:
        """Count them from the nearer end of the text. A word that is cut may add a token or two."""
        is_early = 2 * end < len(prompt.text)
        part = prompt.text[:end] if is_early else prompt.text[end:]
        count = len(self._vocabulary.tokenize(part, parse_control=True))
        return count if is_early else len(prompt.tokens) - count

    def _tokenize(self, text: str) -> list[int]:
        """Tokenise the text as a whole would be, although a long chat pays only for its new part.

        llama.cpp treats what lies between control tokens apart, so the last prompt's tokens hold up
        to any of them that the two texts share. One more is left as a margin.
        """
        last, ids = self._last, self._vocabulary.control_tokens
        spelled = list(self._control.finditer(last.text))
        places = [at for at, token in enumerate(last.tokens) if token in self._control_ids]
        shared = bisect_left(spelled, True, key=lambda c: not text.startswith(last.text[: c.end()]))
        kept, start = list[int](), 0
        if shared > 1 and [ids[each[0]] for each in spelled] == [last.tokens[at] for at in places]:
            kept, start = last.tokens[: places[shared - 2]], spelled[shared - 2].start()
        tokens = kept + self._vocabulary.tokenize(text[start:], parse_control=True)
        self._last = Prompt(text, list(tokens))
        return tokens

    def _hide(self, value: Any) -> Any:
        match value:
            case str():
                ids, mark = self._vocabulary.control_tokens, self._mark
                return self._control.sub(lambda found: f"{mark}{ids[found[0]]}{mark}", value)
            case Message():
                return Message(**self._hide(vars(value)))
            case ToolCall():
                return ToolCall(*map(self._hide, value))
            case dict():
                return {self._hide(key): self._hide(each) for key, each in value.items()}
            case list() | tuple():
                return type(value)(map(self._hide, value))
        return value

    def _reveal(self, text: str) -> str:
        return self._hidden.sub(lambda found: self._vocabulary.spelling(int(found[1])), text)


def _shared_characters(first: str, second: str) -> int:
    ends = range(1, len(first) + 1)
    return bisect_left(ends, True, key=lambda end: not second.startswith(first[:end]))


def open_prompts(
    target: LocalModel,
    vocabulary: Vocabulary,
    chosen: tuple[str, str] | None,
    reasoning: str | None,
    reporter: Reporter,
) -> tuple[PromptBuilder, tuple[str, ...]]:
    """Also return the stop strings that replies need. `chosen` is a template's (source, origin)."""
    source, origin = chosen or (target.chat_template, target.name)
    stop = (CHATML_END,) if source is None else ()
    if source is None:
        reporter.notice(
            f"{target.name} has no chat template, so ChatML is used. --chat-template FILE "
            "gives another."
        )
        source = CHATML
    bos, eos = vocabulary.spelling(vocabulary.bos), vocabulary.spelling(vocabulary.eos)
    template = ChatTemplate(source, origin, bos=bos, eos=eos)
    template.check(reasoning)
    if reasoning and not template.obeys(reasoning):
        switch = "reasoning levels" if template.obeys("on") else f"--reasoning {reasoning}"
        reporter.notice(f"The chat template of {origin} has no switch for {switch}.")
    return PromptBuilder(template, vocabulary), stop
