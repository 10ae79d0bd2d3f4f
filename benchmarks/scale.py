"""Whether localspec's own time and memory stay flat: in a long chat, a long reply, a long bench.

    python benchmarks/scale.py smollm2-135m:Q4_0

Its own time is all that is not spent in llama_decode, drawing on a pseudo-terminal included.
Replies are sampled at temperature 0.8, with lookup, and are kept from ending early.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import llama_cpp
import psutil
from common import PROMPTS, WARM, open_pair
from overheads import in_a_terminal

from localspec.chat.session import ChatSession
from localspec.cli.app import app
from localspec.engine.events import Step
from localspec.engine.request import Request
from localspec.models.gguf.header import read_header
from localspec.reporting import MIB, Reporter
from localspec.ui.live.reply_view import ReplyView
from testkit.peak_memory import peak_bytes

TURNS, TURN_TOKENS, REPLY_TOKENS, PARTS = 200, 48, 4000, 5


class OwnClock:
    """It stands still inside llama_decode."""

    def __init__(self):
        self._decode, self._lost = llama_cpp.llama_decode, 0.0
        llama_cpp.llama_decode = self._timed

    def __call__(self):
        return time.perf_counter() - self._lost

    def _timed(self, *arguments):
        started = time.perf_counter()
        status = self._decode(*arguments)
        self._lost += time.perf_counter() - started
        return status


def talk(model, questions, max_tokens):
    """(tokens, own seconds, resident bytes) after each part of all the tokens."""
    clock, marks, written = OwnClock(), [], 0
    part = len(questions) * max_tokens // PARTS

    def watched(events):
        nonlocal written
        for event in events:
            yield event
            written += event.tokens if isinstance(event, Step) else 0
            if written >= len(marks) * part:
                marks.append((written, clock(), psutil.Process().memory_info().rss))

    with open_pair(model, "lookup") as pair, in_a_terminal():
        endless = dict.fromkeys(pair.vocabulary.end_tokens, -math.inf)
        request = Request(sampling=WARM, max_tokens=max_tokens, bias=endless)
        session, view = (
            ChatSession(pair, request, Reporter()),
            ReplyView(meter=True, tinted=True),
        )
        for question in questions:
            view.show(pair, watched(session.send(question)))
    for (before, start, _), (tokens, end, resident) in pairwise(marks):
        each = 1000 * (end - start) / (tokens - before)
        print(f"  to token {tokens:,}: {each:.2f} ms a token, {resident / MIB:.0f} MiB")


def chat(model):
    talk(model, [f"Tell me one fact about the number {n}." for n in range(TURNS)], TURN_TOKENS)


def reply(model):
    talk(model, ["Write a long tutorial on Python, with lists, tables and code."], REPLY_TOKENS)


def bench(model, copies):
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            case | {"prompt": f"{copy}. {case['prompt']}"}
            for copy in range(copies)
            for case in PROMPTS
        ]
        (path := Path(folder, "prompts.json")).write_text(json.dumps(cases))
        flags = ["--prompts", str(path), "--repeat", "1", "--max-tokens", "32", "--draft", "lookup"]
        clock = OwnClock()
        with in_a_terminal():
            started = clock()
            app(["bench", model, *flags], standalone_mode=False)
    seconds = clock() - started
    print(f"  {len(cases)} prompts: {seconds:.2f} s in all, peak {peak_bytes() / MIB:.0f} MiB")


def prompts(model):
    for copies in (1, 5, 10):
        subprocess.run([sys.executable, __file__, model, "--copies", str(copies)], check=True)


def headers(_model):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from testkit.models.upstream import vocabulary_files

    seconds = {}
    for name, path in vocabulary_files().items():
        started = time.perf_counter()
        read_header(path)
        seconds[name] = time.perf_counter() - started
    slowest = max(seconds, key=seconds.get)
    print(f"  the slowest of {len(seconds)} vocabularies, {slowest}: {seconds[slowest]:.2f} s")


def main():
    cases = {each.__name__: each for each in (chat, reply, prompts, headers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("case", nargs="?", choices=cases)
    parser.add_argument("--copies", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.copies:
        bench(arguments.model, arguments.copies)
    elif arguments.case:
        cases[arguments.case](arguments.model)
    else:
        for name in cases:  # each in a process of its own
            print(name, flush=True)
            subprocess.run([sys.executable, __file__, arguments.model, name], check=True)


if __name__ == "__main__":
    main()
