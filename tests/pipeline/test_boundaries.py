"""A model that cannot cut its cache keeps its prefix through a tool loop, in real llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest

from localspec.engine.decoder import prefill_all, shared_prefix
from localspec.llm.slot_manager import SlotManager
from localspec.messages.conversation import Message, ToolCall
from localspec.models import generated
from localspec.pipeline.processor import RequestProcessor
from localspec.pipeline.prompt import PromptBuilder, template_for
from localspec.pipeline.request import ChatRequest
from localspec.pipeline.tools.tool import Tool
from localspec.plan.planner import Planner
from localspec.reporting import Reporter
from localspec.selftest.steering import SAMPLING
from testkit.models import upstream
from testkit.pairs import load_pair

SYSTEM = Message("system", "Follow the rules of the house. " * 25)
TOOLS = [
    Tool("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})
]


class Agent:
    def __init__(self, pair, template):
        chosen = upstream.templates()[template], template
        chat_template = template_for(pair.target, pair.vocabulary, chosen, Reporter())
        prompts = PromptBuilder(chat_template, pair.vocabulary)
        defaults = vars(SAMPLING) | {"max_tokens": 4}
        self.processor = RequestProcessor(
            prompts, pair.vocabulary, 4096, defaults, finds_boundaries=True
        )
        self.pair, self.slots, self.prompt = pair, SlotManager(pair, 2**30), []

    def send(self, messages):
        """Return the share of the common prefix that was kept, and the prompt's last logits."""
        prepared = self.processor.prepare(ChatRequest(messages=messages, tools=TOOLS))
        shared, self.prompt = shared_prefix(self.prompt, prepared.prompt), prepared.prompt
        engine = self.slots.acquire(self.prompt)
        *_, finished = engine.generate(self.prompt, replace(prepared.request, max_tokens=1))
        self.slots.release(engine)
        return finished.statistics.cached_tokens / max(shared, 1), engine.target.logits[0].copy()

    def fresh_logits(self):
        slot = self.pair.slots[0]
        slot.rewind(0)
        prefill_all(slot, self.prompt[:-1])
        return slot.decode(self.prompt[-1:], 1)[0]


def tool_loop(calls):
    """Yield the history of each request, and last that of the user's next message."""
    messages = [SYSTEM, Message("user", "Find the fault in these files. " * 12)]
    yield list(messages)
    for number in range(calls):
        call = ToolCall("read", {"path": f"{number}.py"}, f"call{number}")
        messages.append(Message("assistant", "", f"I should read file {number}.", (call,)))
        messages.append(Message("tool", "print(1)\n" * 8, call_id=call.id))
        yield list(messages)
    messages.append(Message("assistant", "There is none.", "All is well."))
    yield [*messages, Message("user", "Why?")]


def load(folder, architecture):
    path = generated.target(architecture).write(folder / "m.gguf")
    return load_pair(path, "lookup", ctx=4096, threads=1)


@pytest.mark.parametrize("skipped", [0, 3], ids=["from its start", "joined late"])
@pytest.mark.parametrize(
    ("architecture", "template"),
    [
        ("qwen35", "Qwen3.5-4B"),
        ("qwen3next", "Qwen-Qwen3-0.6B"),
        ("gemma4", "google-gemma-4-31B-it"),
        ("gpt-oss", "openai-gpt-oss-120b"),
    ],
)
def test_the_prefix_survives_a_tool_loop(tmp_path, architecture, template, skipped):
    with load(tmp_path, architecture) as pair:
        agent, (*loop, after) = Agent(pair, template), tool_loop(6)
        for messages in loop[skipped:]:
            agent.send(messages)
        before = agent.prompt
        kept, logits = agent.send(after)
        assert len(before) - shared_prefix(before, agent.prompt) > 500  # Reasoning was dropped.
        assert kept > 0.95
        tolerance = 0 if pair.context.model.is_invariant else 0.02
        np.testing.assert_allclose(logits, agent.fresh_logits(), rtol=0, atol=tolerance)


def test_another_conversation_keeps_the_system_message(tmp_path):
    with load(tmp_path, "qwen35") as pair:
        agent = Agent(pair, "Qwen3.5-4B")
        for messages in tool_loop(4):
            agent.send(messages)
        assert agent.send([SYSTEM, Message("user", "Hello.")])[0] > 0.95


def test_checkpoints_stay_within_what_was_planned(tmp_path):
    with load(tmp_path, "qwen35") as pair:
        agent, plan, sizes = Agent(pair, "Qwen3.5-4B"), pair.plan, []
        for messages in tool_loop(6):
            agent.send(messages)
            sizes.append(pair.slots[0].checkpoints.size)
        planned, least = (Planner().footprint(plan.with_config(checkpoints=n)) for n in (3, 0))
    assert plan.config.checkpoints == 3
    assert max(sizes) == pytest.approx(planned.overhead - least.overhead, rel=0.02)
