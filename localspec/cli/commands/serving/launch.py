"""The `localspec launch` command."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from localspec.cli import options
from localspec.cli.commands.serving.serve import (
    CACHE_DISK,
    CTX_HELP,
    CacheConversations,
    CacheDisk,
    gigabytes,
)
from localspec.cli.model_flags import ModelFlags, model_flags
from localspec.cli.running import command
from localspec.errors import LocalspecError
from localspec.runtime.interrupts import noted_signals

if TYPE_CHECKING:
    from localspec.server.coding_tools import Invocation
    from localspec.server.models.pool import ModelPool

_TOOL_ARGUMENTS = "localspec.tool_arguments"


class LaunchCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """What follows `--` is the tool's, and must not be taken for MODEL."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_TOOL_ARGUMENTS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@model_flags("recalibrate", ctx_help=CTX_HELP)
def launch(
    context: typer.Context,
    tool: Annotated[
        Literal["claude", "codex", "aider", "opencode"],
        typer.Argument(metavar="TOOL", help="Start claude, codex, aider or opencode."),
    ],
    model: options.OptionalModel = None,
    cache_disk: CacheDisk = CACHE_DISK,
    cache_conversations: CacheConversations = False,
    learn: options.Learn = False,
    *,
    flags: ModelFlags,
    yes: options.Yes = False,
    verbose: options.Verbose = False,
) -> None:
    """Start a coding tool on a server of its own, which stops when the tool does.

    Whatever follows -- goes to the tool. None of the tool's files is changed.

    \b
    Examples:
      localspec launch claude qwen3-coder-30b-a3b --ctx 65536
      localspec launch codex -- exec "Fix the failing test."
    """
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.server.coding_tools import CODING_TOOLS, Endpoint
        from localspec.server.service import Service
        from localspec.server.transport.access import Access
        from localspec.server.transport.listener import Listener
        from localspec.ui.live.server_view import QuietView

        if (program := shutil.which(tool)) is None:
            fix = f"Install it with `{CODING_TOOLS[tool].install}`."
            raise LocalspecError(f"There is no {tool} on the path.", fix)
        model, chosen = flags.read(model, reporter, learn=learn)
        access, view = Access(api_key=(key := secrets.token_hex())), QuietView()
        service = Service(
            access=access, cache_disk=gigabytes(cache_disk), keeps_conversations=cache_conversations
        )
        with (
            closing(Listener(access.host, 0)) as listener,
            service.open(model, chosen, listener, reporter, view) as pool,
            tempfile.TemporaryDirectory(prefix="localspec-") as folder,
        ):
            default = pool.loader.default
            assert default is not None
            if default.embeds:
                raise LocalspecError(f"{default.name} is an embedding model.", "Name a chat model.")
            server = Endpoint(listener.url, key, default.name, pool.loader.context(default))
            reporter.notice(f"Starting {tool} on {server.model}, with {server.context:,} tokens.")
            invocation = CODING_TOOLS[tool].configure(server, Path(folder))
            reporter.console.quiet = True  # The terminal is the tool's.
            try:
                status = _run(program, invocation, context.meta[_TOOL_ARGUMENTS], pool)
            finally:
                reporter.console.quiet = False
        for line in view.lines():
            reporter.console.print(line, soft_wrap=True)
        raise typer.Exit(128 - status if status < 0 else status)


def _run(program: str, invocation: "Invocation", arguments: list[str], pool: "ModelPool") -> int:
    """Ctrl-C reaches the tool too, and only the tool acts on it."""
    environment = {**os.environ, **invocation.environment}
    for name in ("NO_PROXY", "no_proxy"):  # A proxy must not get the prompts.
        others = os.environ.get(name) or os.environ.get(name.swapcase())
        environment[name] = ",".join(filter(None, (others, "127.0.0.1")))
    words = [program, *invocation.arguments, *arguments]
    with noted_signals() as received, subprocess.Popen(words, env=environment) as process:
        try:
            pool.work(lambda: process.poll() is not None or signal.SIGTERM in received)
        finally:
            process.terminate()
    return process.returncode
