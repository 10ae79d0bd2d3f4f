"""The prompts of the benchmark matrix."""

import json
import statistics
import tomllib
from pathlib import Path
from typing import NamedTuple

from common import PROMPTS, REPLY_TOKENS, spec_bench_sample

from localspec.engine.request import Request
from localspec.messages.conversation import Message, ToolCall
from localspec.pipeline.processor import RequestProcessor
from localspec.pipeline.prompt import open_prompts
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.tools.tool import Tool
from localspec.reporting import Reporter

TRAFFIC = tomllib.loads(Path(__file__).with_name("agent_traffic.toml").read_text(encoding="utf-8"))
DEPTH = 6300


class Case(NamedTuple):
    group: str
    prompt: list[int]
    max_tokens: int = REPLY_TOKENS


class Workloads:
    def __init__(self, pair):
        builder, _ = open_prompts(pair.target, pair.vocabulary, None, None, Reporter())
        processor = RequestProcessor(builder, pair.vocabulary, pair.config.ctx, Request())
        self._vocabulary, self._encode = pair.vocabulary, lambda chat: processor.prompt(chat).tokens

    def question(self, text):
        return self._encode(ChatRequest(messages=[Message("user", text)]))

    def for_tuning(self, name):
        """Peers are tuned on agent traffic itself, and otherwise on three of the eight prompts."""
        if name == "agents":
            return [case.prompt for case in self.agents()[::9]]
        return [self.question(case["prompt"]) for case in PROMPTS[::3]]

    def chat(self, questions, count):
        """These are some of each of Spec-Bench's subtasks, or else the eight prompts."""
        cases = spec_bench_sample(questions, count) or PROMPTS
        return [Case(case["category"], self.question(case["prompt"])) for case in cases]

    def deep(self):
        source = Path(statistics.__file__).read_text(encoding="utf-8")
        tokens = self._vocabulary.tokenize(source, parse_control=False)[:DEPTH]
        text = b"".join(map(self._vocabulary.piece, tokens)).decode(errors="ignore")
        return [Case("deep", self.question(f"{text}\n\nExplain this module at length."), 64)]

    def agents(self):
        cases = [Case("edits", self._encode(request), 320) for request in edits()]
        return cases + [Case("tool loops", self._encode(request), 96) for request in tool_loops()]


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
