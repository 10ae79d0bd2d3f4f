"""The line editor of the interactive chat."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent


class _CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        for command, description in self._commands.items():
            if typed.startswith("/") and command.startswith(typed):
                yield Completion(command, -len(typed), display_meta=description)


def make_editor(history_file: Path, commands: Mapping[str, str]) -> PromptSession[str]:
    """Enter sends. A paste keeps its newlines, and Alt-Enter types one."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        [("bold ansigreen", "> ")],
        history=_history(history_file),
        key_bindings=keys,
        completer=_CommandCompleter(commands),
        complete_while_typing=False,
        reserve_space_for_menu=4,
    )


def _history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
