"""The user's chat: a conversation that is kept on disk, and that outlives any one model."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from localspec.chat.attachments import Attachment, turn_of
from localspec.chat.autosave import Autosave
from localspec.chat.library import cache_folder, chats_folder, recent_answers
from localspec.chat.model import ChatModel
from localspec.chat.session import ChatSession
from localspec.engine.events import Cancelled, Events
from localspec.llm.jobs import LoadedModel
from localspec.messages.conversation import LATER_MESSAGE, Conversation, Turn
from localspec.messages.images import Image
from localspec.messages.saved_chat import SavedChat, Setup
from localspec.pipeline.request import ChatRequest
from localspec.reporting import Reporter
from localspec.runtime.interrupts import Terminated
from localspec.sampling import ReplySettings, Settings


class Chat(AbstractContextManager["Chat"]):
    """Leave a chat while its model is still loaded, so that the cache can be saved."""

    def __init__(
        self,
        model: ChatModel,
        settings: Settings,
        reporter: Reporter,
        *,
        saves: bool,
        leaves_traces: bool = True,
        learns: bool = False,
    ) -> None:
        """A chat that `saves` nothing may still note which model it ran."""
        self.model, self._reporter, self._leaves_traces = model, reporter, leaves_traces
        self.autosave = Autosave(reporter, is_on=saves)
        self.attachments: list[Attachment] = []
        """The attachments go with the next message."""
        self.session = ChatSession(lambda *asked: self.model.generate(*asked), settings, reporter)
        self.session.conversation.system = model.facts.system
        self.session.may_store = saves or learns
        self.session.on_change = self.save
        model.check_reasoning(settings.get("reasoning"))

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Closing the terminal is an ordinary way to leave, after which nothing can be shown."""
        if error is None or issubclass(error, Terminated | OSError):
            self._save_cache(Reporter() if error else self._reporter)

    @property
    def loaded(self) -> LoadedModel:
        return self.model.facts.loaded

    @property
    def settings(self) -> ReplySettings:
        return ReplySettings(**self.model.facts.advised | dict(self.session.settings))

    @property
    def conversation(self) -> Conversation:
        return self.session.conversation

    def as_saved(self, conversation: Conversation, *, automatic: bool) -> SavedChat:
        model, drafts = self.model.pair
        setup = Setup(
            model=model,
            drafts=tuple(drafts),
            settings=dict(self.session.settings),
            context=self.loaded.context,
            forgotten=conversation.forgotten,
            automatic=automatic,
        )
        return SavedChat(conversation, setup)

    def save(self, conversation: Conversation | None = None) -> None:
        self.autosave.save(self.as_saved(conversation or self.conversation, automatic=True))

    def live_model(self) -> ChatModel:
        """Call this before the model is asked anything, since its server may have stopped."""
        self.model = self.model.still_there()
        return self.model

    def send(self, typed: str, cancelled: Cancelled) -> Events:
        events = self.session.send(turn_of(typed, self.attachments), cancelled)
        self.attachments = []
        return events

    def next_prompt(self) -> list[int]:
        """Return tokens that begin as the next prompt will, if its question is short."""
        return self.live_model().prompt(self._next_request())

    def attach(self, attachments: Sequence[Attachment]) -> None:
        if any(isinstance(each, Image) for each in attachments):
            self.model = self.model.with_images()
        self.attachments += attachments

    def change(self, settings: Settings) -> None:
        if settings.get("reasoning") != self.session.settings.get("reasoning"):
            self.live_model().check_reasoning(settings.get("reasoning"))
        self.session.settings = settings
        self.save()

    def undo(self) -> None:
        self.conversation.turns.pop()
        self.save()

    def clear(self) -> None:
        """The old conversation stays among the saved chats."""
        self._save_cache(self._reporter)
        self.autosave.go_on_in(None)
        self.session.conversation, self.attachments = Conversation(self.conversation.system), []

    def reopen(self, path: Path, saved: SavedChat, *, system: str | None = None) -> None:
        """A chat that the user saved by name stays as it is, and goes on in a new file."""
        conversation, setup = saved
        if system is not None:
            conversation.system = system
        elif conversation.system is None and setup.model != self.model.pair[0]:
            # The chat was with another model, so the user has not removed this one's message.
            conversation.system = self.model.facts.system
        if path != self.autosave.path:
            self._save_cache(self._reporter)
        if self.loaded.context == setup.context:  # Dropped turns get no second notice.
            conversation.forgotten = max(0, setup.forgotten)
        self.session.conversation = conversation
        self.autosave.go_on_in(path if setup.automatic and path.parent == chats_folder() else None)
        self._restore_cache(path)
        self._warn_of_unseen_images()

    def switch_model(self, model: str) -> None:
        before = self.model.facts.system
        self.model = self.model.another(model)
        self.session.statistics = []
        if self.conversation.system == before:
            self.conversation.system = self.model.facts.system
        self.save()
        self.model.check_reasoning(self.session.settings.get("reasoning"))
        self._warn_of_unseen_images()

    def switch_drafts(self, values: Sequence[str], length: int | None) -> None:
        self.model = self.model.with_drafts(values, length)
        self.remember_pair()
        self.save()

    def resize(self, context: int) -> None:
        self.model = self.model.with_context(context)

    def remember_pair(self) -> None:
        if self._leaves_traces:
            self.model.remember()

    def recall_saved_chats(self) -> None:
        self.model.recall(recent_answers)

    def _next_request(self) -> ChatRequest:
        return self.session.request_for(self.conversation, Turn(LATER_MESSAGE))

    def _warn_of_unseen_images(self) -> None:
        if not self.model.facts.reads_images and any(it.images for it in self.conversation.turns):
            name = self.loaded.name
            self._reporter.notice(f"{name} has no projector loaded, so it does not see the images.")

    def _save_cache(self, reporter: Reporter) -> None:
        if self.autosave.is_on and (path := self.autosave.path) and self.session.statistics:
            self.model.save_cache(cache_folder(path), self._next_request(), reporter)

    def _restore_cache(self, path: Path) -> None:
        if path.parent == chats_folder() and os.path.isdir(folder := cache_folder(path)):  # noqa: PTH112
            self.model.restore_cache(folder, self._next_request())
