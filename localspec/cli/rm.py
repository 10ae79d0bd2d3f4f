"""The `localspec rm` command."""

from pathlib import Path

from localspec.cli import options
from localspec.cli.running import command, print_json


def rm(
    model: options.Model,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Delete a model or a head that localspec downloaded or made.

    It never deletes any other file. One that was run by its path is only taken off the list.

    \b
    Examples:
      localspec rm smollm2-1.7b:Q8_0    one quant
      localspec rm smollm2-1.7b         every quant
      localspec rm ./head.gguf          a head that was trained here
    """
    with command(yes=yes, verbose=verbose, needs_runtime=False) as reporter:
        from localspec.models.library.installed import remove
        from localspec.models.library.known_paths import forget_path
        from localspec.models.library.own_heads import find_own_heads, remove_heads
        from localspec.models.resolve import find_installed
        from localspec.reporting import format_size
        from localspec.store.home import user_path
        from localspec.ui.terminal.console import printable

        heads = find_own_heads(user_path(model.strip()))
        if not heads and (path := _listed_path(model)):
            forget_path(path)
            if json:
                return print_json({"removed": [str(path)], "freed_bytes": 0})
            return print(printable(f"Took {path} off the list. The file itself stays."))
        models = [] if heads else find_installed(model)
        names = [*dict.fromkeys(each.reference for each in models), *(str(h.path) for h in heads)]
        if reporter.can_ask:
            reporter.confirm(f"delete {', '.join(names)}")
        freed = remove_heads(heads) if heads else remove(models)
        if json:
            print_json({"removed": names, "freed_bytes": freed})
        else:
            print(printable(f"Removed {', '.join(names)}, which freed {format_size(freed)}."))
    return None


def _listed_path(model: str) -> Path | None:
    from localspec.models.library.other_programs import RUN_BY_PATH
    from localspec.models.own_files import own_files
    from localspec.store.home import user_path

    for name, path, origin, _ in own_files():
        is_named = name.lower() == model.strip().lower() or path == user_path(model.strip())
        if is_named and origin == RUN_BY_PATH:
            return path
    return None
