"""The `localspec list` command."""

from localspec.cli import options
from localspec.cli.running import command, print_json


def list_models(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show the downloaded models, the heads that were made here, and the rest of the catalog.

    \b
    Examples:
      localspec list
      localspec list --json
    """
    with command(verbose=verbose, needs_runtime=False):
        from localspec.models.catalog.entries import load_catalog
        from localspec.models.library.installed import installed_models
        from localspec.models.library.own_heads import own_heads
        from localspec.ui.reports.library import library_table
        from localspec.ui.terminal.console import make_console

        installed, heads, entries = installed_models(), own_heads(), load_catalog().entries
        if json:
            records = [
                {
                    "name": model.reference,
                    "repo": model.repo,
                    "complete": model.complete,
                    "bytes": model.model_bytes,
                    "checkpoint_bytes": model.checkpoint_bytes,
                    "files": list(map(str, model.shards)),
                }
                for model in installed
            ]
            made = [
                {"name": str(path), "origin": origin, "source": source, "bytes": size}
                for path, origin, source, size, _ in heads
            ]
            print_json({"models": records, "heads": made, "catalog": list(entries)})
        else:
            present = {model.name for model in installed}
            available = [entry for name, entry in entries.items() if name not in present]
            make_console().print(library_table(installed, heads, available))
