"""The `localspec chats` command."""

from typing import Annotated

from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_json, print_result


def chats(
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
    """List the saved chats, the latest first, or delete some.

    \b
    Examples:
      localspec chats
      localspec chats --delete 2026-12-31-091502
      localspec chat --resume 2026-12-30
    """
    with command(yes=yes, verbose=verbose, needs_runtime=False) as reporter:
        from localspec.chat import library
        from localspec.ui.reports.chats import chats_table
        from localspec.ui.terminal.console import make_report_console

        if delete or delete_all:
            paths = [*dict.fromkeys(library.find_chat(name, in_full=True) for name in delete or ())]
            names = library.saved_names() if delete_all else [path.stem for path in paths]
            if delete_all:
                reporter.confirm(f"delete all {len(names):,} saved chats, and what was typed")
                library.delete_all()
            else:
                library.delete_chats(paths)
            text = f"Deleted {', '.join(names) or 'no chats'}."
            return print_result({"deleted": names}, text, as_json=json)
        listed = list(library.listed_chats(reporter.notice))
        if json:
            records = [
                {
                    "name": each.path.stem,
                    "path": str(each.path),
                    "changed": each.changed.isoformat(timespec="seconds"),
                    "model": each.chat.setup.model or None,
                    "turns": len(each.chat.conversation.turns),
                    "title": each.title,
                }
                for each in listed
            ]
            return print_json({"chats": records})
        make_report_console().print(chats_table(listed) if listed else "There are no saved chats.")
    return None
