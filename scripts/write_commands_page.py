"""Write docs/commands.md from the program's own help. A test fails when the page is stale."""

from pathlib import Path

import typer

from localspec.cli.app import app

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
INTRODUCTION = """\
# Commands

This page is each command's `--help`, written by `scripts/write_commands_page.py`.
[Chat](chat.md#in-scripts) lists the exit statuses, and [Files](files.md#environment) the variables.
"""


def page():
    program = typer.main.get_command(app)
    root = program.make_context("localspec", ["--"], resilient_parsing=True, terminal_width=100)
    contexts = [root]
    for name, command in program.commands.items():
        contexts.append(command.make_context(name, [], root, resilient_parsing=True))
    sections = (f"## {each.command_path}\n\n```text\n{each.get_help()}\n```\n" for each in contexts)
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
