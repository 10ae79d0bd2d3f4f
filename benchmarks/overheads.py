"""What the terminal costs: the share of a reply spent drawing, and the time of --help and fit.

Drawing and decoding share one thread, so the share is timed directly. Comparing runs with and
without the meter would bury it in their noise. Needs a system with pseudo-terminals.
"""

import argparse
import os
import pty
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median

from common import PROMPTS, ask, open_pair

from localspec.engine.events import Step
from localspec.ui.live.reply_view import ReplyView


@contextmanager
def in_a_terminal():
    os.environ.update(TERM="xterm-256color", COLUMNS="100", LINES="30")
    reading_end, writing_end = pty.openpty()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(["cat"], stdin=reading_end, **quiet),
        os.fdopen(writing_end, "w", encoding="utf-8") as terminal,
        redirect_stdout(terminal),
        redirect_stderr(terminal),
    ):
        yield


def timed(events, totals):
    """From the first token on, add up the time spent in the engine and in whoever reads it."""
    resumed = None
    for event in events:
        handed_over = time.perf_counter()
        yield event
        if resumed is not None:
            totals["engine"] += handed_over - resumed
            totals["drawing"] += time.perf_counter() - handed_over
        if isinstance(event, Step) or resumed is not None:
            resumed = time.perf_counter()


def command_seconds(arguments):
    program, timings = Path(sys.executable).with_name("localspec"), []
    for _ in range(20):
        started = time.perf_counter()
        subprocess.run([program, *arguments.split()], check=True, stdout=subprocess.DEVNULL)
        timings.append(time.perf_counter() - started)
    return median(timings), max(timings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2-1.7b", "smollm2-135m"])
    for model in parser.parse_args().models:
        totals = {"engine": 0.0, "drawing": 0.0}
        with open_pair(model) as pair, in_a_terminal():
            view = ReplyView(meter=True, tinted=True)
            for prompt in PROMPTS:
                view.show(pair, timed(ask(pair, prompt["prompt"]), totals))
        print(f"{model}: meter, Markdown and tint add {totals['drawing'] / totals['engine']:.1%}")
    for arguments in (
        "--help",
        "fit --vram 32",
        "fit --unified 32",
        "fit",
        "fit smollm2-135m:Q4_0",
    ):
        usual, slowest = command_seconds(arguments)
        print(f"{arguments}: median {usual:.2f} s, slowest {slowest:.2f} s of 20")


if __name__ == "__main__":
    main()
