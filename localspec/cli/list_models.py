"""localspec list"""

from localspec.cli import options
from localspec.cli.running import command, print_json


def list_models(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show the downloaded models, and the rest of the catalog.

    \b
    Examples:
      localspec list
      localspec list --json
    """
    with command(verbose=verbose):
        from localspec.models.catalog import load_catalog
        from localspec.models.library import installed_models
        from localspec.ui.library_table import library_table
        from localspec.ui.terminal import make_console

        installed, entries = installed_models(), load_catalog().entries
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
            print_json({"models": records, "catalog": list(entries)})
        else:
            present = {model.name for model in installed}
            available = [entry for name, entry in entries.items() if name not in present]
            make_console().print(library_table(installed, available))
