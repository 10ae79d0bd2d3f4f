"""The `localspec stop` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from localspec.cli import options
from localspec.cli.running import command, print_result
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.store.servers import RunningServer

_OUTCOMES = {
    "unloaded": "Unloaded {name} at {url}.",
    "in_use": "{name} at {url} will be unloaded as soon as it is idle.",
    "not_loaded": "{name} is not loaded at {url}.",
}


def stop(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="Unload this model, and leave the server running.",
            autocompletion=options.model_names,
        ),
    ] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="Take only the server on this port.")
    ] = None,
    every: Annotated[bool, Option("--all", help="Stop every one of your servers.")] = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Stop your server, or unload one of its models.

    A model finishes its replies first, and loads again when a request names it.

    \b
    Examples:
      localspec stop
      localspec stop qwen3-coder-30b-a3b
    """
    with command(verbose=verbose, needs_runtime=False):
        from localspec.store.servers import running_servers

        servers = [each for each in running_servers() if port in (None, each.port)]
        record: dict[str, object]
        if model is not None:
            outcomes = _unload(servers, model)
            record = {"models": outcomes}
            lines = [_OUTCOMES[each["outcome"]].format_map(each) for each in outcomes]
        else:
            urls = [each.url for each in servers]
            if len(servers) > 1 and not every:
                cause = f"You have servers at {' and '.join(urls)}."
                raise LocalspecError(cause, "Choose one with --port, or add --all.")
            for server in servers:
                server.stop()
            record, lines = {"stopped": urls}, [f"Stopped the server at {url}." for url in urls]
        nothing = f"You have no server running{f' on port {port}' if port else ''}."
        print_result(record, "\n".join(lines) or nothing, as_json=json)


def _unload(servers: Sequence["RunningServer"], model: str) -> list[dict[str, str]]:
    from localspec.store.home import user_path

    asked = str(path) if (path := user_path(model)).is_file() else model
    outcomes = [
        {"url": server.url, "name": answer.name, "outcome": answer.outcome}
        for server in servers
        if (answer := server.unload(asked))
    ]
    if servers and not outcomes:
        fix = "`localspec ps` shows what is loaded."
        raise LocalspecError(f"No server of yours has a model named {model}.", fix)
    return outcomes
