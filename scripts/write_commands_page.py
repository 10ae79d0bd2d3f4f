"""Write docs/commands.md from the program's own help. A test fails when the page is stale."""

import re
import textwrap
from collections import Counter
from pathlib import Path

import typer

from localspec.cli.app import app

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
SHARED_BY = 4  # commands
INTRODUCTION = """\
# Commands

This page is each command's `--help`, written by `scripts/write_commands_page.py`.
A flag that many commands take is described once, under [Shared flags](#shared-flags).
[Chat](chat.md#in-scripts) lists the exit statuses, and [Files](files.md#environment) the variables.
"""


def page():
    program = typer.main.get_command(app)
    root = program.make_context("localspec", ["--"], resilient_parsing=True, terminal_width=100)
    contexts = [root]
    for name, command in program.commands.items():
        contexts.append(command.make_context(name, [], root, resilient_parsing=True))
    helps = {each.command_path: re.split(r"\n(?=  -)", each.get_help()) for each in contexts[1:]}
    firsts = {}  # by the function that a command runs
    for each in contexts[1:]:
        if (first := firsts.setdefault(each.command.callback.__wrapped__, each)) is not each:
            usage = helps[each.command_path][0].partition("\nArguments:")[0]
            helps[each.command_path] = [f"{usage}\nIt takes the flags of `{first.command_path}`."]
    counts = Counter(tuple(flag.split()) for _, *flags in helps.values() for flag in flags)
    sections, shared = {"localspec": root.get_help()}, {}
    for name, (usage, *flags) in helps.items():
        common = [flag for flag in flags if counts[tuple(flag.split())] >= SHARED_BY]
        names = [re.search(r"--[\w-]+", flag)[0] for flag in common]
        shared = dict(zip(names, common, strict=True)) | shared
        others = textwrap.fill(f"Shared flags: {' '.join(names)}", 100, break_on_hyphens=False)
        own = (flag for flag in flags if flag not in common)
        sections[name] = "\n".join([usage, *own, "", others]) if flags else usage
    sections["Shared flags"] = "\n".join(shared[name] for name in sorted(shared))
    blocks = (f"## {title}\n\n```text\n{text}\n```\n" for title, text in sections.items())
    return "\n".join([INTRODUCTION, *blocks])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
