"""A conversation with a loaded pair: prompts that fit the context, and replies that are kept."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from localspec.chat.conversation import Conversation, Turn
from localspec.chat.output import OutputParser, joined
from localspec.chat.prompt import Prompt, open_prompts, reply_reserve
from localspec.chat.saved import recent_answers
from localspec.engine.events import Event, Finished, Piece, Statistics, Step
from localspec.engine.request import Request
from localspec.engine.spec_decode.drafter import GAP
from localspec.errors import PromptTooLongError
from localspec.llm.pair import Pair
from localspec.reporting import Reporter

Cancelled = Callable[[], bool]

# Dropping a turn makes the model read all later ones again, so it is done seldom and by a lot.
_SHARE_AFTER_DROPPING = 0.5


class ChatSession:
    def __init__(
        self,
        pair: Pair,
        request: Request,
        reporter: Reporter,
        *,
        system: str | None = None,
        reasoning: str | None = None,
        template: tuple[str, str] | None = None,
    ) -> None:
        """`template` is the (source, origin) of one to use in place of the model's own."""
        self.pair = pair
        self.conversation = Conversation(system)
        self.statistics: list[Statistics] = []
        self._reporter = reporter
        self._reasoning = reasoning
        self._retries = 0
        self._prompts, stop = open_prompts(
            pair.target, pair.vocabulary, template, reasoning, reporter
        )
        self._request = replace(request, stop=request.stop + stop)

    def send(self, question: str, cancelled: Cancelled = lambda: False) -> Iterator[Event]:
        """The turn joins the conversation when its reply ends, for whatever reason."""
        self._retries = 0
        return self._answer(self.conversation, question, cancelled)

    def retry(self, cancelled: Cancelled = lambda: False) -> Iterator[Event]:
        """Answer the last question again. The old answer stays until there is a new one."""
        *earlier, last = self.conversation.turns
        self._retries += 1
        forgotten = min(self.conversation.forgotten, len(earlier))
        before = Conversation(self.conversation.system, earlier, forgotten)
        return self._answer(before, last.question, cancelled)

    def recall_saved_chats(self) -> None:
        """Let lookup draft from the answers of the latest saved chats."""
        if self.pair.engine.on_reply:
            tokenize = partial(self.pair.vocabulary.tokenize, parse_control=False)
            tokens = [
                each for text in reversed(recent_answers()) for each in (GAP, *tokenize(text))
            ]
            self.pair.engine.on_reply((), tokens, self._request.cache_salt)

    def _answer(self, before: Conversation, question: str, cancelled: Cancelled) -> Iterator[Event]:
        # Not a generator, so that a prompt that cannot be made fails before anything is drawn.
        prompt, forgotten = self._fit(before, question)
        if forgotten > before.forgotten:
            count = forgotten - before.forgotten
            turns = "turn" if count == 1 else f"{count} turns"
            self._reporter.notice(
                f"The context is full: dropped the oldest {turns} from what the model sees."
            )
        return self._stream(replace(before, forgotten=forgotten), question, prompt, cancelled)

    def _stream(
        self, before: Conversation, question: str, prompt: Prompt, cancelled: Cancelled
    ) -> Iterator[Event]:
        request = self._request
        if (seed := request.sampling.seed) is not None:  # A retry should not repeat itself.
            request = replace(
                request, sampling=replace(request.sampling, seed=seed + self._retries)
            )
        request, pieces = (
            replace(request, parser=partial(OutputParser, prompt.preamble)),
            list[Piece](),
        )
        try:
            for event in self.pair.engine.generate(prompt.tokens, request, cancelled):
                if isinstance(event, Step | Finished):
                    pieces += event.pieces
                if isinstance(event, Finished):
                    self.statistics.append(event.statistics)
                    self.pair.note_reply(event.statistics)
                yield event
        finally:
            turn = Turn(question, joined(pieces, reasoning=False), joined(pieces, reasoning=True))
            if turn.answer or not self._retries:
                self.conversation = replace(before, turns=[*before.turns, turn])

    def _fit(self, conversation: Conversation, question: str) -> tuple[Prompt, int]:
        @cache
        def build(skip: int) -> Prompt:
            messages = conversation.messages_for(question, skip=skip)
            return self._prompts.build(messages, self._reasoning)

        context, skip = self.pair.config.ctx, conversation.forgotten
        reserve = reply_reserve(context, self._request.max_tokens)
        prompt = build(skip)
        if len(prompt.tokens) + reserve <= context:
            return prompt, skip

        last = len(conversation.turns)
        if (shortest := len(build(last).tokens)) >= context:
            raise PromptTooLongError(shortest, context)
        # The latest turn is worth more than the slack, so it goes only if it really has to.
        if skip < last and len(build(last - 1).tokens) + reserve <= context:
            last -= 1
        slack = context * _SHARE_AFTER_DROPPING
        skip = bisect_left(range(last), True, skip, key=lambda n: len(build(n).tokens) <= slack)
        return build(skip), skip
