"""The saved chats as a table or as a search finds them, and the last turns of a reopened one."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from localspec.chat.library import ListedChat, model_title
from localspec.chat.search import Excerpt
from localspec.engine.events import Piece
from localspec.messages.conversation import Conversation
from localspec.reporting import counted, shell_command
from localspec.ui.markdown.stream import MarkdownStream
from localspec.ui.terminal.console import plain, print_command, simple_table
from localspec.ui.terminal.drawing import Rows

_SHOWN_TURNS = 5
_QUESTION, _EARLIER_ANSWER, _LAST_ANSWER, _TITLE = 500, 1500, 20_000, 60  # characters


def chats_table(chats: Iterable[ListedChat]) -> Table:
    table = simple_table(
        Column("Chat", overflow="fold", min_width=17),
        Column("Changed", no_wrap=True),
        Column("Turns", justify="right", no_wrap=True),
        Column("Model", overflow="fold"),
        Column("First question"),
    )
    for listed in chats:
        conversation, setup = listed.chat
        model = model_title(setup)
        cells = (f"{listed.changed:%b %d %H:%M}", str(len(conversation.turns)), model)
        table.add_row(*map(plain, (listed.path.stem, *cells, _start(listed.title, _TITLE))))
    return table


def one_line(listed: ListedChat) -> str:
    turns, title = len(listed.chat.conversation.turns), _start(listed.title, 44)
    return f"{listed.changed:%b %d %H:%M}, {counted(turns, 'turn')}: {title}"


def show_found(
    console: Console, found: Iterable[tuple[ListedChat, Sequence[Excerpt]]], words: Sequence[str]
) -> None:
    for number, (listed, excerpts) in enumerate(found):
        if number:
            console.line()
        console.print(plain(one_line(listed)))
        for turn, part, text in excerpts:
            (excerpt := plain(text)).highlight_words(words, "reverse", case_sensitive=False)
            console.print(plain(f"  {part}{f' {turn}' if turn else ''}:", "dim"), excerpt)
        print_command(console, shell_command(["localspec", "chat", "--resume", listed.path.stem]))


def show_last_turns(console: Console, conversation: Conversation) -> None:
    shown = conversation.turns[-_SHOWN_TURNS:]
    for turn in shown:
        question = Text.assemble(("> ", "green"), plain(_start(turn.own_words, _QUESTION)))
        if turn.attached:
            question += plain(f" [{_start(', '.join(turn.attached), _TITLE)}]", "dim")
        console.print(question, end="\n\n")
        length = _LAST_ANSWER if turn is shown[-1] else _EARLIER_ANSWER
        markdown = MarkdownStream(console)
        markdown.add(Piece(_start(turn.answer, length)))
        markdown.close()
        if rows := markdown.take_finished():
            console.print(Rows(rows, end="\n\n"))


def _start(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length].rstrip()}…"
