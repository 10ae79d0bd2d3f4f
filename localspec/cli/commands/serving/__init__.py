"""The commands that start, watch and stop servers."""

import typer

from localspec.cli.commands.serving import autostart, launch, ps, serve, stop, worker


def add_commands(app: typer.Typer) -> None:
    app.command()(serve.serve)
    app.command()(ps.ps)
    app.command()(stop.stop)
    app.command()(autostart.autostart)
    app.command(cls=launch.LaunchCommand)(launch.launch)
    app.command()(worker.worker)
