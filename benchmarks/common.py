"""The workload that the benchmarks share: eight model-written prompts, greedy, 128 tokens."""

import json
from pathlib import Path

from localspec.chat.session import ChatSession
from localspec.engine.pair import Pair
from localspec.engine.request import Request, Sampling
from localspec.plan.launch import prepare
from localspec.plan.settings import Wish
from localspec.ui.reporter import TerminalReporter

_LINES = Path(__file__).with_name("prompts.jsonl").read_text(encoding="utf-8").splitlines()
PROMPTS = [json.loads(line) for line in _LINES]


def open_pair(model):
    """As `localspec chat MODEL` does the first time, with nothing measured yet."""
    reporter = TerminalReporter()
    return Pair(prepare(model, Wish(), reporter), reporter, recalibrate=True)


def ask(pair, prompt, max_tokens=128):
    request = Request(sampling=Sampling(temperature=0), max_tokens=max_tokens)
    return ChatSession(pair, request, TerminalReporter()).send(prompt)
