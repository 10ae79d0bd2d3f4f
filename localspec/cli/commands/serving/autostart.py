"""The `localspec autostart` command."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from localspec.cli import options
from localspec.cli.commands.serving.background import NO_WINDOW, log_file, open_log, own_command
from localspec.cli.commands.serving.settings import CONFIG_HELP, settings_file
from localspec.cli.running import command, print_result
from localspec.errors import LocalspecError

# A login has none of a shell's variables. These say where things are, and which GPUs to use.
_CARRIED = re.compile(
    r"(LOCALSPEC|GGML|CUDA|HIP|ROCR|HSA|VK|OMP|LLAMA)_\w+|XDG_(DATA|CACHE|CONFIG)_HOME"
    r"|HF_(HOME|HUB_CACHE)|OLLAMA_MODELS|(DY)?LD_LIBRARY_PATH|PYTHONPATH"
)


def autostart(
    context: typer.Context,
    remove: Annotated[
        bool, typer.Option("--remove", help="Stop that server, and start it no more.")
    ] = False,
    config: Annotated[str | None, typer.Option(metavar="FILE", help=CONFIG_HELP)] = None,
    run: Annotated[str | None, typer.Option(hidden=True)] = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Start `localspec serve` now and whenever you log in.

    This writes a systemd unit, a launchd agent or a Windows task of your own. The server reads
    its file of settings at each start. It keeps the variables that you have set now, such as
    LOCALSPEC_HOME and LOCALSPEC_API_KEY.

    \b
    Examples:
      localspec autostart
      localspec autostart --remove
    """
    with command(verbose=verbose, needs_runtime=not (remove or run)) as reporter:
        from localspec.setup.login_items import START_FORMAT, login_item
        from localspec.store.home import home

        if run:
            _run(Path(run), START_FORMAT.read(Path(run)))
        from localspec.store.servers import running_servers

        item, start = login_item(), home() / "autostart.json"
        if remove:
            text = f"Removed {item.title}." if item.remove() else "No server starts at login."
            start.unlink(missing_ok=True)
            print_result({"enabled": False, "file": str(item.file)}, text, as_json=json)
            for server in running_servers():
                reporter.notice(f"A server still runs at {server.url}. `localspec stop` ends it.")
            return
        port = _checked_port(context, config)
        variables = {name: it for name, it in os.environ.items() if _CARRIED.fullmatch(name)}
        START_FORMAT.write(
            start,
            {
                "arguments": [] if config is None else ["--config", str(settings_file(config))],
                "environment": variables | {"LOCALSPEC_HOME": str(home())},
            },
        )
        running = next((each for each in running_servers() if each.port == port), None)
        words = own_command("autostart", "--run", str(start), python=item.python)
        try:
            item.install(words, starts_now=not running)
        finally:
            if not item.file.exists():
                start.unlink()
        text = f"The server starts {'' if running else 'now and '}at each login, by {item.title}."
        print_result({"enabled": True, "file": str(item.file)}, text, as_json=json)
        if running:
            reporter.notice(
                f"A server already runs at {running.url}. To replace it now, run `localspec stop` "
                "and then this command again."
            )
        reporter.notice(f"Its settings go in {settings_file(config)}, and its log is {log_file()}.")


def _checked_port(context: typer.Context, config: str | None) -> int:
    """Nobody watches a login, so what `serve` would refuse is refused now."""
    from localspec.server.service import on_disk
    from localspec.server.transport.access import Access

    root: Any = context.find_root().command
    serve = root.commands["serve"].make_context(
        "serve", [] if config is None else ["--config", config]
    )
    given = serve.params
    Access(host=given["host"], api_key=given["api_key"], is_open=given["no_api_key"])
    for model in filter(None, (given["model"], *(given["also"] or ()))):
        on_disk(model)
    return int(given["port"])


def _run(path: Path, start: dict[str, Any] | None) -> NoReturn:
    """Become the server. Its variables come from a private file, since they may hold keys."""
    if start is None:
        raise LocalspecError(f"{path} is missing or damaged.", "Run `localspec autostart` again.")
    os.environ.update(start["environment"])
    words, log = ["serve", "--background", *start["arguments"]], open_log()
    if sys.platform == "win32":  # There a process cannot become another.
        python = str(Path(sys.executable).with_name("python.exe"))
        words = own_command(*words, python=python)
        raise typer.Exit(subprocess.call(words, stdout=log, stderr=log, creationflags=NO_WINDOW))
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    os.execv(sys.executable, own_command(*words))
