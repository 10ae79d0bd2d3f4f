"""The user's chat: a conversation that is kept on disk, and that outlives any one model."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from localspec.chat.attachments import Attachment, turn_of
from localspec.chat.autosave import Autosave
from localspec.chat.library import cache_folder, chats_folder, recent_answers
from localspec.chat.session import ChatSession
from localspec.engine.events import Cancelled, Events
from localspec.engine.spec_decode.drafter import GAP
from localspec.errors import LocalspecError
from localspec.llm.cache_files import restore_caches, save_caches
from localspec.llm.llm import LLM
from localspec.llm.pair import Pair
from localspec.messages.conversation import LATER_MESSAGE, Conversation, Turn
from localspec.messages.images import Image
from localspec.messages.saved_chat import SavedChat, Setup
from localspec.models.library.known_paths import remember_path
from localspec.models.names import resolve
from localspec.models.resolve import open_if_here
from localspec.reporting import Reporter
from localspec.runtime.interrupts import Terminated
from localspec.sampling import Settings
from localspec.store import last_pair


class Chat(AbstractContextManager["Chat"]):
    """Leave a chat while its model is still loaded, so that the cache can be saved."""

    def __init__(
        self,
        llm: LLM,
        settings: Settings,
        reporter: Reporter,
        *,
        saves: bool,
        leaves_traces: bool = True,
    ) -> None:
        """A chat that `saves` nothing may still note which model it ran."""
        self.llm, self._reporter, self._leaves_traces = llm, reporter, leaves_traces
        self.autosave = Autosave(reporter, is_on=saves)
        self.attachments: list[Attachment] = []
        """The attachments go with the next message."""
        self.session = ChatSession(llm.generate, settings, reporter)
        self.session.conversation.system = llm.pair.target.preset.system
        self.session.on_change = self.save
        self._seconds_a_token: list[float] = []  # of prefills in earlier runs
        llm.check_reasoning(settings.get("reasoning"))

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Closing the terminal is an ordinary way to leave, after which nothing can be shown."""
        if self.llm.is_loaded and (error is None or issubclass(error, Terminated | OSError)):
            self._save_cache(Reporter() if error else self._reporter)

    @property
    def pair(self) -> Pair:
        return self.llm.pair

    @property
    def conversation(self) -> Conversation:
        return self.session.conversation

    def as_saved(self, conversation: Conversation, *, automatic: bool) -> SavedChat:
        setup = Setup(
            model=self.pair.target.reference,
            drafts=tuple(self.pair.drafters.request.values),
            settings=dict(self.session.settings),
            context=self.pair.config.ctx,
            forgotten=conversation.forgotten,
            automatic=automatic,
        )
        return SavedChat(conversation, setup)

    def save(self, conversation: Conversation | None = None) -> None:
        self.autosave.save(self.as_saved(conversation or self.conversation, automatic=True))

    def send(self, typed: str, cancelled: Cancelled) -> Events:
        events = self.session.send(turn_of(typed, self.attachments), cancelled)
        self.attachments = []
        return events

    def next_prompt(self) -> list[int]:
        """Return tokens that begin as the next prompt will, if its question is short."""
        request = self.session.request_for(self.conversation, Turn(LATER_MESSAGE))
        return self.llm.processor.prompt(request).tokens

    def attach(self, attachments: Sequence[Attachment]) -> None:
        if any(isinstance(each, Image) for each in attachments):
            self.llm.require_images()
        self.attachments += attachments

    def change(self, settings: Settings) -> None:
        if settings.get("reasoning") != self.session.settings.get("reasoning"):
            self.llm.check_reasoning(settings.get("reasoning"))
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
        elif conversation.system is None and setup.model != self.pair.target.reference:
            # The chat was with another model, so the user has not removed this one's message.
            conversation.system = self.pair.target.preset.system
        if path != self.autosave.path:
            self._save_cache(self._reporter)
        if self.pair.config.ctx == setup.context:  # Dropped turns get no second notice.
            conversation.forgotten = max(0, setup.forgotten)
        self.session.conversation = conversation
        self.autosave.go_on_in(path if setup.automatic and path.parent == chats_folder() else None)
        self._restore_cache(path)
        self._warn_of_unseen_images()

    def switch_model(self, model: str) -> None:
        open_if_here(named := resolve(model))  # A mistake is found while the old model is loaded.
        before = self.pair.target.preset.system
        self.llm.reload(named)
        self.session.statistics, self._seconds_a_token = [], []
        if self.conversation.system == before:
            self.conversation.system = self.pair.target.preset.system
        self.save()
        self.llm.check_reasoning(self.session.settings.get("reasoning"))
        self._warn_of_unseen_images()

    def remember_pair(self) -> None:
        if self._leaves_traces:
            last_pair.remember(self.pair.target.reference, self.pair.drafters.request.values)
            remember_path(self.pair.target)

    def recall_saved_chats(self) -> None:
        """Let lookup draft from the answers of the latest saved chats."""
        if not len(history := self.pair.lookup_texts.history) and self.pair.engine.on_reply:
            tokenize = partial(self.pair.vocabulary.tokenize, parse_control=False)
            history.add(
                (), [it for text in recent_answers()[::-1] for it in (GAP, *tokenize(text))]
            )

    def _warn_of_unseen_images(self) -> None:
        if not self.pair.projector and any(turn.images for turn in self.conversation.turns):
            name = self.pair.target.name
            self._reporter.notice(f"{name} has no projector loaded, so it does not see the images.")

    def _save_cache(self, reporter: Reporter) -> None:
        timed = [each for each in self.session.statistics if each.steps]
        if not (self.autosave.is_on and self.autosave.path and timed):
            return
        prefills = [it.time_to_first_token / (it.prompt_tokens - it.cached_tokens) for it in timed]
        folder, seconds = cache_folder(self.autosave.path), min(prefills + self._seconds_a_token)
        with suppress(LocalspecError):
            save_caches(self.pair, folder, self.next_prompt(), seconds, reporter)

    def _restore_cache(self, path: Path) -> None:
        if path.parent == chats_folder() and os.path.isdir(folder := cache_folder(path)):  # noqa: PTH112
            with suppress(LocalspecError):
                if seconds := restore_caches(self.pair, folder, self.next_prompt(), self._reporter):
                    self._seconds_a_token.append(seconds)
                    tokens = len(self.pair.slots[0].tokens)
                    self._reporter.notice(f"Restored the cache of {tokens:,} tokens.")
