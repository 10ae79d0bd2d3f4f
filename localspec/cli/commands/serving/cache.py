"""The `localspec cache` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from localspec.cli.running import command, print_result
from localspec.errors import LocalspecError
from localspec.reporting import counted, format_size
from localspec.store.caches import cache_files, chat_caches_folder, prompt_cache_folder


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete them. Saved chats stay.")] = False,
    json: Annotated[bool, Option("--json", help="Print the sizes as one JSON object.")] = False,
) -> None:
    """Show how much of the disk the caches of prompts take, or clear them.

    \b
    Examples:
      localspec cache
      localspec cache --clear
    """
    with command(needs_runtime=False):
        record, lines = {}, []
        for name, title, folder in (
            ("served", "Servers", prompt_cache_folder()),
            ("chats", "Chats", chat_caches_folder()),
        ):
            files = cache_files(folder)
            size = sum(status.st_size for _, status in files)
            record[name] = {"folder": str(folder), "files": len(files), "bytes": size}
            amount = f"{format_size(size)} in {counted(len(files), 'file')}"
            if clear:
                _delete([path for path, _ in files], folder)
                amount = f"deleted {amount}"
            lines.append(f"{title}: {amount}, in {folder}")
        print_result(record, "\n".join(lines), as_json=json)


def _delete(paths: list[Path], folder: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
    if any(path.exists() for path in paths):
        cause = f"Some files in {folder} cannot be deleted."
        raise LocalspecError(cause, "Run `localspec stop`, and try again.")
