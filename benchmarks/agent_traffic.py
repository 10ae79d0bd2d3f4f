"""Repeated edits of a few files, and tool loops, through `serve` and through llama-server.

    python agent_traffic.py MODEL

Every server gets the same prompts in the same order, and keeps its caches between them.
"""

import argparse
import json
import tomllib
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from common import GREEDY, open_pair, server_flags
from race import race
from serving import Ours, Theirs
from tune_server import UNMAPPED, ngram

from localspec.chat.conversation import Message, ToolCall
from localspec.chat.processor import RequestProcessor
from localspec.chat.prompt import open_prompts
from localspec.chat.request import ChatRequest
from localspec.chat.tools.tool import Tool
from localspec.engine.request import Request
from localspec.reporting import Reporter
from testkit.plans import parse_flags

TRAFFIC = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
LIMITS = {"edits": 320, "tool loops": 96}


def ngram_mod(match, least, most):
    sizes = {"match": match, "min": least, "max": most}
    return {"spec-type": "ngram-mod"} | {f"spec-ngram-mod-n-{k}": n for k, n in sizes.items()}


SETTINGS = [
    ngram(6, 15),
    ngram(4, 31),
    {"spec-type": "ngram-mod"},
    ngram_mod(6, 3, 15),
    {"spec-type": "ngram-cache"},
]


def edits():
    for file in TRAFFIC["files"]:
        for edit in file["edits"]:
            question = f"{file['name']}:\n```\n{file['text']}```\n\n{edit}"
            messages = [Message("system", TRAFFIC["editing"]), Message("user", question)]
            yield ChatRequest(messages=messages)


def tool_loops():
    """The history follows the script, whatever a server has answered."""
    tools = [
        Tool(name, "", {"type": "object", "properties": {key: {"type": "string"} for key in keys}})
        for name, keys in TRAFFIC["tools"].items()
    ]
    for loop in TRAFFIC["loops"]:
        messages = [Message("user", loop["question"])]
        yield ChatRequest(messages=list(messages), tools=tools)
        for number, call in enumerate(loop["calls"]):
            made = ToolCall(call["name"], call["arguments"], f"call{number}")
            messages.append(Message("assistant", "", calls=(made,)))
            messages.append(Message("tool", json.dumps(call["result"]), call_id=made.id))
            yield ChatRequest(messages=list(messages), tools=tools)


def print_rates(label, names, races):
    print(f"\n| {label} | Tokens | Tokens/s | localspec's | With prefill | localspec's |")
    rates = {}
    for lane, name in names.items():
        results = [each[lane] for each in races]
        tokens, seconds = sum(r.tokens for r in results), sum(r.seconds for r in results)
        writing = seconds - sum(result.first_token for result in results)
        rates[lane] = (tokens - len(results)) / writing, tokens / seconds
        ours = next(iter(rates.values()))
        cells = (
            f"{own:.1f} | {best / own:.2f}× |" for own, best in zip(rates[lane], ours, strict=True)
        )
        print(f"| {name} | {tokens} |", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--settings", type=json.loads, default=SETTINGS, help="a JSON list")
    options = parser.parse_args()
    with open_pair(options.model, "none") as pair:
        path, threads = pair.target.shards[0], pair.plan.machine.threads
        builder, _ = open_prompts(pair.target, pair.vocabulary, None, None, Reporter())
        processor = RequestProcessor(builder, pair.vocabulary, pair.config.ctx, Request())
        requests = {"edits": edits(), "tool loops": tool_loops()}
        prompts = [(kind, processor.prompt(r).tokens) for kind in requests for r in requests[kind]]
    with ExitStack() as stack:
        names = {stack.enter_context(closing(Ours(options.model, parse_flags()))): "localspec"}
        for setting in options.settings:
            server = Theirs(path, server_flags(setting | UNMAPPED), threads)
            names[stack.enter_context(server)] = " ".join(map(str, setting.values()))
        for lane in names:
            lane.remembers = True
        races = defaultdict(list)
        for kind, prompt in prompts:
            races[kind].append(race(dict.fromkeys(names, LIMITS[kind]), prompt, GREEDY))
    for kind, each in races.items():
        print_rates(kind, names, each)
    print_rates("all", names, [result for each in races.values() for result in each])


if __name__ == "__main__":
    main()
