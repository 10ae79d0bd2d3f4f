"""Running pip in this environment, with its progress shown as ours."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from localspec.reporting import Reporter

# These are a download's, Ninja's and Make's.
_PROGRESS = re.compile(r"Progress (\d+) of (\d+)|\s*\[(\d+)/(\d+)\] |\s*\[ *(\d+)%\] ")
_log = logging.getLogger(__name__)


class PipError(Exception):
    def __init__(self, lines: Sequence[str]) -> None:
        errors = [line for line in lines if re.search(r"(?i)\berror\b[: ]", line[:200])]
        super().__init__(next(iter(errors or lines[-1:]), "").removeprefix("ERROR: ").rstrip("."))
        self.output = "\n".join(lines)


def run_pip(
    arguments: Sequence[str | Path],
    label: str,
    reporter: Reporter,
    variables: Mapping[str, str] | None = None,
) -> None:
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input"]
    lines = []
    with (
        reporter.task(label) as advance,
        subprocess.Popen(
            [*command, *arguments, "--no-deps", "--progress-bar", "raw"],
            stdin=subprocess.DEVNULL,  # It may hold the user's question.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(variables or {})},
            errors="replace",
        ) as pip,
    ):
        for line in pip.stdout or ():
            lines.append(line.strip())
            _log.debug("%s", lines[-1])
            if progress := _PROGRESS.match(line):
                done, total, *_ = [*map(int, filter(None, progress.groups())), 100]
                advance(done / max(total, done, 1))
    if pip.returncode:
        raise PipError(lines)
