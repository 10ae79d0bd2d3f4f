"""The `localspec list` and `localspec ls` commands."""

from datetime import datetime
from typing import Annotated

import typer

from localspec.cli import options
from localspec.cli.running import command, print_json, print_result

_ID_LENGTH = 12  # of the digest that /api/tags gives


def list_models(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show the models and heads on this machine, and the rest of the catalog.

    Ollama's, LM Studio's and llama.cpp's models are listed too. Those that are ready run by name.

    \b
    Examples:
      localspec list
      localspec list --json
    """
    with command(verbose=verbose, needs_runtime=False):
        from localspec.models.catalog.entries import load_catalog
        from localspec.models.library.installed import installed_models
        from localspec.models.library.own_heads import own_heads
        from localspec.models.names import DOWNLOADED, Library
        from localspec.models.readiness import readiness_of
        from localspec.ui.reports.library import show_library

        installed, heads, entries = installed_models(), own_heads(), load_catalog().entries
        states = {model.name: readiness_of(model) for model in Library().models}
        others = [each for each in states.values() if each.model.origin != DOWNLOADED]
        if json:
            records = [
                {
                    "name": model.reference,
                    "repo": model.repo,
                    "complete": model.complete,
                    "ready": bool((state := states.get(model.reference)) and not state.problem),
                    "problem": state.problem if state else "It is incomplete.",
                    "bytes": model.model_bytes,
                    "checkpoint_bytes": model.checkpoint_bytes,
                    "files": list(map(str, model.shards)),
                }
                for model in installed
            ]
            made = [
                {
                    "name": str(head.path),
                    "origin": head.origin,
                    "source": head.source,
                    "bytes": head.size,
                    "target": head.trained and head.trained.target,
                    "date": head.date,
                    "speedup": head.trained and head.trained.speedup,
                    "outcome": head.trained and head.trained.outcome,
                }
                for head in heads
            ]
            found = [
                {"name": model.name, "path": str(model.path), "origin": model.origin, "bytes": size}
                | {"ready": not problem, "problem": problem}
                for model, size, problem, *_ in others
            ]
            print_json(
                {
                    "models": records,
                    "others": found,
                    "heads": made,
                    "catalog": list(entries),
                    "download_bytes": {name: it.download_bytes for name, it in entries.items()},
                }
            )
        else:
            present = {model.name for model in installed} | states.keys()
            available = [entry for name, entry in entries.items() if name not in present]
            show_library(installed, states, heads, available)


def ls(
    prefix: Annotated[
        str,
        typer.Argument(metavar="PREFIX", help="List only names that begin so.", show_default=False),
    ] = "",
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """List the models that are ready to run, the latest first.

    \b
    Examples:
      localspec ls
      localspec ls qwen
    """
    with command(verbose=verbose, needs_runtime=False) as reporter:
        from localspec.models.names import Library
        from localspec.models.readiness import readiness_of
        from localspec.reporting import counted, format_size
        from localspec.store.files import name_for
        from localspec.ui.reports.library import time_since
        from localspec.ui.reports.model import aligned

        models = [it for it in Library().models if it.name.lower().startswith(prefix.lower())]
        states = map(readiness_of, models)
        ready = [(it.model.file.stat().st_mtime, it) for it in states if not it.problem]
        records, rows = [], [("NAME", "ID", "SIZE", "MODIFIED")]
        for changed, each in sorted(ready, key=lambda it: -it[0]):
            name, digest = each.model.name, name_for(each.stamp.text, _ID_LENGTH)
            modified = datetime.fromtimestamp(changed).astimezone()
            record = {"name": name, "id": digest, "bytes": each.size}
            records.append(record | {"modified": modified.isoformat(timespec="seconds")})
            rows.append((name, digest, format_size(each.size or 0), time_since(modified)))
        print_result({"models": records}, "\n".join(aligned(rows)), as_json=json)
        if others := len(models) - len(ready):
            reporter.notice(f"{counted(others, 'file')} cannot run. `localspec list` says why.")
        elif not ready:
            reporter.notice("`localspec list` shows the models that can be fetched.")
