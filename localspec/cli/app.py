"""The `localspec` program."""

import gc
from typing import Annotated

import typer

from localspec import __version__
from localspec.cli.commands import (
    batch,
    bench,
    chat,
    chats,
    create,
    doctor,
    drafts,
    fit,
    learned,
    list_models,
    pull,
    rm,
    setup,
    show,
    train,
)
from localspec.cli.commands.serving import autostart, cache, launch, ps, serve, stop, worker

_OBJECTS_A_COLLECTION = 100_000  # At Python's default, a tenth of the start goes to collections.
_RUN_HELP = """Chat with a model, by Ollama's name for `chat`.

\b
Examples:
  localspec run smollm2-1.7b
  localspec run qwen3:8b "Why is the sky blue?"
"""

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich's help renderer would double the time of --help.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=chat.ChatCommand)(chat.chat)
app.command("run", cls=chat.ChatCommand, help=_RUN_HELP)(chat.chat)
app.command()(chats.chats)
app.command()(batch.batch)
app.command()(fit.fit)
app.command()(bench.bench)
app.command()(serve.serve)
app.command()(ps.ps)
app.command()(stop.stop)
app.command()(autostart.autostart)
app.command(cls=launch.LaunchCommand)(launch.launch)
app.command()(cache.cache)
app.command()(worker.worker)
app.command()(train.train)
app.command()(learned.learned)
app.command()(drafts.drafts)
app.command()(pull.pull)
app.command()(create.create)
app.command("list")(list_models.list_models)
app.command()(list_models.ls)
app.command()(show.show)
app.command()(rm.rm)
app.command()(setup.setup)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"localspec {__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Speculative decoding for local GGUF models: the same answer, sooner.

    \b
    Examples:
      localspec fit                  what to run on this machine
      localspec chat smollm2-1.7b    fetch a pair, and chat
      localspec bench                whether speculation pays for it
    """


def main() -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    app(prog_name="localspec")
