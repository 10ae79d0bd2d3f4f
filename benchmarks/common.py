"""What the benchmarks share: eight model-written prompts, and pairs with nothing measured yet."""

import json
import random
from collections import defaultdict
from pathlib import Path

from localspec.llm.pair import Pair
from localspec.messages.conversation import Message
from localspec.models.resolve import obtain
from localspec.pipeline.prompt import PromptBuilder
from localspec.pipeline.template import ChatTemplate
from localspec.plan.prepare import prepare
from localspec.sampling import Sampling
from localspec.ui.terminal.reporter import TerminalReporter
from testkit.plans import parse_flags
from testkit.prompt_files import read_cases

_LINES = Path(__file__).with_name("prompts.jsonl").read_text(encoding="utf-8").splitlines()
PROMPTS = [json.loads(line) for line in _LINES]
_SUBTASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # and MT-Bench's
REPLY_TOKENS = 128
GREEDY, WARM = Sampling(temperature=0, seed=1), Sampling(temperature=0.8, seed=1)


def open_pair(model, *drafts):
    """As `localspec chat MODEL` does the first time."""
    reporter = TerminalReporter()
    return Pair(prepare(model, *parse_flags(*drafts), reporter), reporter, recalibrate=True)


def encode(pair, case, reasoning=None):
    template = ChatTemplate(pair.target.chat_template, "")
    messages = [Message("user", case["prompt"])]
    return PromptBuilder(template, pair.vocabulary).build(messages, reasoning).tokens


def server_flags(setting):
    """A setting names its draft as localspec does. A value is a word, True, or several words."""
    if draft := setting.get("model-draft"):
        setting = setting | {"model-draft": obtain(draft, TerminalReporter()).shards[0]}
    words = []
    for flag, value in setting.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{flag}"] if each is True else [f"--{flag}", str(each)]
    return words


def spec_bench_sample(path, count):
    """First turns, so many of each of Spec-Bench's six subtasks. None without a file."""
    subtasks = defaultdict(list)
    for case in read_cases(path) if path else ():
        subtask = case.category if case.category in _SUBTASKS else "conversation"
        subtasks[subtask].append({"category": subtask, "prompt": case.turns[0]})
    sample = [case for cases in subtasks.values() for case in random.Random(0).sample(cases, count)]
    return sorted(sample, key=lambda case: len(case["prompt"]))
