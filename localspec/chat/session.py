"""A conversation with a model: each question goes out with the history, and its reply is kept."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from localspec.engine.events import Cancelled, Events, Finished, Piece, Started, Statistics, Step
from localspec.messages.conversation import Conversation, Turn
from localspec.pipeline.output import as_message
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.schemas.reading import Schema
from localspec.reporting import Reporter
from localspec.sampling import Settings

Generate = Callable[[ChatRequest, Cancelled], Events]
"""A session needs only this function of a model, so the model may be in another process."""


class ChatSession:
    def __init__(self, generate: Generate, settings: Settings, reporter: Reporter) -> None:
        self.conversation, self.settings = Conversation(), settings
        self.schema: Schema | None = None
        self.may_store = True
        self.statistics: list[Statistics] = []
        self.on_change: Callable[[Conversation], None] = lambda conversation: None
        """This callback gets the conversation as each reply begins, and again as the reply ends."""
        self._generate, self._reporter, self._retries = generate, reporter, 0

    def send(self, question: str | Turn, cancelled: Cancelled = lambda: False) -> Events:
        """The turn joins the conversation when its reply ends, for whatever reason."""
        self._retries = 0
        asked = Turn(question) if isinstance(question, str) else question
        return self._answer(self.conversation, asked, cancelled)

    def retry(self, cancelled: Cancelled = lambda: False) -> Events:
        """Answer the last question again. The old answer stays until there is a new one."""
        *earlier, last = self.conversation.turns
        self._retries += 1
        return self._answer(replace(self.conversation, turns=earlier), last, cancelled)

    def request_for(self, before: Conversation, asked: Turn) -> ChatRequest:
        return ChatRequest(
            messages=before.messages_for(asked),
            takes_default_system=False,  # The user sees the preset's, and may have removed it.
            may_forget=True,
            schema=self.schema,
            settings=self.settings,
            attempt=self._retries,
            may_store=self.may_store,
        )

    def _answer(self, before: Conversation, asked: Turn, cancelled: Cancelled) -> Events:
        # This method is no generator, so a prompt that cannot be made fails before any drawing.
        events = self._generate(self.request_for(before, asked), cancelled)
        if not self._retries:
            self.on_change(replace(before, turns=[*before.turns, asked]))
        forgotten = next(event for event in events if isinstance(event, Started)).forgotten
        if (count := forgotten - before.forgotten) > 0:
            turns = "turn" if count == 1 else f"{count} turns"
            self._reporter.notice(
                f"The context is full: dropped the oldest {turns} from what the model sees."
            )
        return self._keeping(events, replace(before, forgotten=forgotten), asked)

    def _keeping(self, events: Events, before: Conversation, asked: Turn) -> Events:
        pieces = list[Piece]()
        try:
            with closing(events):
                for event in events:
                    if isinstance(event, Step | Finished):
                        pieces += event.pieces
                    if isinstance(event, Finished):
                        self.statistics.append(event.statistics)
                    yield event
        finally:
            if (reply := as_message(pieces)).content or not self._retries:
                turn = replace(asked, answer=reply.content, reasoning=reply.reasoning)
                self.conversation = replace(before, turns=[*before.turns, turn])
                self.on_change(self.conversation)
