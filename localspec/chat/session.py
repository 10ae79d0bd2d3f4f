"""A conversation with a loaded pair: prompts that fit the context, and replies that are kept."""

from bisect import bisect_left
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cache, partial

from localspec.chat.library import recent_answers
from localspec.engine.events import Event, Finished, Piece, Statistics, Step
from localspec.engine.request import Request
from localspec.engine.spec_decode.drafter import GAP
from localspec.errors import PromptTooLongError
from localspec.llm.pair import Pair
from localspec.messages.conversation import Conversation, Turn
from localspec.pipeline.output import OutputParser, joined
from localspec.pipeline.prompt import (
    LATER_MESSAGE,
    Prompt,
    fits,
    open_prompts,
    reply_reserve,
    warn_of_missing_switch,
)
from localspec.reporting import Reporter

Cancelled = Callable[[], bool]
Events = Generator[Event, None, None]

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
        self.on_change: Callable[[Conversation], None] = lambda conversation: None
        """It gets the conversation with each question as its reply begins, and again as it ends."""
        self._reporter = reporter
        self._retries = 0
        self._prompts, self._template_stop = open_prompts(
            pair.target, pair.vocabulary, template, reasoning, reporter, pair.projector
        )
        self._request, self._reasoning = request, reasoning

    def configure(self, request: Request, reasoning: str | None) -> None:
        if reasoning != self._reasoning:
            self._prompts.template.check(reasoning)
            warn_of_missing_switch(self._prompts.template, reasoning, self._reporter)
        self._request, self._reasoning = request, reasoning

    def send(self, question: str | Turn, cancelled: Cancelled = lambda: False) -> Events:
        """The turn joins the conversation when its reply ends, for whatever reason."""
        self._retries = 0
        asked = Turn(question) if isinstance(question, str) else question
        return self._answer(self.conversation, asked, cancelled)

    def retry(self, cancelled: Cancelled = lambda: False) -> Events:
        """Answer the last question again. The old answer stays until there is a new one."""
        *earlier, last = self.conversation.turns
        self._retries += 1
        forgotten = min(self.conversation.forgotten, len(earlier))
        before = Conversation(self.conversation.system, earlier, forgotten)
        return self._answer(before, last, cancelled)

    def next_prompt(self) -> list[int]:
        """Return tokens that begin as the next question's prompt will, if no turn is dropped."""
        conversation = self.conversation
        return self._build(conversation, Turn(LATER_MESSAGE), conversation.forgotten).tokens

    def recall_saved_chats(self) -> None:
        """Let lookup draft from the answers of the latest saved chats."""
        if self.pair.engine.on_reply:
            tokenize = partial(self.pair.vocabulary.tokenize, parse_control=False)
            tokens = [
                each for text in reversed(recent_answers()) for each in (GAP, *tokenize(text))
            ]
            self.pair.engine.on_reply((), tokens, self._request.cache_salt)

    def _answer(self, before: Conversation, asked: Turn, cancelled: Cancelled) -> Events:
        # Not a generator, so that a prompt that cannot be made fails before anything is drawn.
        prompt, forgotten = self._fit(before, asked)
        if forgotten > before.forgotten:
            count = forgotten - before.forgotten
            turns = "turn" if count == 1 else f"{count} turns"
            self._reporter.notice(
                f"The context is full: dropped the oldest {turns} from what the model sees."
            )
        if not self._retries:
            self.on_change(replace(before, turns=[*before.turns, asked]))
        return self._stream(replace(before, forgotten=forgotten), asked, prompt, cancelled)

    def _stream(
        self, before: Conversation, asked: Turn, prompt: Prompt, cancelled: Cancelled
    ) -> Events:
        request, pieces = self._request, list[Piece]()
        if (seed := request.sampling.seed) is not None:  # A retry should not repeat itself.
            request = replace(
                request, sampling=replace(request.sampling, seed=seed + self._retries)
            )
        request = replace(
            request,
            stop=request.stop + self._template_stop,
            parser=partial(OutputParser, prompt.preamble),
            images=prompt.images,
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
            answer, reasoning = (joined(pieces, reasoning=each) for each in (False, True))
            if answer or not self._retries:
                turn = replace(asked, answer=answer, reasoning=reasoning)
                self.conversation = replace(before, turns=[*before.turns, turn])
                self.on_change(self.conversation)

    def _build(self, conversation: Conversation, asked: Turn, skip: int) -> Prompt:
        messages = conversation.messages_for(asked, skip=skip)
        return self._prompts.build(messages, self._reasoning, context=self.pair.config.ctx)

    def _fit(self, conversation: Conversation, asked: Turn) -> tuple[Prompt, int]:
        build = cache(partial(self._build, conversation, asked))
        context, skip = self.pair.config.ctx, conversation.forgotten
        room = context - reply_reserve(context, self._request.max_tokens)
        if fits(build, skip, room):
            return build(skip), skip

        last = len(conversation.turns)
        if (shortest := len(build(last).tokens)) >= context:
            raise PromptTooLongError(shortest, context)
        # The latest turn is worth more than the slack, so it goes only if it really has to.
        if skip < last and fits(build, last - 1, room):
            last -= 1
        slack = context * _SHARE_AFTER_DROPPING
        skip = bisect_left(range(last), True, skip, key=lambda n: fits(build, n, slack))
        return build(skip), skip
