"""The commands that start, watch and stop servers."""

import typer

from localspec.cli.commands.serving import launch, serve, worker


def add_commands(app: typer.Typer) -> None:
    app.command()(serve.serve)
    app.command(cls=launch.LaunchCommand)(launch.launch)
    app.command()(worker.worker)
