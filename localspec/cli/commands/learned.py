"""The `localspec learned` command."""

from typing import Annotated

from typer import Option

from localspec.cli import options
from localspec.cli.running import command, print_result
from localspec.reporting import format_size


def learned(
    clear: Annotated[
        bool, Option("--clear", help="Delete all of it, in running servers and chats too.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show the replies that --learn has kept and what its heads gain, or delete them.

    \b
    Examples:
      localspec learned
      localspec learned --clear
    """
    with command(needs_runtime=False):
        from localspec.store.caches import cache_files
        from localspec.store.learned import forget_everything, kept_for_each_model, learned_folder
        from localspec.ui.reports.servers import learning_text

        records, lines = [], []
        for kept in filter(lambda it: it.model, kept_for_each_model()):
            kept.load()
            size, folder = sum(it.st_size for _, it in cache_files(kept.folder)), kept.latest_head
            replies, progress = len(kept.replies), folder.progress()
            head = str(folder.head(progress.latest.head)) if progress.latest.head else None
            figures = {"replies": replies, "rounds": progress.rounds, "gain": progress.latest.gain}
            records.append({"model": kept.model, **figures, "head": head, "bytes": size})
            text = learning_text(replies, progress.rounds, progress.latest.gain)
            lines.append(f"{kept.model}: {text} · {format_size(size)}")
        if clear:
            forget_everything()
        ending = "All of it is deleted." if clear else f"It lies in {learned_folder()}."
        text = "\n".join([*lines, ending]) if lines else "Nothing is kept. --learn begins that."
        print_result({"folder": str(learned_folder()), "models": records}, text, as_json=json)
