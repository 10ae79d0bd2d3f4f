"""What the benchmarks ask. The model's own processor turns each request into tokens."""

import json
import random
import statistics
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from localspec.messages.conversation import Message, ToolCall
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.tools.tool import Tool
from localspec.sampling import Sampling
from testkit.prompt_files import read_cases

DATA = Path(__file__).parents[1] / "data"
REPLY_TOKENS, DEPTH = 128, 6300
GREEDY = Sampling(temperature=0, seed=1)
_SUBTASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # and MT-Bench's


class Case(NamedTuple):
    group: str
    prompt: list[int]
    max_tokens: int = REPLY_TOKENS


def question(llm, text):
    return llm.processor.prompt(ChatRequest(messages=[Message("user", text)])).tokens


def eight_prompts(llm):
    """These are model-written."""
    records = map(json.loads, (DATA / "prompts.jsonl").read_text(encoding="utf-8").splitlines())
    return [Case(each["category"], question(llm, each["prompt"])) for each in records]


def spec_bench(llm, path, count):
    """Return so many first turns of each of Spec-Bench's six subtasks, or none without a file."""
    subtasks = defaultdict(list)
    for case in read_cases(path) if path else ():
        subtask = case.category if case.category in _SUBTASKS else "conversation"
        subtasks[subtask].append((subtask, case.turns[0]))
    sample = [each for turns in subtasks.values() for each in random.Random(0).sample(turns, count)]
    sample.sort(key=lambda each: len(each[1]))
    return [Case(subtask, question(llm, text)) for subtask, text in sample]


def deep(llm):
    source, vocabulary = Path(statistics.__file__).read_text(encoding="utf-8"), llm.vocabulary
    tokens = vocabulary.tokenize(source, parse_control=False)[:DEPTH]
    text = b"".join(map(vocabulary.piece, tokens)).decode(errors="ignore")
    return [Case("deep", question(llm, f"{text}\n\nExplain this module at length."), 64)]


def agent_traffic(llm):
    traffic = tomllib.loads((DATA / "agent_traffic.toml").read_text(encoding="utf-8"))
    prompt = llm.processor.prompt
    edits = [Case("edits", prompt(request).tokens, 320) for request in _edits(traffic)]
    loops = [Case("tool loops", prompt(request).tokens, 96) for request in _tool_loops(traffic)]
    return edits + loops


def _edits(traffic):
    for file in traffic["files"]:
        for edit in file["edits"]:
            question = f"{file['name']}:\n```\n{file['text']}```\n\n{edit}"
            messages = [Message("system", traffic["editing"]), Message("user", question)]
            yield ChatRequest(messages=messages)


def _tool_loops(traffic):
    """The history follows the script, whatever a server has answered."""
    tools = [
        Tool(name, "", {"type": "object", "properties": {key: {"type": "string"} for key in keys}})
        for name, keys in traffic["tools"].items()
    ]
    for loop in traffic["loops"]:
        messages = [Message("user", loop["question"])]
        yield ChatRequest(messages=list(messages), tools=tools)
        for number, call in enumerate(loop["calls"]):
            made = ToolCall(call["name"], call["arguments"], f"call{number}")
            messages.append(Message("assistant", "", calls=(made,)))
            messages.append(Message("tool", json.dumps(call["result"]), call_id=made.id))
            yield ChatRequest(messages=list(messages), tools=tools)
