"""The commands that act on the conversation: its files, its turns, and saving it."""

import base64
import os
from collections.abc import Sequence
from itertools import islice

import pyperclip
from markdown_it import MarkdownIt

from localspec.chat import library
from localspec.chat.attachments import Attachment, TextFile, read_attachments, too_large
from localspec.chat.chat import Chat
from localspec.chat.typed_text import split, unquote
from localspec.errors import LocalspecError
from localspec.messages.saved_chat import read_chat, saving_to
from localspec.reporting import counted, first_few
from localspec.store.files import private_folder
from localspec.store.home import user_path
from localspec.ui.reports.chats import chats_table, show_last_turns
from localspec.ui.terminal.console import printable
from localspec.ui.terminal.editor import Command, TypedLines
from localspec.ui.terminal.reporter import TerminalReporter

_LISTED_CHATS, _LISTED_FILES = 20, 5


class ConversationCommands:
    def __init__(self, chat: Chat, reporter: TerminalReporter, history: TypedLines) -> None:
        self._history = history
        self._chat, self._reporter, self._say = chat, reporter, reporter.notice
        names = library.saved_names
        self.commands = {
            "/undo": Command(self._undo, "", "Take back the last message and its answer"),
            "/copy": Command(self._copy, "[code]", "Copy the last answer, or its last code"),
            "/file": Command(
                self._file, "[PATH...|off]", "Attach files, folders or images", opens_files=True
            ),
            "/clear": Command(self._clear, "", "Begin a new chat, with the same system message"),
            "/save": Command(
                self._save,
                "[NAME|FILE]",
                "Save a copy, as Markdown if FILE is .md",
                opens_files=True,
            ),
            "/load": Command(self._load, "[NAME|FILE]", "Open a saved chat", names, True),
            "/chats": Command(self._list, "", "List the saved chats"),
            "/delete": Command(self._delete, "NAME", "Delete a saved chat", names, True),
        }

    def attach(self, paths: Sequence[str]) -> None:
        """Either every path is attached, or none is."""
        chat, context = self._chat, self._chat.loaded.context
        new = [each for path in paths for each in read_attachments(path, context, self._reporter)]
        if not new:
            return
        if (tokens := self._tokens([*chat.attachments, *new])) >= context:
            raise too_large(", ".join(dict.fromkeys(paths)), context)
        chat.attach(new)
        self.show_attachments(tokens)

    def show_attachments(self, tokens: int | None = None) -> None:
        names = [*dict.fromkeys(each.name for each in self._chat.attachments)]
        tokens = tokens or self._tokens(self._chat.attachments)
        size = f" ({counted(tokens, 'token')})" if tokens else ""
        self._say(f"Attached: {first_few(names, _LISTED_FILES) or 'nothing'}{size}.")

    def show_reopened(self) -> None:
        turns = self._chat.conversation.turns
        self._say(f"Loaded {counted(len(turns), 'turn')}.")
        self._reporter.console.line()
        show_last_turns(self._reporter.console, self._chat.conversation)
        if turns and not turns[-1].answer:
            self._say("The last question has no answer. /retry gives it one.")

    def _tokens(self, attachments: Sequence[Attachment]) -> int:
        files = (each for each in dict.fromkeys(attachments) if isinstance(each, TextFile))
        text = "\n\n".join(file.fenced for file in files)
        return self._chat.live_model().count_tokens(text) if text else 0

    def _file(self, text: str) -> None:
        if text.lower() == "off":
            self._chat.attachments = []
        if text.lower() in ("", "off"):
            return self.show_attachments()
        # A terminal writes a dropped file's name in quotes, or with a backslash before each space.
        for whole in (text, text.replace("\\ ", " ")):
            if os.path.exists(user_path(whole)):  # noqa: PTH110
                return self.attach([whole])
        return self.attach(split(text))

    def _undo(self, _: str) -> None:
        if not self._chat.conversation.turns:
            raise LocalspecError("There is nothing to undo.", "Send a message first.")
        self._chat.undo()
        self._say("Took back the last message and its answer. Up recalls the message.")

    def _copy(self, what: str) -> None:
        if what.lower() not in ("", "code"):
            raise LocalspecError(f"/copy does not take {what}.", "Give /copy or /copy code.")
        answers = [turn.answer for turn in self._chat.conversation.turns if turn.answer][-1:]
        if what and answers:
            answers = [it.content for it in MarkdownIt().parse(answers[0]) if it.type == "fence"]
        if not answers:
            cause = "The last answer has no block of code." if what else "There is no answer yet."
            raise LocalspecError(cause, "Nothing was copied.")
        text = printable(answers[-1])  # The text may well be pasted into a terminal.
        data = text.encode(errors="replace")
        try:
            pyperclip.copy(data.decode())
            verb = "Copied"
        except pyperclip.PyperclipException:  # There is no desktop, as over SSH.
            request = f"\x1b]52;c;{base64.b64encode(data).decode()}\a"
            print(request, end="", file=self._reporter.console.file, flush=True)
            verb = "Asked the terminal to copy"
        self._say(f"{verb} {counted(len(text), 'character')}.")

    def _clear(self, _: str) -> None:
        name = self._chat.autosave.name
        kept = f" The last chat is saved as {name}." if name else ""
        self._chat.clear()
        self._say(f"Cleared.{kept}")

    def _save(self, name: str) -> None:
        chat, path = self._chat, library.chat_path(unquote(name)) if name else library.unused_path()
        if path.parent == library.chats_folder():
            with saving_to(path):
                private_folder(path.parent)
        library.save_copy(chat.as_saved(chat.conversation, automatic=False), chat.loaded.name, path)
        chat.save()  # The running chat is then later than the copy, so --continue takes it.
        self._say(f"Saved to {path}")

    def _load(self, name: str) -> None:
        if not name:
            return self._list("")
        try:
            path = library.find_chat(unquote(name))
        except LocalspecError as error:  # Ollama's /load takes a model.
            raise LocalspecError(str(error), "/model opens a model.") from None
        self._chat.reopen(path, read_chat(path, notice=self._say))
        return self.show_reopened()

    def _list(self, _: str) -> None:
        if not (chats := list(islice(library.listed_chats(self._say), _LISTED_CHATS))):
            return self._say("There are no saved chats.")
        self._reporter.console.print(chats_table(chats))
        if len(chats) == _LISTED_CHATS:
            self._say("These are the latest. `localspec chats` lists all.")
        return None

    def _delete(self, name: str) -> None:
        if not name:
            raise LocalspecError("/delete needs a chat's name.", "/chats lists them.")
        library.delete_chats([path := library.find_chat(unquote(name), in_full=True)])
        self._history.reload()
        if path == self._chat.autosave.path:
            self._chat.autosave.go_on_in(None)
            self._chat.clear()
        self._say(f"Deleted {path.stem}.")
