"""The user's chat: a conversation that is kept on disk, and that outlives any one model."""

import gc
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from localspec.chat.attachments import Attachment, turn_of
from localspec.chat.autosave import Autosave
from localspec.chat.library import cache_folder, chats_folder
from localspec.chat.session import Cancelled, ChatSession, Events
from localspec.chat.settings import Settings
from localspec.config import LoadConfig
from localspec.drafters.request import DraftRequest
from localspec.errors import LocalspecError
from localspec.llm.cache_files import restore_caches, save_caches
from localspec.llm.pair import Pair
from localspec.messages.conversation import Conversation
from localspec.messages.images import Image
from localspec.messages.saved_chat import SavedChat, Setup
from localspec.models.library.known_paths import remember_path
from localspec.models.names import NamedModel, resolve
from localspec.models.projector import require_projector
from localspec.models.resolve import open_if_here
from localspec.reporting import Reporter
from localspec.runtime.heap import return_free_pages
from localspec.runtime.interrupts import Terminated
from localspec.store import last_pair

_GO_ON = "`localspec chat --continue` reopens the chat."


class NoModelError(LocalspecError):
    """The chat cannot go on."""


@dataclass(frozen=True)
class ModelChoice:
    model: str | NamedModel
    drafts: DraftRequest = field(default_factory=DraftRequest)
    config: LoadConfig = field(default_factory=LoadConfig)
    template: tuple[str, str] | None = None


class Chat:
    """Use it as a context manager."""

    def __init__(
        self,
        choice: ModelChoice,
        settings: Settings,
        reporter: Reporter,
        *,
        saves: bool,
        leaves_traces: bool = True,
        corpus: Sequence[str] = (),
    ) -> None:
        """A chat that `saves` nothing may still note which model it ran."""
        self._leaves_traces = leaves_traces
        self.settings, self.autosave = settings, Autosave(reporter, is_on=saves)
        self.attachments: list[Attachment] = []
        """These go with the next message."""
        self._choice, self._reporter, self._corpus = choice, reporter, corpus
        self._resources, self._is_loaded = ExitStack(), False
        self._seconds_a_token: list[float] = []  # of prefills in earlier runs

    def load(self, *, recalibrate: bool = False) -> None:
        model, drafts, config = self._choice.model, self._choice.drafts, self._choice.config
        self._use(Pair.load(model, drafts, config, self._reporter, recalibrate=recalibrate))
        self.session.conversation.system = self.pair.target.preset.system

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Closing the terminal is an ordinary way to leave, after which nothing can be shown."""
        with self._resources:
            if self._is_loaded and (error is None or issubclass(error, Terminated | OSError)):
                self._save_cache(Reporter() if error else self._reporter)

    @property
    def pair(self) -> Pair:
        return self.session.pair

    @property
    def conversation(self) -> Conversation:
        return self.session.conversation

    def as_saved(self, conversation: Conversation | None = None) -> SavedChat:
        pair, conversation = self.pair, conversation or self.conversation
        drafts, forgotten = tuple(pair.drafters.request.values), conversation.forgotten
        setup = Setup(pair.target.reference, drafts, self.settings, pair.config.ctx, forgotten)
        return SavedChat(conversation, setup)

    def save(self) -> None:
        self.autosave.save(self.as_saved())

    def send(self, typed: str, cancelled: Cancelled) -> Events:
        events = self.session.send(turn_of(typed, self.attachments), cancelled)
        self.attachments = []
        return events

    def attach(self, attachments: Sequence[Attachment]) -> None:
        """A model that was loaded without its projector is loaded again."""
        if any(isinstance(each, Image) for each in attachments) and not self.pair.projector:
            if (config := self._choice.config).images == "off":
                raise LocalspecError("--images off leaves no way to read one.", "Start without it.")
            if not config.mmproj:
                require_projector(self.pair.target, self._reporter)
            self.reload(config.with_flags(images="on"))
        self.attachments += attachments

    def change(self, settings: Settings) -> None:
        self.session.configure(settings.request_for(self.pair.target), settings.reasoning)
        self.settings = settings
        self.save()

    def undo(self) -> None:
        conversation = self.conversation
        conversation.turns.pop()
        conversation.forgotten = min(conversation.forgotten, len(conversation.turns))
        self.save()

    def clear(self) -> None:
        """The old conversation stays among the saved chats."""
        self._save_cache(self._reporter)
        self.autosave.go_on_in(None)
        self.session.conversation, self.attachments = Conversation(self.conversation.system), []

    def reopen(self, path: Path, saved: SavedChat, *, system: str | None = None) -> None:
        """A chat that the user saved by name stays as it is, and goes on in a new file."""
        conversation, setup = saved
        conversation.system = conversation.system if system is None else system
        if path != self.autosave.path:
            self._save_cache(self._reporter)
        if self.pair.config.ctx <= setup.context:
            conversation.forgotten = max(0, min(setup.forgotten, len(conversation.turns)))
        self.session.conversation = conversation
        self.autosave.go_on_in(path if setup.automatic and path.parent == chats_folder() else None)
        self._restore_cache(path)
        self._warn_of_unseen_images()

    def switch_model(self, model: str) -> None:
        open_if_here(named := resolve(model))  # A mistake is found while the old model is loaded.
        old, before = self._choice, self.pair.target.preset.system
        drafts = self.pair.drafters.request.for_another_target()
        self._replace(ModelChoice(named, drafts, old.config.for_another_model()))
        if self.conversation.system == before:
            self.conversation.system = self.pair.target.preset.system
        self.save()
        self._warn_of_unseen_images()

    def reload(self, config: LoadConfig) -> None:
        pair = self.pair
        model, drafts = pair.target.reference, pair.drafters.request
        self._replace(replace(self._choice, model=model, drafts=drafts, config=config))

    def resize(self, ctx: int) -> None:
        self.reload(self._choice.config.with_flags(ctx=ctx))

    def remember_pair(self) -> None:
        if self._leaves_traces:
            last_pair.remember(self.pair.target.reference, self.pair.drafters.request.values)
            remember_path(self.pair.target)

    def _replace(self, choice: ModelChoice) -> None:
        """The old model goes first, to make room. It comes back if the new one does not load."""
        old_choice, conversation = self._choice, self.conversation
        old_plan = replace(self.pair.plan, drafters=self.pair.drafters)
        self._resources.close()
        gc.collect()
        return_free_pages()
        try:
            self._choice = choice
            self._use(Pair.load(choice.model, choice.drafts, choice.config, self._reporter))
            conversation.forgotten = 0  # The context may be longer now.
        except (Exception, KeyboardInterrupt):
            self._choice = old_choice
            self._resources.close()
            try:
                self._use(Pair(old_plan, self._reporter))
            except (Exception, KeyboardInterrupt) as error:
                raise NoModelError(f"{old_plan.target.name} did not load again.", _GO_ON) from error
            raise
        finally:
            self.session.conversation = conversation

    def _use(self, pair: Pair) -> None:
        self._resources.enter_context(pair)
        pair.add_corpus(self._corpus)
        self.session = ChatSession(
            pair,
            self.settings.request_for(pair.target),
            self._reporter,
            reasoning=self.settings.reasoning,
            template=self._choice.template,
        )
        self.session.on_change = lambda changed: self.autosave.save(self.as_saved(changed))
        self._seconds_a_token, self._is_loaded = [], True
        self._resources.callback(setattr, self, "_is_loaded", False)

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
            save_caches(self.pair, folder, self.session.next_prompt(), seconds, reporter)

    def _restore_cache(self, path: Path) -> None:
        if path.parent == chats_folder() and os.path.isdir(folder := cache_folder(path)):  # noqa: PTH112
            with suppress(LocalspecError):
                prompt = self.session.next_prompt()
                if seconds := restore_caches(self.pair, folder, prompt, self._reporter):
                    self._seconds_a_token.append(seconds)
                    tokens = len(self.pair.slots[0].tokens)
                    self._reporter.notice(f"Restored the cache of {tokens:,} tokens.")
