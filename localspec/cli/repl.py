"""The interactive chat and its slash commands."""

import logging
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from textwrap import shorten
from typing import NamedTuple

from prompt_toolkit import PromptSession
from rich.table import Table

from localspec.chat import saved
from localspec.chat.conversation import Conversation
from localspec.chat.session import Cancelled, ChatSession
from localspec.drafters.request import NONE
from localspec.engine.events import Event
from localspec.errors import LocalspecError
from localspec.store import last_pair
from localspec.store.home import home
from localspec.ui.live.reply_view import ReplyView
from localspec.ui.live.summary import statistics_table
from localspec.ui.terminal.console import is_closed_pipe, plain, show_error
from localspec.ui.terminal.editor import make_editor
from localspec.ui.terminal.keys import watching_keys
from localspec.ui.terminal.reporter import TerminalReporter

# A pasted path or comment, such as "/usr/bin" or "// note", is a message and not a command.
_COMMAND = re.compile(r"(/[a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)
_KEYS = (
    "Enter sends, Alt-Enter adds a line, Up recalls. During a reply, Ctrl-C stops it and Ctrl-T "
    "toggles the tint."
)
_log = logging.getLogger(__name__)


class _Command(NamedTuple):
    run: Callable[[str], None]
    arguments: str
    description: str


class Repl:
    def __init__(self, session: ChatSession, view: ReplyView, reporter: TerminalReporter) -> None:
        self._session, self._view, self._reporter = session, view, reporter
        self._say = reporter.notice
        self._commands = {
            "/help": _Command(self._help, "", "Show this list"),
            "/clear": _Command(
                self._clear, "", "Forget the conversation, but not the system message"
            ),
            "/system": _Command(
                self._system, "[TEXT|off]", "Show, set or remove the system message"
            ),
            "/retry": _Command(self._retry, "", "Answer the last message again"),
            "/stats": _Command(self._stats, "", "Show speed and acceptance"),
            "/draft": _Command(
                self._draft,
                "[METHOD...] [N]",
                "auto, off, lookup, mtp or MODEL; N fixes the length",
            ),
            "/tint": _Command(self._tint, "", "Colour accepted tokens by drafter, or stop"),
            "/save": _Command(self._save, "[NAME|FILE]", "Save the conversation"),
            "/load": _Command(self._load, "[NAME|FILE]", "Open a saved one, or list them"),
            "/exit": _Command(self._exit, "", "Leave (or Ctrl-D)"),
        }

    def run(self) -> None:
        descriptions = {name: command.description for name, command in self._commands.items()}
        editor = make_editor(home() / "history", descriptions)
        self._say(f"{self._session.pair.target.name}. {self._drafting()} /help lists the commands.")
        while True:
            try:
                self._handle(_read_line(editor))
            except EOFError:
                return
            except KeyboardInterrupt:
                self._say("/exit or Ctrl-D leaves.")
            except Exception as error:  # The conversation outlives any.
                if is_closed_pipe(error, sys.stdout):
                    raise
                _log.debug("The line failed.", exc_info=True)
                show_error(self._reporter.console, error)

    def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.strip()):
            name = command[1].lower()
            name = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}.get(name, name)
            if name not in self._commands:
                raise LocalspecError(f"{name} is not a command.", "/help lists them.")
            self._commands[name].run(command[2] or "")
        elif line.strip():
            self._reply(lambda cancelled: self._session.send(line, cancelled))

    def _reply(self, begin: Callable[[Cancelled], Iterator[Event]]) -> None:
        self._reporter.console.line()
        with watching_keys(self._view.toggle_tint) as cancelled:
            finished = self._view.show(begin(cancelled))
        statistics = finished.statistics
        if statistics.prompt_tokens + statistics.tokens == self._session.pair.config.ctx:
            self._say("The reply filled the context. A larger --ctx allows longer ones.")
        self._reporter.console.line()

    def _help(self, _: str) -> None:
        table = Table.grid(padding=(0, 2))
        for name, command in self._commands.items():
            table.add_row(plain(f"{name} {command.arguments}", "bold"), command.description)
        self._reporter.console.print(table)
        self._say(_KEYS)

    def _clear(self, _: str) -> None:
        self._session.conversation = Conversation(self._session.conversation.system)
        self._say("Cleared.")

    def _system(self, text: str) -> None:
        conversation = self._session.conversation
        if text:
            conversation.system = None if text.lower() == "off" else text
        self._say(f"System message: {conversation.system or 'none of your own.'}")

    def _retry(self, _: str) -> None:
        if not self._session.conversation.turns:
            raise LocalspecError("There is nothing to retry.", "Send a message first.")
        self._reply(self._session.retry)

    def _stats(self, _: str) -> None:
        pair = self._session.pair
        self._say(f"{pair.target.name} on {pair.backend}. {self._drafting()}")
        if self._session.statistics:
            self._reporter.console.print(statistics_table(self._session.statistics))

    def _draft(self, text: str) -> None:
        pair = self._session.pair
        if words := [NONE if word.lower() == "off" else word for word in _split(text)]:
            length = int(words.pop()) if re.fullmatch("[0-9]{1,9}", words[-1]) else None
            if length is not None and length > pair.max_draft_tokens:
                raise LocalspecError(
                    f"This chat can verify up to {pair.max_draft_tokens} draft tokens a step.",
                    "For more, start it with --draft-tokens.",
                )
            pair.switch(words, length)
            last_pair.remember(pair.target.reference, pair.drafters.request.values)
        self._say(self._drafting())

    def _drafting(self) -> str:
        pair = self._session.pair
        if not pair.drafter_names:
            return "Drafting is off."
        length = f", {pair.drafters.length} tokens a step" if pair.drafters.length else ""
        return f"Drafting with {' and '.join(pair.drafter_names)}{length}."

    def _tint(self, _: str) -> None:
        self._view.toggle_tint()
        self._say(f"Tint is {'on' if self._view.tinted else 'off'}.")

    def _save(self, name: str) -> None:
        path = saved.chat_path(_unquote(name))
        saved.save_chat(self._session.conversation, self._session.pair.target.reference, path)
        self._say(f"Saved to {path}")

    def _load(self, name: str) -> None:
        if not name:
            self._say(f"Saved chats: {', '.join(saved.saved_names()) or 'none.'}")
            return
        self._session.conversation = loaded = saved.load_chat(saved.chat_path(_unquote(name)))
        self._say(f"Loaded {len(loaded.turns)} turn{'s' * (len(loaded.turns) != 1)}.")
        if loaded.turns:
            self._say(f"The last question was: {shorten(loaded.turns[-1].question, 200)}")

    def _exit(self, _: str) -> None:
        raise EOFError


def _read_line(editor: PromptSession[str]) -> str:
    try:
        return editor.prompt()
    except OSError as error:  # The terminal is gone.
        raise EOFError from error


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _split(text: str) -> list[str]:
    try:
        return [_unquote(word) for word in shlex.split(text, posix=False)]
    except ValueError as error:
        raise LocalspecError("A quotation mark is not closed.", "Close it.") from error
