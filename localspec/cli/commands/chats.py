"""The `localspec chats` command."""

from typing import Annotated

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_json, print_result, print_verbatim
from localspec.reporting import Reporter


def chats(
    search: Annotated[
        str | None,
        Option(metavar="TEXT", help="List the chats that have these words, and show where."),
    ] = None,
    export: Annotated[
        str | None, Option(metavar="NAME", help="Print this chat as Markdown.")
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Export it to this .md or .json file, with its images."),
    ] = None,
    delete: Annotated[
        list[str] | None, Option(metavar="NAME", help="Delete this chat. Repeat for several.")
    ] = None,
    delete_all: Annotated[
        bool, Option("--delete-all", help="Delete every chat, and all that Up recalls.")
    ] = False,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """List, search, export or delete the saved chats.

    \b
    Examples:
      localspec chats
      localspec chats --search "sourdough starter"
      localspec chats --export 2026-12-30 --out bread.md
      localspec chats --delete 2026-12-31-091502
      localspec chat --resume 2026-12-30
    """
    if sum((search is not None, export is not None, bool(delete or delete_all))) > 1:
        raise typer.BadParameter("search, export or delete, but only one at a time.")
    if search is not None and not search.strip():
        raise typer.BadParameter("give some words.", param_hint="--search")
    if out is not None and export is None:
        raise typer.BadParameter("it belongs to --export.", param_hint="--out")
    if json and export is not None and out is None:
        raise typer.BadParameter("for a chat as JSON, give --out FILE.json.", param_hint="--json")
    with command(yes=yes, verbose=verbose, needs_runtime=False) as reporter:
        if export is not None:
            _export(export, out, reporter, as_json=json)
        elif delete or delete_all:
            _delete(None if delete_all else delete, reporter, as_json=json)
        else:
            _list(search, reporter, as_json=json)


def _list(words: str | None, reporter: Reporter, *, as_json: bool) -> None:
    from localspec.chat.library import listed_chats
    from localspec.chat.search import ChatSearch
    from localspec.ui.reports.chats import chats_table, show_found
    from localspec.ui.terminal.console import make_report_console

    search, console = ChatSearch(words) if words else None, make_report_console()
    listed = ((it, search.excerpts(it) if search else []) for it in listed_chats(reporter.notice))
    found = [(each, excerpts) for each, excerpts in listed if excerpts or not search]
    if as_json:
        records = [
            {
                "name": each.path.stem,
                "path": str(each.path),
                "changed": each.changed.isoformat(timespec="seconds"),
                "model": each.chat.setup.model or None,
                "turns": len(each.chat.conversation.turns),
                "title": each.title,
            }
            | ({"matches": [it._asdict() for it in excerpts]} if search else {})
            for each, excerpts in found
        ]
        print_json({"chats": records})
    elif not found:
        console.print("No saved chat has those words." if search else "There are no saved chats.")
    elif search:
        show_found(console, found, search.words)
    else:
        console.print(chats_table(each for each, _ in found))


def _export(name: str, out: str | None, reporter: Reporter, *, as_json: bool) -> None:
    from localspec.chat import library
    from localspec.errors import LocalspecError
    from localspec.messages.image_files import image_folder
    from localspec.messages.saved_chat import read_chat
    from localspec.messages.transcript import SUFFIXES, transcript
    from localspec.store.home import user_path

    path = library.find_chat(name)
    chat = read_chat(path, with_pixels=out is not None, notice=reporter.notice)
    model = library.model_title(chat.setup) or "a model"
    if out is None:
        if image_folder(path).exists():
            reporter.notice("Its images are left out. --out FILE.md keeps them.")
        return print_verbatim(transcript(chat.conversation, model, path))
    if (destination := user_path(out)).suffix.lower() not in (".json", *SUFFIXES):
        raise LocalspecError(f"{out} does not say which form to write.", "End it in .md or .json.")
    library.save_copy(chat, model, destination)
    return print_result({"exported": str(destination)}, f"Saved to {destination}", as_json=as_json)


def _delete(given: list[str] | None, reporter: Reporter, *, as_json: bool) -> None:
    """Without names, delete all."""
    from localspec.chat import library

    if given is None:
        names = library.saved_names()
        reporter.confirm(f"delete all {len(names):,} saved chats, and what was typed")
        library.delete_all()
    else:
        paths = [*dict.fromkeys(library.find_chat(name, in_full=True) for name in given)]
        names = [path.stem for path in paths]
        library.delete_chats(paths)
    print_result({"deleted": names}, f"Deleted {', '.join(names) or 'no chats'}.", as_json=as_json)
