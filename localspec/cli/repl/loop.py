"""Reading lines, and sending each to the model or to its command."""

import logging
import re
import sys
import time
from collections.abc import Callable
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.eventloop import InputHookContext
from rich.table import Table

from localspec.chat.attachments import mentioned_paths
from localspec.chat.chat import Chat
from localspec.chat.typed_text import revealed, without_quotes
from localspec.cli.repl.conversation import ConversationCommands
from localspec.cli.repl.settings import SettingCommands
from localspec.engine.events import Cancelled, Events
from localspec.errors import LocalspecError, NoModelError
from localspec.llm.remote.connection import ServerGoneError
from localspec.ui.live.reply_view import ReplyView
from localspec.ui.terminal.console import is_closed_pipe, plain, show_error
from localspec.ui.terminal.editor import Command, TypedLines, make_editor
from localspec.ui.terminal.keys import bracket_pastes, watching_keys
from localspec.ui.terminal.reporter import TerminalReporter

# A path or a comment, such as "/usr/bin" or "// note", is a message and not a command.
_COMMAND = re.compile(r"(/[a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)
_OTHER_NAMES = {
    "/?": "/help",
    "/quit": "/exit",
    "/bye": "/exit",
    "/list": "/model",
    "/new": "/clear",
}
_KEYS = (
    'Enter sends, Alt-Enter or """ adds lines, Up recalls, and @ attaches a file, with Tab to '
    "complete it. During a reply, Ctrl-C stops it and Ctrl-T toggles the tint."
)
_KEY_SECONDS = 0.02  # between looks at the keyboard, beside a learner that has no work
_log = logging.getLogger(__name__)


class Repl:
    def __init__(self, chat: Chat, view: ReplyView, reporter: TerminalReporter) -> None:
        self._chat, self._view, self._reporter = chat, view, reporter
        self._say = reporter.notice
        self._history = TypedLines(keeps=chat.autosave.is_on)
        self._conversation = ConversationCommands(chat, reporter, self._history)
        self._settings = SettingCommands(chat, view, reporter)
        self._commands = {
            "/retry": Command(self._retry, "", "Answer the last message again"),
            **self._conversation.commands,
            **self._settings.commands,
            "/help": Command(self._help, "", "Show this list"),
            "/exit": Command(self._exit, "", "Leave (or Ctrl-D)"),
        }

    def run(self) -> None:
        chat = self._chat
        editor = make_editor(self._commands, self._history)
        editor.default_buffer.on_text_changed += self._leave_keys_alone
        chat.recall_saved_chats()
        self._say(f"{self._settings.describe_model()} /help lists the commands.")
        if chat.conversation.turns:
            self._conversation.show_reopened()
        if chat.attachments:
            self._conversation.show_attachments()
        while True:
            try:
                self._handle(self._read_line(editor))
            except EOFError:
                break
            except KeyboardInterrupt:
                self._say("/exit or Ctrl-D leaves.")
            except Exception as error:  # The chat goes on while it has a model and a reader.
                if isinstance(error, NoModelError) or is_closed_pipe(error, sys.stdout):
                    raise
                _log.debug("The line failed.", exc_info=True)
                show_error(self._reporter.console, error)
        if name := chat.autosave.name:
            self._say(f"Saved as {name}. `localspec chat --continue` reopens it.")

    def _handle(self, line: str) -> None:
        """What was pasted into the line has stand-ins, and so names no file."""
        unquoted = without_quotes(line)
        text, is_pasted = revealed(unquoted), not line.lstrip().startswith("/")
        command = None if line.lstrip().startswith('"""') else _COMMAND.fullmatch(text.strip())
        if command and not (is_pasted and "\n" in text.strip()):
            self._run(command[1].lower(), command[2] or "", is_pasted=is_pasted)
        elif text.strip():
            self._send(text, mentioned_paths(unquoted, self._reporter))

    def _run(self, name: str, argument: str, *, is_pasted: bool) -> None:
        if (command := self._commands.get(_OTHER_NAMES.get(name, name))) is None:
            raise LocalspecError(f"{name} is not a command.", "/help lists them.")
        if is_pasted and command.opens_files and argument:
            cause = "Pasted text never makes localspec open a file."
            raise LocalspecError(cause, f"Type {name} yourself, and paste what follows it.")
        command.run(argument)

    def _send(self, text: str, paths: list[str]) -> None:
        waiting = list(self._chat.attachments)
        try:
            self._conversation.attach(paths)
            self._reply(partial(self._chat.send, text))
        finally:  # The files of a message that could not be sent do not wait for the next one.
            self._chat.attachments = self._chat.attachments and waiting

    def _reply(self, begin: Callable[[Cancelled], Events]) -> None:
        self._chat.live_model()
        self._reporter.console.line()
        try:
            with watching_keys(self._view.toggle_tint) as cancelled:
                finished = self._view.show(self._chat.loaded, begin(cancelled))
        except ServerGoneError as error:
            fix = "Your message and the reply so far are kept, and /retry answers again."
            raise LocalspecError(error.cause, fix) from error
        if finished.limit == "context":
            self._say("The reply filled the context. /set ctx N makes it longer.")
        self._reporter.console.line()

    def _retry(self, _: str) -> None:
        if not self._chat.conversation.turns:
            raise LocalspecError("There is nothing to retry.", "Send a message first.")
        self._reply(self._chat.session.retry)

    def _help(self, _: str) -> None:
        table = Table.grid(padding=(0, 2))
        for name, command in self._commands.items():
            table.add_row(plain(f"{name} {command.arguments}", "bold"), command.description)
        self._reporter.console.print(table)
        self._say(_KEYS)

    def _leave_keys_alone(self, _: object) -> None:
        """A batch of the learner's would delay the next key."""
        if learner := self._chat.model.learner:
            learner.pause()

    def _exit(self, _: str) -> None:
        raise EOFError

    def _read_line(self, editor: PromptSession[str]) -> str:
        self._pause_learning()
        try:
            return editor.prompt(inputhook=self._learn if self._chat.model.learner else None)
        except OSError as error:  # The terminal is gone.
            raise EOFError from error
        finally:
            self._pause_learning()
            bracket_pastes(on=True)  # The editor has turned the marking of pastes off.

    def _learn(self, editor: InputHookContext) -> None:
        """The editor calls this whenever it would wait."""
        while (learner := self._chat.model.learner) and not editor.input_is_ready():
            learner.tidy()
            time.sleep(min(learner.work(), _KEY_SECONDS))

    def _pause_learning(self) -> None:
        if learner := self._chat.model.learner:
            learner.pause()
            for notice in learner.take_notices():
                self._say(notice)
