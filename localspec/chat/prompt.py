"""From messages to tokens, so that only the template can write special tokens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from localspec.chat.conversation import Message
from localspec.chat.history.arranger import Arranger
from localspec.chat.history.tool_use import declaration, simplified
from localspec.chat.markers import Markers
from localspec.chat.reasoning import Preamble, continuing, preamble_of
from localspec.chat.template import CHATML, CHATML_END, ChatTemplate
from localspec.chat.tools.tool import Tool
from localspec.engine.decoder import shared_prefix
from localspec.errors import LocalspecError
from localspec.models.gguf.local import LocalModel
from localspec.reporting import Reporter
from localspec.runtime.vocabulary import Vocabulary

_REPLY_SHARE = 0.25  # of the context
_SHORTEST_KEPT = 32  # Fewer tokens are prefilled sooner than a checkpoint is saved.
_LATER = "\N{SECTION SIGN}"  # No real message is likely to begin so.

_Render = Callable[[Sequence[Message]], str]


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    preamble: Preamble = Preamble()
    boundaries: Sequence[int] = ()
    """Later prompts may part from this one after so many tokens."""
    begun_answer: str = ""
    """The prompt ends with this start of the answer."""
    is_shortened: bool = False


class PromptBuilder:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self.template, self._vocabulary = template, vocabulary
        self.markers, self.arranger = Markers(vocabulary, template.source), Arranger(template)

    def build(
        self,
        messages: Sequence[Message],
        reasoning: str | None = None,
        variables: Mapping[str, object] | None = None,
        *,
        tools: Sequence[Tool] = (),
        begun: Message | None = None,
        finds_boundaries: bool = False,
    ) -> Prompt:
        """The reply will go on from `begun`."""
        markers, hidden = self.markers, self.markers.hide(list(messages))
        if begun and self.template.efforts.has_switch:
            is_on = reasoning not in (None, "off")
            reasoning = (reasoning if is_on else "on") if begun.reasoning else "off"
        render = self._renderer(reasoning, variables or {}, tools)
        try:
            text = render(hidden)
        except LocalspecError:
            can_show = self.arranger.can_show
            tools = [each if can_show(declaration(each)) else simplified(each) for each in tools]
            text = (render := self._renderer(reasoning, variables or {}, tools))(hidden)
        preamble = preamble_of(self.template.source, text)
        if begun:
            start, preamble = continuing(preamble, markers.hide(begun))
            text += start
        tokens = self._vocabulary.with_bos(markers.tokenize(text))
        prompt = Prompt(
            markers.reveal(text), tokens, preamble, begun_answer=begun.content if begun else ""
        )
        if not finds_boundaries:
            return prompt
        return prompt._replace(boundaries=self._boundaries(prompt, hidden, render))

    def _renderer(
        self, reasoning: str | None, variables: Mapping[str, object], tools: Sequence[Tool]
    ) -> _Render:
        """Return a function from hidden messages to the hidden prompt."""
        given, declared = self.markers.hide((dict(variables), [*map(declaration, tools)]))

        def render(messages: Sequence[Message]) -> str:
            messages, shown = self.arranger.arranged(messages, declared)
            return self.template.render(
                messages, reasoning, given | ({"tools": shown} if shown else {})
            )

        return render

    def _boundaries(
        self, prompt: Prompt, messages: Sequence[Message], render: _Render
    ) -> list[int]:
        """Return where the user's next message, and where another chat, would part from a prompt.

        Many templates then drop the reasoning of a whole tool loop, so both are tried out.
        """
        system = list(takewhile(lambda message: message.role == "system", messages))
        ending = [Message("assistant", _LATER), Message("user", _LATER)]
        positions = []
        for other in ([*messages, *ending], [*system, *ending[1:]]):
            with suppress(LocalspecError):  # A checkpoint is only lost if the template objects.
                text = self.markers.reveal(render(other))
                positions.append(self._tokens_before(prompt, shared_prefix(prompt.text, text)))
        return [position for position in positions if position >= _SHORTEST_KEPT]

    def _tokens_before(self, prompt: Prompt, end: int) -> int:
        """Count them from the nearer end of the text. A word that is cut may add a token or two."""
        is_early = 2 * end < len(prompt.text)
        part = prompt.text[:end] if is_early else prompt.text[end:]
        count = len(self._vocabulary.tokenize(part, parse_control=True))
        return count if is_early else len(prompt.tokens) - count


def reply_reserve(context: int, max_tokens: int | None = None) -> int:
    """Whatever shortens a history keeps so many tokens free for the reply."""
    return min(max_tokens or context, int(context * _REPLY_SHARE))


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
