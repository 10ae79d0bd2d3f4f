"""Recorded conversations, replayed through lookup: tokens a step, time and memory.

    python -m benchmarks.lookup_replay smollm3-3b conversations.jsonl

Each line holds OpenAI-style `messages`. The first half only fills the history. Only the model's
tokenizer is used. A reply is its text and then each call's name and arguments, with no framing.
"""

import argparse
import json
import random
import time
import tracemalloc
from pathlib import Path
from statistics import fmean, median

from localspec.config import Placement
from localspec.drafters.history import MAX_TOKENS, ReplyHistory
from localspec.drafters.kinds.lookup import LookupDrafter
from localspec.models.resolve import obtain
from localspec.reporting import MIB, Reporter
from localspec.runtime.model import Model
from testkit.lookup import replay


def exchanges(messages, vocabulary):
    """Yield each reply's tokens after those of all that came before it."""
    text = []
    for message in messages:
        calls = (call["function"] for call in message.get("tool_calls") or ())
        body = (message["content"] or "") + "".join(c["name"] + c["arguments"] for c in calls)
        text += vocabulary.tokenize(f"\n{message['role']}\n", parse_control=False)
        tokens = vocabulary.tokenize(body, parse_control=False)
        if message["role"] == "assistant" and tokens:
            yield list(text), tokens
        text += tokens


def measure(label, conversations, history, most_tokens, **options):
    drafter, half, seconds = LookupDrafter(history), len(conversations) // 2, []
    propose, tokens, steps = drafter.propose, 0, 0

    def timed(*arguments):
        started, proposals = time.perf_counter(), propose(*arguments)
        seconds.append(time.perf_counter() - started)
        return proposals

    drafter.propose = timed
    for number, conversation in enumerate(conversations):
        for prompt, reply in conversation:
            if number >= half:
                tokens += len(reply)
                steps += replay(drafter, prompt, reply, most_tokens, **options)
            if history is not None:
                history.add(prompt, reply)
    times = f"{1000 * median(seconds):.3f} ms | {1000 * fmean(seconds):.3f} ms"
    print(f"| {label} | {tokens / steps:.3f} | {times} |", flush=True)


def full_history(conversations):
    """Fill it with the first half's replies, in pieces that are shuffled so as not to repeat."""
    text = [t for each in conversations[: len(conversations) // 2] for _, r in each for t in r]
    starts = random.Random(0).choices(range(len(text) - 8), k=int(0.95 * MAX_TOKENS) // 8)
    tokens = [token for start in starts for token in text[start : start + 8]]
    tracemalloc.start()
    (history := ReplyHistory()).add((), tokens)
    kept, peak = (size / MIB for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    print(f"{len(history):,} tokens take {kept:.0f} MiB, and {peak:.0f} MiB while they are sorted.")
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("conversations", type=Path)
    parser.add_argument("--draft-tokens", type=int, default=7, help="with the branches")
    options = parser.parse_args()
    model = Model(obtain(options.model, Reporter()).shards, Placement(0), name="it", dry=True)
    lines = options.conversations.read_text(encoding="utf-8").splitlines()
    talks = [list(exchanges(json.loads(line)["messages"], model.vocabulary)) for line in lines]
    print("| | Tokens a step | Median proposal | Mean |")
    measure("Earlier replies", talks, ReplyHistory(), options.draft_tokens)
    measure("… with no branches", talks, ReplyHistory(), options.draft_tokens, branches=0)
    measure("Its own conversation alone", talks, None, options.draft_tokens)
    measure("A full history", talks, full_history(talks), options.draft_tokens)


if __name__ == "__main__":
    main()
