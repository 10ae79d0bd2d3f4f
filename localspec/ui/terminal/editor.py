"""The line editor of the interactive chat."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput

from localspec.chat.typed_text import as_pasted, is_open_block, revealed
from localspec.store import typed_lines

_MENTION_SO_FAR = re.compile(r"(?<![^\s(])@((?:\\ |\S)*)\Z")


class Command(NamedTuple):
    run: Callable[[str], None]
    arguments: str
    description: str
    choices: Callable[[], Iterable[str]] | None = None
    """Tab offers these words after the command."""
    opens_files: bool = False
    """The command must then be typed, and not pasted. Without `choices`, Tab completes a path."""


class _Completer(Completer):
    def __init__(self, commands: Mapping[str, Command]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        first_word, space, argument = typed.partition(" ")
        command = self._commands.get(first_word)
        if typed.startswith("/") and not space:
            for name, each in self._commands.items():
                if name.startswith(typed):
                    yield Completion(name, -len(typed), display_meta=each.description)
        elif command and (command.choices or command.opens_files):
            words = command.choices() if command.choices else ()
            yield from (Completion(it, -len(argument)) for it in words if it.startswith(argument))
            if not command.choices or os.sep in argument:
                yield from _paths(revealed(argument), event, space=" ")
        elif mention := _MENTION_SO_FAR.search(typed):
            yield from _paths(revealed(mention[1]).replace("\\ ", " "), event, space="\\ ")


def _paths(begun: str, event: CompleteEvent, *, space: str) -> Iterable[Completion]:
    """A hidden file is offered only after its dot."""
    for found in PathCompleter(expanduser=True).get_completions(Document(begun), event):
        name = found.display_text
        if not name.startswith(".") or os.path.basename(begun):  # noqa: PTH119
            rest = f"{found.text}/" if name.endswith("/") else found.text
            yield Completion(rest.replace(" ", space), display=name)


class _Revealer(Processor):
    def apply_transformation(self, given: TransformationInput) -> Transformation:
        return Transformation([(style, revealed(text)) for style, text, *_ in given.fragments])


class TypedLines(History):
    def __init__(self, *, keeps: bool) -> None:
        super().__init__()
        self._keeps = keeps

    def reload(self) -> None:
        self._loaded = False

    def load_history_strings(self) -> Iterable[str]:
        return reversed(typed_lines.recall())

    def store_string(self, string: str) -> None:
        if self._keeps:
            typed_lines.remember(string)


def make_editor(commands: Mapping[str, Command], history: TypedLines) -> PromptSession[str]:
    """chat/typed_text.py describes the lines that the editor returns."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def _send(event: KeyPressEvent) -> None:
        if is_open_block(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add(Keys.BracketedPaste)
    def _paste(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text(as_pasted(re.sub(r"\r\n?", "\n", event.data)))

    return PromptSession(
        [("bold ansigreen", "> ")],
        history=history,
        key_bindings=keys,
        completer=_Completer(commands),
        input_processors=[_Revealer()],
        complete_while_typing=False,
        reserve_space_for_menu=4,
    )
